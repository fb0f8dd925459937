"""What the engine asks of the ledger, and what keeps the store and the database in step."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from django.apps import apps
from django.db import IntegrityError, connections, router, transaction

from django_throttlekit.core import clock
from django_throttlekit.core.background import Periodic
from django_throttlekit.core.clock import moment
from django_throttlekit.core.types import CEILING, Balance, Charge, Op
from django_throttlekit.quotas import rows, thresholds
from django_throttlekit.quotas.entries import ChargeRecord, Entry, RowKey, Unwritten, in_period
from django_throttlekit.quotas.reader import Reader
from django_throttlekit.quotas.sync import Sync
from django_throttlekit.runtime.database import UNUSABLE, model, writing
from django_throttlekit.signals import threshold_reached
from django_throttlekit.stores.failover.failover import Failover, Result

if TYPE_CHECKING:
    from django_throttlekit.models import QuotaUsage

MAX_REFERENCE = 200
SWEEP = 30.0  # seconds between looks for the thresholds that another worker has left unannounced


class Ledger:
    name = "Quota usage"
    refusals: tuple[type[Exception], ...] = UNUSABLE  # how the database says that it is unusable

    def __init__(self, stores: Failover, namespace: str = "") -> None:
        """`namespace` keeps its rows apart, as it does the store's counters."""
        self._stores, self._suffix = stores, namespace and f"@{namespace}"
        self._has_tables = apps.is_installed("django_throttlekit")
        self._worker, self._unwritten = uuid.uuid4(), Unwritten(self._row_key)
        self._reader = Reader(partial(rows.read, worker=self._worker))
        self._announcer = thresholds.Announcer()
        self._sync = Sync(stores, self._raise)
        self._sweep = Periodic(self._look_for_thresholds, SWEEP)
        self._has_woken = False

    # For the engine

    def add(self, record: ChargeRecord, cost: int, inherited: int | None = None) -> None:
        """Bill a final charge. `inherited` is a count of format 1 that the store was found with."""
        if self._has_tables:
            self._unwritten.add(record, cost, inherited)

    def note_refusals(self, result: Result) -> None:
        """Tell the rows of the quotas that are over their limit, which may be a new, lower one."""
        for charge, reading in zip(result.charges, result.readings, strict=True):
            if reading.over and reading.balance:
                self.add(ChargeRecord(charge, reading.reset - 1, reading.balance), 0)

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
        """After idling, and before a request is decided: learn what other hosts have written."""
        self._has_woken = True
        if self._has_tables:
            self._sync.hurry()

    @property
    def must_wake(self) -> bool:
        """Whether this is the process's first quota, or another request is waking the ledger."""
        return not self._has_woken or bool(self._sync.hurrying)

    def complete(self, op: Op, charges: Sequence[Charge], result: Result) -> Result:
        """Run a call again, with what the ledger knows of its quotas. It blocks."""
        counts = {
            charge.key: reading.used
            for charge, reading in zip(result.charges, result.readings, strict=True)
            if reading.unknown and self._is_primary(result)
        }
        quotas = {}
        for charge in charges:
            if charge.limit.is_quota:
                ends = in_period(charge.ends, result.now)
                row_key = self._row_key(charge, ends.start)
                quotas[row_key] = charge._replace(ends=ends)
                # This also has the store raised soon, in case the ledger cannot be read now.
                self.add(ChargeRecord(quotas[row_key]), 0, counts.get(charge.key))
        balances = self._balances(quotas)
        known = {c.key: c._replace(balance=balances[row_key]) for row_key, c in quotas.items()}
        result = self._stores.run(op, [known.get(charge.key, charge) for charge in charges])
        given = {charge.key: charge for charge in charges if charge.key in known}
        return result._replace(charges=[given.get(c.key, c) for c in result.charges])

    def balance(self, charge: Charge) -> Balance:
        """Where a quota stands, without asking the store. It blocks."""
        row_key = self._row_key(charge, charge.ends.start)
        return self._balances({row_key: charge})[row_key]

    def grant(self, charge: Charge, amount: int, reference: str | None) -> QuotaUsage | None:
        """Add to the present period, in the caller's transaction. None for a repeat."""
        if reference and not (reference.isprintable() and len(reference) <= MAX_REFERENCE):
            raise ValueError(f"A reference is printable text of up to {MAX_REFERENCE} characters.")
        entries = {self._row_key(charge, charge.ends.start): Entry(charge.limit, charge.ends.end)}
        with writing("QuotaUsage") as usages:
            try:
                with transaction.atomic(usages.db):
                    model("QuotaGrant").objects.using(usages.db).create(
                        policy=charge.limit.policy,
                        subject=charge.subject,
                        reference=reference or None,
                        amount=amount,
                        created_at=moment(clock.now()),
                        keep_until=moment(charge.ends.end + rows.KEEP),
                    )
            except IntegrityError:
                return None
            [row] = rows.lock(usages, entries, entries)
            row.granted, row.adjusted_at = min(row.granted + amount, CEILING), moment(clock.now())
            rows.save(usages, [row])
        self._raise_on_commit(usages.db, [row])
        return row

    def reset(self, charges: Sequence[Charge]) -> bool:
        """Start a new generation of each quota. False if neither database nor store has it."""
        quotas = [c._replace(cost=0, balance=None) for c in charges if c.limit.is_quota]
        if not quotas:
            return True
        looked = self._stores.run(Op.LOOK, quotas)
        if any(reading.unknown for reading in looked.readings):
            looked = self.complete(Op.LOOK, quotas, looked)
        pairs = zip(looked.charges, looked.readings, strict=True)
        held = {self._row_key(c, c.ends.start): r.balance for c, r in pairs if r.balance}
        by_key = {self._row_key(charge, charge.ends.start): charge for charge in quotas}
        entries = {row_key: Entry(c.limit, c.ends.end) for row_key, c in by_key.items()}
        unused = {
            row_key for row_key, old in held.items() if not old.used and self._is_primary(looked)
        }
        try:
            with writing("QuotaUsage") as usages:
                changed = rows.lock(
                    usages, entries, {p: entries[p] for p in entries.keys() - unused}
                )
                for row in changed:
                    in_store = held.get(rows.row_key_of(row), Balance())
                    rows.start_generation(row, max(row.generation, in_store.generation) + 1)
                rows.save(usages, changed)
        except self.refusals:  # the store goes first, and the ledger follows when it can
            fresh = [
                by_key[row_key]._replace(balance=Balance(0, old.granted, old.generation + 1))
                for row_key, old in held.items()
            ]
            for charge in fresh:
                self.add(ChargeRecord(charge, balance=charge.balance), 0)
            self._stores.restore(fresh)
            return len(held) == len(entries) and self._is_primary(looked)
        self._raise_on_commit(usages.db, changed)
        return True

    # For the writer

    @property
    def pending(self) -> bool:
        return bool(self._unwritten or self._announcer.pending)

    def flush(self) -> None:
        try:
            for _ in range(self._unwritten.batches()):
                if batch := self._unwritten.next_batch():
                    self._write(batch)
        finally:
            self._announce()

    def poll(self) -> None:
        """Look for what other workers have written, if that is due."""
        if self._has_tables:
            if threshold_reached.receivers:
                self._sweep()
            self._sync.poll()

    def _look_for_thresholds(self) -> None:
        self._announcer.due = True

    def _write(self, batch: dict[RowKey, Entry]) -> None:
        new = {row_key: entry for row_key, entry in batch.items() if entry.deserves_row}
        origin, reached = self._origin(), []
        with writing("QuotaUsage") as usages:
            unwritten = rows.mark(usages, self._worker, self._unwritten.batch_number)
            changed = rows.lock(usages, batch, new)
            if unwritten:
                for row in changed:
                    entry = batch[rows.row_key_of(row)]
                    rows.apply(row, entry)
                    if origin and entry.deserves_row:
                        row.written_at, row.written_by = moment(clock.now()), origin
                    if entry.deserves_row and self._stores.primary.error:
                        # This worker may end before the store is back. Then another raises it.
                        row.adjusted_at = moment(clock.now())
                    if entry.is_charged:
                        reached += thresholds.claim(row, entry.limit.thresholds)
                rows.save(usages, changed)
                model("QuotaNotice").objects.using(usages.db).bulk_create(reached)
        if reached or not unwritten:  # the try that did commit may have reached thresholds
            self._announcer.due = True
        try:
            self._raise(changed)
        finally:
            self._unwritten.batch = {}

    # Between the two

    def _is_primary(self, result: Result) -> bool:
        return result.source is not None and not result.source.degraded

    def _row_key(self, charge: Charge, start: int) -> RowKey:
        return RowKey(charge.subject, start, charge.limit.counter + self._suffix)

    def _balances(self, quotas: dict[RowKey, Charge]) -> dict[RowKey, Balance]:
        """What the database holds, and what this worker has yet to tell it."""
        if not self._has_tables:
            return dict.fromkeys(quotas, Balance())
        own, found, balances = self._unwritten.at(quotas), self._read(quotas) or {}, {}
        for row_key, charge in quotas.items():
            blank = rows.new_row(row_key, Entry(charge.limit, charge.ends.end))
            row, written = found.get(row_key, (blank, 0))
            balances[row_key] = rows.balance_of(rows.including(row, own[row_key], written))
        return balances

    def _read(self, row_keys: Collection[RowKey]) -> rows.Found | None:
        connection = connections[router.db_for_write(model("QuotaUsage"))]
        mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
        if connection.in_atomic_block and mode.upper() == "EXCLUSIVE":
            try:  # this request's own transaction keeps every other reader out of SQLite
                return rows.read(row_keys, self._worker)
            except UNUSABLE:
                return None
        return self._reader.read(row_keys)

    def _raise(self, changed: Iterable[QuotaUsage]) -> None:
        """Raise the store to rows that are committed."""
        if charges := [rows.charge_of(row) for row in changed]:
            self._stores.restore(charges)

    def _raise_on_commit(self, alias: str, changed: list[QuotaUsage]) -> None:
        if connections[alias].in_atomic_block:
            transaction.on_commit(lambda: self._raise(changed), alias, robust=True)
        else:
            self._raise(changed)

    def _origin(self) -> int | None:
        return self._sync.origin()

    def _announce(self) -> None:
        self._announcer.start()
