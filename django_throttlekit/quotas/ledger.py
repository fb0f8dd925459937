"""What the engine asks of the ledger, and what keeps the store and the database in step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from django.apps import apps
from django.db import IntegrityError, OperationalError, connections, router, transaction
from django.db.models import F

from django_throttlekit.core import clock
from django_throttlekit.core.background import Periodic
from django_throttlekit.core.clock import moment
from django_throttlekit.core.quotas import KEEP_GRANT
from django_throttlekit.core.types import Balance, Charge, Op
from django_throttlekit.errors import log_seldom
from django_throttlekit.quotas import credit, rows, thresholds
from django_throttlekit.quotas.entries import (
    Batch,
    ChargeRecord,
    Entry,
    RowKey,
    Unwritten,
    in_period,
)
from django_throttlekit.quotas.reader import Reader
from django_throttlekit.quotas.spool import Spool
from django_throttlekit.quotas.sync import Sync
from django_throttlekit.runtime.database import UNUSABLE, model, session, writing
from django_throttlekit.signals import threshold_reached
from django_throttlekit.stores.failover.failover import Failover, Result

if TYPE_CHECKING:
    from django_throttlekit.models import QuotaGrant, QuotaUsage

SWEEP = 30.0  # seconds between looks for the thresholds that another worker has left unannounced
_Read = Callable[[Collection[RowKey]], rows.Found | None]


class Ledger:
    name = "Quota usage"
    refusals: tuple[type[Exception], ...] = UNUSABLE  # how the database says that it is unusable

    def __init__(
        self,
        stores: Failover,
        namespace: str = "",
        write_now: Callable[[], None] = lambda: None,
        spool: Spool | None = None,
    ) -> None:
        """`namespace` keeps its rows apart. `write_now` asks for a flush, and waits a moment."""
        self._stores, self._suffix = stores, namespace and f"@{namespace}"
        self._write_now, self._spool = write_now, spool
        self._has_tables = apps.is_installed("django_throttlekit")
        self._unwritten = Unwritten(self._row_key)
        # This reads on the caller's connection, and the reader on one of its own.
        self._read_here = partial(rows.read, worker=self._unwritten.worker)
        self._reader = Reader(self._read_here)
        self._announcer = thresholds.Announcer()
        self._sync = Sync(stores, self._raise)
        self._sweep = Periodic(self._look_for_thresholds, SWEEP)

    # For the engine

    def add(self, record: ChargeRecord, cost: int, inherited: int | None = None) -> None:
        """Bill a final charge. `inherited` is a count of format 1 that the store was found with."""
        if self._has_tables:
            self._unwritten.add(record, cost, inherited)

    def note_refusals(self, result: Result) -> None:
        """Tell the rows of the quotas that are over their limit, which may be a new, lower one."""
        for charge, reading in zip(result.charges, result.readings, strict=True):
            if self._has_tables and reading.over and (balance := reading.balance):
                limit, at = charge.limit, clock.now()
                record = ChargeRecord(charge._replace(cost=0), reading.reset - 1, balance, at)
                # A cost that the whole quota could not cover says nothing of how much is left.
                used_up = charge.cost <= limit.capacity + balance.granted + limit.overage
                self._unwritten.add(record, 0, event="refusal" if used_up else None)

    def note_upgrade(self, charge: Charge, balance: Balance) -> None:
        """Tell the row of a plan that covers use which was past the last one.

        Otherwise the credit and overage that this frees would wait for the subject's next request.
        """
        if balance.after(0, charge.limit).past_plan < balance.past_plan:
            self.add(ChargeRecord(charge._replace(cost=0), balance=balance, at=clock.now()), 0)
            self._write_now()

    def take_back(self, record: ChargeRecord, amount: int) -> None:
        """Lower a cost that is on the bill already. It blocks.

        Any worker may be raising the store to that bill, and would undo a plain settlement. So the
        store is told that more has been `returned`, which the row will say too.
        """
        look, then = record.charge._replace(cost=0), record.balance
        for held in self._stores.run(Op.LOOK, [look]).readings if then else ():
            same = not held.unknown and held.reset == record.period()[1] == look.ends.end
            if same and then and held.balance and held.balance.generation == then.generation:
                lower = held.balance._replace(used=0, returned=held.balance.returned + amount)
                self._stores.restore([look._replace(balance=lower)])
        self.add(record, -amount)

    def wake(self) -> None:
        """After idling, and before a request is decided: bring the store what it has missed."""
        if self._has_tables:
            self._sync.wake()

    @property
    def must_wake(self) -> bool:
        return self._has_tables and self._sync.must_wake

    def complete(self, op: Op, charges: Sequence[Charge], result: Result) -> Result:
        """Run a call again, with what the ledger knows of its quotas. It blocks."""
        counts = {
            charge.key: reading.used
            for charge, reading in zip(result.charges, result.readings, strict=True)
            if reading.unknown and self._is_primary(result)
        }
        given = {charge.key: charge for charge in charges if charge.limit.is_quota}
        quotas = [each._replace(ends=in_period(each.ends, result.now)) for each in given.values()]
        for quota in quotas:
            # This also has the store raised soon, in case the ledger cannot be read now.
            self.add(ChargeRecord(quota), 0, counts.get(quota.key))
        pairs = zip(quotas, self._balances(quotas), strict=True)
        known = {quota.key: quota._replace(balance=balance) for quota, balance in pairs}
        result = self._stores.run(op, [known.get(charge.key, charge) for charge in charges])
        return result._replace(charges=[given.get(c.key, c) for c in result.charges])

    def row(self, charge: Charge) -> QuotaUsage | None:
        """Where a quota stands, without asking the store. None if the database does not answer."""
        found = self._rows([charge], self._read) if self._has_tables else None
        return found[0] if found else None

    # For those who grant, revoke and reset. These run in the caller's transaction.

    def grant(
        self, quota: Charge, amount: int, reference: str | None, lasting: bool = False
    ) -> QuotaUsage | None:
        """Add credit, and give the quota's row as it will be, unsaved. None for a repeat."""
        quota = _taking_credit(quota)
        with writing("QuotaGrant") as grants:
            try:
                with transaction.atomic(grants.db):
                    grants.create(
                        policy=quota.limit.policy,
                        subject=quota.subject,
                        reference=reference,
                        amount=amount,
                        lasting=lasting,
                        created_at=moment(clock.now()),
                        keep_until=moment(
                            credit.FOREVER if lasting else quota.ends.end + KEEP_GRANT
                        ),
                    )
            except IntegrityError:
                return None
            [row] = self._rows([quota], self._read_here)
        self._spread_change(grants.db, [quota])
        return row

    def revoke(self, grant: QuotaGrant, quota: Charge | None) -> int:
        """Take back what is unspent of a grant. `quota` is its subject's longest, if any."""
        quota = quota or rows.last_charged(grant.policy, grant.subject)
        held = self._held(quota)
        with writing("QuotaGrant") as grants:
            own = grants.filter(pk=grant.pk)
            own.update(revoked=F("revoked"))  # a lock that SQLite takes too
            taken = self._unspent(grant.policy, grant.subject, quota, held).get(grant.pk, 0)
            own.update(revoked=F("revoked") + taken)
        if taken and quota:
            self._spread_change(grants.db, [_taking_credit(quota)])
        return taken

    def unspent(self, policy: str, subject: str, quota: Charge | None) -> dict[int, int]:
        """What is left of each of a subject's grants, by ID."""
        quota = quota or rows.last_charged(policy, subject)
        return self._unspent(policy, subject, quota, self._held(quota))

    def reset(self, charges: Sequence[Charge]) -> bool:
        """Start a new generation of each quota. False if neither database nor store has it."""
        quotas = self._by_row_key(c._replace(cost=0) for c in charges if c.limit.is_quota)
        if not quotas:
            return True
        reset_at, looked = clock.now(), self._look(quotas.values())
        pairs = zip(looked.charges, looked.readings, strict=True)
        held = {self._row_key(c, c.ends.start): r.balance for c, r in pairs if r.balance}
        entries = {key: Entry(c.limit, c.ends.end, adjusted=True) for key, c in quotas.items()}
        unused = {key for key, old in held.items() if not old.used and self._is_primary(looked)}
        if any(old.granted for old in held.values()):
            self._write_now()  # or a refund of this same millisecond would pass for a later one
        try:
            with writing("QuotaUsage") as usages:
                new = {row_key: entries[row_key] for row_key in entries.keys() - unused}
                changed, hidden = rows.lock(usages, entries, new, wait=True)
                if hidden:
                    raise OperationalError("A row of the ledger is hidden from this transaction.")
                accounts = rows.accounts_at(usages, entries)
                for row in changed:
                    row_key = rows.row_key_of(row)
                    account = accounts.get((row.policy, row.subject))
                    in_store = held.get(row_key, Balance())
                    rows.reset(row, entries[row_key], account, in_store, reset_at)
                rows.save(usages, changed)
        except self.refusals:  # the store goes first, and the ledger follows when it can
            if any(old.granted and old.past_plan for old in held.values()):
                return False  # only the database knows how much of that credit must stay spent
            fresh = []
            for row_key, old in held.items():
                balance = Balance(0, old.granted, old.generation + 1, withdrawn=old.withdrawn)
                fresh.append(quotas[row_key]._replace(balance=balance))
                self.add(ChargeRecord(quotas[row_key], balance=balance), 0)
            self._stores.restore(fresh)
            return len(held) == len(quotas) and self._is_primary(looked)
        if changed:
            self._spread_change(usages.db, [rows.charge_of(row) for row in changed])
        return True

    def _look(self, quotas: Iterable[Charge]) -> Result:
        quotas = [quota._replace(cost=0, balance=None) for quota in quotas]
        looked = self._stores.run(Op.LOOK, quotas)
        unknown = any(reading.unknown for reading in looked.readings)
        return self.complete(Op.LOOK, quotas, looked) if unknown else looked

    def _held(self, quota: Charge | None) -> Balance | None:
        """The store's balance, which includes open reservations and what is not written yet."""
        readings = self._look([quota]).readings if quota else ()
        return readings[0].balance if readings else None

    def _unspent(
        self, policy: str, subject: str, quota: Charge | None, held: Balance | None
    ) -> dict[int, int]:
        with session("QuotaGrant") as grants:
            since = quota.ends.start if quota else clock.now()
            account = credit.load(grants.db, [subject], since).get((policy, subject))
            if account and quota:
                [row] = self._rows([_taking_credit(quota)], self._read_here)
                account.spend(row, rows.past_plan_with(row, held or Balance(), quota.limit))
                account.note(row)
            return (account or credit.Account()).unspent(
                grants.filter(policy=policy, subject=subject)
            )

    def _spread_change(self, alias: str, quotas: Sequence[Charge]) -> None:
        """Once a change is committed, raise the store, and have the writer bring the rows along."""

        def spread() -> None:
            balances: Sequence[Balance | None] = [None] * len(quotas)
            with suppress(*self.refusals):  # then the writer raises the store
                changed = self._rows(quotas, self._read_here)
                balances = [rows.balance_of(row) for row in changed]
                self._raise(changed)
            for quota, balance in zip(quotas, balances, strict=True):
                self._unwritten.add(ChargeRecord(quota, balance=balance), 0, event="adjustment")
            self._write_now()

        if connections[alias].in_atomic_block:
            transaction.on_commit(spread, alias, robust=True)
        else:
            spread()

    # For the writer

    @property
    def pending(self) -> bool:
        return bool(self._unwritten or self._announcer.pending)

    def flush(self) -> None:
        try:
            # Nothing new is cut while an earlier batch fails, so that entries go on merging.
            earlier = self._unwritten.batches
            for batch in earlier:
                self._write(batch)
            self._unwritten.cut()
            for batch in self._unwritten.batches:  # with those that `save` has cut meanwhile
                if batch not in earlier:
                    self._write(batch)
        finally:
            self._unwritten.drop_written()
            self._announce()

    def save(self) -> bool:
        """Put what is unwritten on disk, since the process may end. False if nothing is owed."""
        self._unwritten.cut(everything=True)
        batches = self._unwritten.batches
        owed = [b for b in batches if any(entry.deserves_row for entry in b.entries.values())]
        try:
            for batch in owed:
                if self._spool:
                    self._spool.save(batch)
                    if not batch.entries:  # the writer has been quicker
                        self._spool.discard(batch)
        except OSError as error:
            log_seldom("spool", "Unwritten quota use cannot be saved in STATE_DIR (%r).", error)
        return bool(owed)

    def write_left_behind(self) -> None:
        """Write the batches that other processes of this host have saved."""
        for batch in self._spool.left_behind() if self._spool else ():
            self._write(batch)
        self._announce()

    def poll(self) -> None:
        """Look for what other workers have written, if that is due."""
        if self._has_tables:
            if threshold_reached.receivers:
                self._sweep()
            self._sync.poll()

    def _look_for_thresholds(self) -> None:
        self._announcer.due = True

    def _write(self, batch: Batch) -> None:
        """Write a batch and raise the store to it. Entries whose rows are locked stay in it."""
        changed, waiting = self._commit(batch)
        try:
            self._raise(changed)
        finally:
            batch.entries = {row_key: batch.entries[row_key] for row_key in waiting}
            if self._spool and not waiting:
                self._spool.discard(batch)

    def _commit(self, batch: Batch) -> tuple[list[QuotaUsage], set[RowKey]]:
        """Gives the rows to raise the store to, and the keys of those that must wait."""
        entries, origin, reached = batch.entries, self._origin(), []
        with writing("QuotaUsage") as usages:
            due = rows.claim(usages, batch)
            accounts = rows.accounts_at(usages, entries)
            # A period with credit needs a row, by which a change of that credit finds its counter.
            new = {
                row_key: entry
                for row_key, entry in entries.items()
                if entry.deserves_row or (entry.limit.policy, row_key.subject) in accounts
            }
            locked, missed = rows.lock(usages, entries, new, wait=False)
            if accounts:  # another worker may have written these rows, with a newer grant
                accounts = rows.accounts_at(usages, entries)
            for row in locked:
                if (row_key := rows.row_key_of(row)) in due:
                    entry, account = entries[row_key], accounts.get((row.policy, row.subject))
                    rows.apply(row, entry, account)
                    if account:
                        account.note(row)
                    self._stamp(row, entry, origin)
                    if entry.rated_at:
                        reached += thresholds.claim(row, entry.limit.thresholds, entry.refused)
            rows.save(usages, locked)
            model("QuotaNotice").objects.using(usages.db).bulk_create(reached)
            if waiting := due & missed:
                rows.postpone(usages, batch, waiting)
            others = rows.sharing_credit(usages, accounts, but=[row.pk for row in locked])
        if reached or not due:  # the try that did commit may have reached thresholds
            self._announcer.due = True
        return [rows.offered(row, accounts) for row in (*others, *locked)], waiting

    def _stamp(self, row: QuotaUsage, entry: Entry, origin: int | None) -> None:
        """Set the times by which a store that is behind finds the row."""
        if entry.deserves_row:
            row.written_at, row.written_by = moment(clock.now()), origin
            # In an outage, this worker may end before the store is back. Then another raises it.
            if entry.adjusted or self._stores.primary.error:
                row.adjusted_at = row.written_at

    # Between the two

    def _is_primary(self, result: Result) -> bool:
        return result.source is not None and not result.source.degraded

    def _row_key(self, charge: Charge, start: int) -> RowKey:
        return RowKey(charge.subject, start, charge.limit.counter + self._suffix)

    def _by_row_key(self, quotas: Iterable[Charge]) -> dict[RowKey, Charge]:
        return {self._row_key(quota, quota.ends.start): quota for quota in quotas}

    def _rows(self, quotas: Sequence[Charge], read: _Read) -> list[QuotaUsage]:
        """These quotas' rows with what this worker has yet to tell them. Empty if `read` fails."""
        by_key = self._by_row_key(quotas)
        own, found = self._unwritten.at(by_key), read(by_key)
        if not found:
            return []
        return [rows.including(found, key, quota, own[key]) for key, quota in by_key.items()]

    def _balances(self, quotas: Sequence[Charge]) -> list[Balance]:
        """With the database down, these hold only what this worker has yet to write."""
        if not self._has_tables:
            return [Balance()] * len(quotas)
        found = self._rows(quotas, lambda row_keys: self._read(row_keys) or rows.Found({}, {}))
        return [rows.balance_of(row) for row in found]

    def _read(self, row_keys: Collection[RowKey]) -> rows.Found | None:
        connection = connections[router.db_for_write(model("QuotaUsage"))]
        mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
        if connection.in_atomic_block and mode.upper() == "EXCLUSIVE":
            try:  # this request's own transaction keeps every other reader out of SQLite
                return self._read_here(row_keys)
            except UNUSABLE:
                return None
        return self._reader.read(row_keys)

    def _raise(self, changed: Iterable[QuotaUsage]) -> None:
        """Raise the store to rows that are committed."""
        charges = [rows.charge_of(row)._replace(balance=rows.balance_of(row)) for row in changed]
        if charges:
            self._stores.restore(charges)

    def _origin(self) -> int | None:
        return self._sync.origin()

    def _announce(self) -> None:
        self._announcer.start()


def _taking_credit(quota: Charge) -> Charge:
    """The quota that a caller has found to be the longest, which its old row may not say."""
    return quota._replace(cost=0, balance=None, limit=replace(quota.limit, takes_credit=True))
