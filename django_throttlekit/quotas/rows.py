"""The ledger's rows: how entries change them, and the queries that read and write them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from copy import copy
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID, uuid5

from django.db import connections
from django.db.models import Exists, OuterRef, Subquery

from django_throttlekit.core import clock
from django_throttlekit.core.calendar import Ends
from django_throttlekit.core.clock import moment, ms_of
from django_throttlekit.core.quotas import merged
from django_throttlekit.core.rates import DAY
from django_throttlekit.core.types import CEILING, Algorithm, Balance, Charge, Limit
from django_throttlekit.quotas import credit
from django_throttlekit.quotas.entries import BATCH, Batch, Entry, RowKey, is_account, is_address
from django_throttlekit.runtime.database import model, session, writing

if TYPE_CHECKING:
    from django_throttlekit.models import QuotaUsage

KEEP_ACCOUNT, KEEP_KEY = 400 * DAY, 90 * DAY  # how long past periods stay; an address's do not
KEEP_MARK = 30 * DAY
_LONGEST_PERIOD = 367 * DAY
PRUNE_BATCH = 900  # SQLite may take no more than 999 parameters
_IDENTITY = ("id", "policy", "subject", "counter", "starts_at")  # the fields that never change


class Found(NamedTuple):
    rows: dict[RowKey, tuple[QuotaUsage, int]]  # each with the worker's last batch that it includes
    accounts: credit.Accounts


class Locked(NamedTuple):
    rows: list[QuotaUsage]  # the earliest period first, since that has first call on credit
    missed: set[RowKey]  # rows that another transaction holds, or hides from this one


def row_key_of(row: QuotaUsage) -> RowKey:
    return RowKey(row.subject, ms_of(row.starts_at), row.counter)


def balance_of(row: QuotaUsage) -> Balance:
    used = max(row.used_since_reset, 0)
    return Balance(used, row.granted, row.generation, row.returned, row.withdrawn, row.past_plan)


def past_plan_with(row: QuotaUsage, held: Balance, limit: Limit) -> int:
    """The row's use past its plan, with what a store holds that is not final or not written."""
    latest = merged(balance_of(row), held)
    # The row may not know of a downgrade yet, and the caller may not know the subject's tier.
    past_quota = latest.used - min(row.limit, limit.capacity)
    # Under an override, the row has more past the plan than is past the quota.
    return min(latest.past_plan, max(past_quota, row.past_plan))


def charge_of(row: QuotaUsage) -> Charge:
    """A charge of nothing on the row's quota. A store reads no window from a quota's limit."""
    counter = row.counter.partition("@")[0]  # a store adds its namespace by itself
    limit = Limit(
        Algorithm.CALENDAR,
        row.limit,
        DAY,
        row.limit,
        counter=counter,
        policy=row.policy,
        takes_credit=row.takes_credit,
        overage=row.overage_limit,
        raised_by=_raised_by(row),
    )
    ends = Ends(ms_of(row.starts_at), ms_of(row.ends_at))
    return Charge(row.subject, limit, 0, ends=ends, balance=None)


def _raised_by(row: QuotaUsage) -> int:
    """The room in the row's limit beside use past the plan, which only an override leaves."""
    return max(row.limit - balance_of(row).covered, 0) if row.past_plan else 0


def new_row(row_key: RowKey, entry: Entry) -> QuotaUsage:
    row: QuotaUsage = model("QuotaUsage")(
        policy=entry.limit.policy,
        subject=row_key.subject,
        counter=row_key.counter,
        starts_at=moment(row_key.start),
    )
    _describe(row, entry)
    row.keep_until = _keep_until(row)
    return row


def _describe(row: QuotaUsage, entry: Entry) -> None:
    row.rate, row.limit = entry.limit.rate, entry.limit.capacity
    row.takes_credit, row.overage_limit = entry.limit.takes_credit, entry.limit.overage
    row.ends_at = moment(entry.end)


def _keep_until(row: QuotaUsage) -> datetime:
    if row.lasting_spent:  # every later period's credit depends on it
        return moment(credit.FOREVER)
    if row.lapsing_spent or row.credit_returned or is_account(row.subject):
        return moment(ms_of(row.ends_at) + KEEP_ACCOUNT)
    return moment(ms_of(row.ends_at) + (0 if is_address(row.subject) else KEEP_KEY))


def reset(
    row: QuotaUsage, entry: Entry, account: credit.Account | None, held: Balance, at: int
) -> None:
    """Give a period its plan and lapsing credit back. `held` is what the store had at that time.

    Lasting credit stays spent, also what only the store knows of.
    """
    if account and row.takes_credit:
        account.spend(row, past_plan_with(row, held, entry.limit))
    _start_generation(row, max(row.generation, held.generation) + 1, at)
    apply(row, entry, account)


def _start_generation(row: QuotaUsage, generation: int, at: int) -> None:
    row.generation, row.used_since_reset, row.returned, row.covered = generation, 0, 0, 0
    row.lasting_before_reset = row.lasting_spent
    row.reset_at, row.adjusted_at = moment(at), moment(clock.now())


def apply(row: QuotaUsage, entry: Entry, account: credit.Account | None) -> None:
    """Tell a row of an entry. Use takes the plan, then credit, then overage."""
    before, is_raised = balance_of(row), entry.limit.raised_by or _raised_by(row)
    row.covered = before.covered
    # Workers write in any order, so the time tells which of them has seen the latest plan.
    if entry.rated_at and entry.rated_at >= _time(row.rated_at):
        _describe(row, entry)
        row.rated_at = moment(entry.rated_at)
    elif entry.adjusted and entry.limit.takes_credit:
        row.takes_credit = True
    _add_use(row, entry)
    is_current = entry.generation == row.generation
    covered = max(row.covered, row.limit, entry.covered if is_current else 0)
    kept = _kept_past_plan(row, entry, before) if is_raised else 0
    past_plan = max(row.used_since_reset - covered, kept, 0)
    if account and row.takes_credit:
        _refund_lasting_credit(row, entry)
        admitted = entry.credit_spent if is_current else 0
        # Credit that was spent twice is no debt, so the plan covers what has gone missing.
        past_plan -= account.spend(row, past_plan, entry.credit_offered, admitted)
    elif entry.rated_at and not row.takes_credit:
        row.granted = row.withdrawn = 0
    row.covered = max(row.used_since_reset - past_plan, 0)
    ceiling = max(row.overage, row.overage_limit, entry.overage_limit)
    row.overage = min(max(past_plan - row.granted, 0), ceiling)
    row.keep_until = _keep_until(row)


def _kept_past_plan(row: QuotaUsage, entry: Entry, before: Balance) -> int:
    """The earlier use that stays past the plan under an override, as in `Balance.after`."""
    if row.generation != before.generation:
        return 0
    kept = before.past_plan - (row.returned - before.returned)
    included = entry.limit.capacity - entry.limit.raised_by if entry.rated_at else 0
    return min(kept, row.used_since_reset - included)


def _refund_lasting_credit(row: QuotaUsage, entry: Entry) -> None:
    """Give back the credit that a reset has kept spent, for costs that were lowered since."""
    all_credit, freed = row.granted + row.lasting_before_reset, 0
    for refund in entry.refunds:
        if refund.generation < row.generation and refund.at >= _time(row.reset_at):
            # What went past all the credit was overage, which the reset has cleared.
            overage = max(refund.past_plan - all_credit, 0)
            # An earlier reset's credit had been withdrawn before the cost was made, and stays so.
            freed += max(min(refund.amount - overage, row.withdrawn - refund.withdrawn), 0)
    freed = min(freed, row.lasting_before_reset)
    row.lasting_before_reset -= freed
    row.lasting_spent -= freed
    row.credit_returned += freed


def _time(field: datetime | None) -> int:
    return ms_of(field) if field else 0


def _add_use(row: QuotaUsage, entry: Entry) -> None:
    """All use goes on the bill. Only that since the last reset counts against the quota."""
    costs = dict(entry.costs)
    if (newest := max(costs, default=0)) > row.generation:  # reset while the database was down
        _start_generation(row, newest, clock.now())
    if entry.inherited is not None and not row.adopted:
        row.adopted, costs[0] = True, costs.get(0, 0) + entry.inherited
    counted, returned = costs.get(row.generation, 0), entry.returned.get(row.generation, 0)
    # A store that has not heard of a reset goes on in an old generation, so the time counts too.
    reset_at = _time(row.reset_at)
    for (generation, at), cost in entry.lots.items():
        if generation < row.generation and at > reset_at:
            counted += cost
    if reset_at <= entry.uncounted_since:
        counted += entry.uncounted
        returned += entry.returned.get(None, 0)
    row.returned = min(row.returned + returned, CEILING)
    row.used = min(row.used + sum(costs.values()) + entry.uncounted, CEILING)
    row.used_since_reset = min(row.used_since_reset + counted, CEILING)


def including(found: Found, row_key: RowKey, charge: Charge, own: Iterable[Entry]) -> QuotaUsage:
    """A quota's row as it will be with this worker's entries, and with its credit as of now."""
    blank = new_row(row_key, Entry(charge.limit, charge.ends.end))
    stored, written = found.rows.get(row_key, (blank, 0))
    row = copy(stored)
    for entry in own:
        if entry.batch > written:
            apply(row, entry, found.accounts.get((row.policy, row.subject)))
    return offered(row, found.accounts)


def offered(row: QuotaUsage, accounts: credit.Accounts) -> QuotaUsage:
    """Give a present row the credit that a store should hold for it. This is not for saving."""
    if (account := accounts.get((row.policy, row.subject))) and ms_of(row.ends_at) > clock.now():
        account.offer(row)
    return row


def accounts_at(usages: Any, row_keys: Collection[RowKey]) -> credit.Accounts:
    """The credit of these rows' subjects, in any of their present periods or in these."""
    since = min(clock.now() - _LONGEST_PERIOD, *(row_key.start for row_key in row_keys))
    return credit.load(usages.db, {row_key.subject for row_key in row_keys}, since)


def sharing_credit(
    usages: Any, accounts: credit.Accounts, but: Collection[int]
) -> list[QuotaUsage]:
    """These accounts' other present periods, any of which a change of plan may bring into use."""
    if not accounts:
        return []
    found = usages.filter(
        subject__in={subject for _, subject in accounts}, ends_at__gt=moment(clock.now())
    )
    return [row for row in found.exclude(pk__in=but) if (row.policy, row.subject) in accounts]


def last_charged(policy: str, subject: str) -> Charge | None:
    """The present quota that a subject had last. Its credit outlives its plan and its policy."""
    with session("QuotaUsage") as usages:
        found = usages.filter(policy=policy, subject=subject, ends_at__gt=moment(clock.now()))
        row = found.order_by("takes_credit", "pk").last()
    return charge_of(row) if row else None


def _near(usages: Any, row_keys: Collection[RowKey]) -> Any:
    """The rows at these keys, and perhaps a few more."""
    subjects, starts, counters = map(set, zip(*row_keys, strict=True))
    return usages.filter(
        subject__in=subjects, starts_at__in=[*map(moment, starts)], counter__in=counters
    )


def read(row_keys: Collection[RowKey], worker: UUID) -> Found:
    """The worker's mark comes in the same statement, so no batch can commit between the two."""
    found, ordered = Found({}, {}), list(row_keys)
    with session("QuotaUsage") as usages:
        mark = Subquery(model("LedgerMark").objects.filter(worker=worker).values("batch"))
        for first in range(0, len(ordered), BATCH):
            some = ordered[first : first + BATCH]
            for row in _near(usages, some).annotate(written=mark):
                found.rows[row_key_of(row)] = row, row.written or 0
            found.accounts.update(accounts_at(usages, some))
    return found


def lock(
    usages: Any, row_keys: Collection[RowKey], new: Mapping[RowKey, Entry], *, wait: bool
) -> Locked:
    """Lock the rows at these keys, after making those of `new` that are missing.

    Workers make rows in one order and then lock them in one order, so that none deadlock.
    """

    def ids() -> dict[RowKey, int]:
        near = _near(usages, row_keys).only("subject", "starts_at", "counter")
        return {row_key: row.pk for row in near if (row_key := row_key_of(row)) in row_keys}

    # On SQLite, a transaction that reads before it writes fails at once beside another writer.
    # On MySQL, an insert that meets its row takes a shared lock, on which two workers deadlock.
    known = {} if new and connections[usages.db].vendor == "sqlite" else ids()
    if missing := sorted(new.keys() - known.keys()):
        usages.bulk_create(
            [new_row(row_key, new[row_key]) for row_key in missing], ignore_conflicts=True
        )
        known = ids()
    skip = not wait and connections[usages.db].features.has_select_for_update_skip_locked
    wanted = usages.filter(pk__in=known.values()).order_by("pk")
    found = sorted(wanted.select_for_update(skip_locked=skip), key=lambda row: row.starts_at)
    # Under REPEATABLE READ, a row that another worker has just made is hidden.
    return Locked(found, {*known, *new} - {*map(row_key_of, found)})


def share_of(row: QuotaUsage) -> float:
    """How much of the limit and the credit is gone. Past 1, it shows by how much."""
    size = row.limit + row.granted
    return (size - row.remaining if row.remaining else row.used_since_reset) / max(size, 1)


def save(usages: Any, rows: Iterable[QuotaUsage]) -> None:
    """One plain statement a row: `bulk_update` takes many times the CPU to build its own."""
    connection, meta = connections[usages.db], usages.model._meta
    fields = [field for field in meta.concrete_fields if field.name not in _IDENTITY]
    quote, values = connection.ops.quote_name, []
    for row in rows:
        row.share = share_of(row)
        values.append(
            [*(f.get_db_prep_save(getattr(row, f.name), connection) for f in fields), row.pk]
        )
    columns = ", ".join(f"{quote(field.column)} = %s" for field in fields)
    if values:
        with connection.cursor() as cursor:
            cursor.executemany(f"UPDATE {quote(meta.db_table)} SET {columns} WHERE id = %s", values)


def claim(usages: Any, batch: Batch) -> set[RowKey]:
    """Mark a batch as written, in its own transaction. Gives the rows that no earlier try wrote."""
    marks, until = model("LedgerMark").objects.using(usages.db), moment(clock.now() + KEEP_MARK)
    marks.bulk_create([marks.model(worker=batch.worker, keep_until=until)], ignore_conflicts=True)
    earlier = marks.filter(worker=batch.worker, batch__lt=batch.number)
    if earlier.update(batch=batch.number, keep_until=until):
        return set(batch.entries)
    if not (own := marks.select_for_update().filter(worker=_own_mark(batch)).first()):
        return set()
    marks.filter(pk=own.pk).update(waiting=[])
    return {RowKey(*row_key) for row_key in own.waiting}


def postpone(usages: Any, batch: Batch, row_keys: Collection[RowKey]) -> None:
    """Record that these rows of a claimed batch are left for a later try."""
    marks, until = model("LedgerMark").objects.using(usages.db), moment(clock.now() + KEEP_MARK)
    fields = {"waiting": sorted(row_keys), "keep_until": until}
    marks.update_or_create(worker=_own_mark(batch), defaults=fields)


def _own_mark(batch: Batch) -> UUID:
    return uuid5(batch.worker, str(batch.number))


def prune() -> int:
    """Delete some of the rows whose time is up, and say how many went."""
    now, deleted = moment(clock.now()), 0
    with session("QuotaUsage") as usages:
        # A store's figures for a present period include what other periods have handed back.
        alike = usages.filter(policy=OuterRef("policy"), subject=OuterRef("subject"))
        tables = [
            usages.exclude(Exists(alike.filter(ends_at__gt=now)), credit_returned__gt=0),
            model("QuotaGrant").objects.using(usages.db),
            model("LedgerMark").objects.using(usages.db),
        ]
        old = [table.filter(keep_until__lte=now) for table in tables]
        ids = [list(rows.values_list("pk", flat=True)[:PRUNE_BATCH]) for rows in old]
    if any(ids):
        with writing("QuotaUsage"):
            for rows, pks in zip(old, ids, strict=True):
                deleted += rows.filter(pk__in=pks).delete()[0]
    return deleted
