"""The ledger's rows: how entries change them, and the queries that read and write them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from copy import copy
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.db import OperationalError, connections
from django.db.models import Subquery

from django_throttlekit.core import clock
from django_throttlekit.core.calendar import Ends
from django_throttlekit.core.clock import moment, ms_of
from django_throttlekit.core.rates import DAY, Rate
from django_throttlekit.core.types import CEILING, Algorithm, Balance, Charge, Limit
from django_throttlekit.quotas.entries import BATCH, Entry, RowKey, is_account
from django_throttlekit.runtime.database import model, session, writing

if TYPE_CHECKING:
    from django_throttlekit.models import QuotaUsage

KEEP = 400 * DAY  # an account's past periods, and the references of grants
PRUNE_BATCH = 900  # SQLite may take no more than 999 parameters
_KEEP_MARK = 30 * DAY
_CHANGING = (
    *("ends_at", "used", "granted", "rate", "limit", "used_since_reset", "share", "reset_at"),
    *("generation", "adjusted_at", "adopted", "announced", "keep_until"),
    *("returned", "written_at", "written_by"),
)

# A row, and the last batch of this worker's that it includes.
Found = dict[RowKey, tuple["QuotaUsage", int]]


def row_key_of(row: QuotaUsage) -> RowKey:
    return RowKey(row.subject, ms_of(row.starts_at), row.counter)


def balance_of(row: QuotaUsage) -> Balance:
    return Balance(max(row.used_since_reset, 0), row.granted, row.generation, row.returned)


def charge_of(row: QuotaUsage) -> Charge:
    """What raises a store to the row. A store reads no window from a quota's limit."""
    counter = row.counter.partition("@")[0]  # a store adds its namespace by itself
    limit = Limit(Algorithm.CALENDAR, row.limit, DAY, row.limit, counter=counter, policy=row.policy)
    ends = Ends(ms_of(row.starts_at), ms_of(row.ends_at))
    return Charge(row.subject, limit, 0, ends=ends, balance=balance_of(row))


def new_row(row_key: RowKey, entry: Entry) -> QuotaUsage:
    row: QuotaUsage = model("QuotaUsage")(
        policy=entry.limit.policy,
        subject=row_key.subject,
        counter=row_key.counter,
        starts_at=moment(row_key.start),
    )
    _describe(row, entry)
    return row


def _describe(row: QuotaUsage, entry: Entry) -> None:
    row.rate, row.limit = str(Rate(entry.limit.quota, entry.limit.window)), entry.limit.capacity
    row.ends_at = moment(entry.end)
    row.keep_until = moment(entry.end + (KEEP if is_account(row.subject) else 0))


def start_generation(row: QuotaUsage, generation: int) -> None:
    row.generation, row.used_since_reset, row.returned = generation, 0, 0
    row.reset_at = row.adjusted_at = moment(clock.now())


def apply(row: QuotaUsage, entry: Entry) -> None:
    """All use goes on the bill. Only that since the last reset counts against the quota."""
    if entry.is_charged:
        _describe(row, entry)
    costs = dict(entry.costs)
    if (newest := max(costs, default=0)) > row.generation:  # reset while the database was down
        start_generation(row, newest)
    if entry.inherited is not None and not row.adopted:
        row.adopted, costs[0] = True, costs.get(0, 0) + entry.inherited
    counted, returned = costs.get(row.generation, 0), entry.returned.get(row.generation, 0)
    # A store that has not heard of a reset goes on in an old generation, so the time counts too.
    reset_at = ms_of(row.reset_at) if row.reset_at else 0
    for (generation, at), cost in entry.lots.items():
        if generation < row.generation and at > reset_at:
            counted += cost
    if reset_at <= entry.uncounted_since:
        counted += entry.uncounted
        returned += entry.returned.get(None, 0)
    row.returned = min(row.returned + returned, CEILING)
    row.used = min(row.used + sum(costs.values()) + entry.uncounted, CEILING)
    row.used_since_reset = min(row.used_since_reset + counted, CEILING)


def including(row: QuotaUsage, entries: Iterable[Entry], written: int) -> QuotaUsage:
    """The row as it will be with these entries, but for those of batches up to `written`."""
    row = copy(row)
    for entry in entries:
        if entry.batch is None or entry.batch > written:
            apply(row, entry)
    return row


def _near(usages: Any, row_keys: Collection[RowKey]) -> Any:
    """The rows at these keys, and perhaps a few more."""
    subjects, starts, counters = map(set, zip(*row_keys, strict=True))
    return usages.filter(
        subject__in=subjects, starts_at__in=[*map(moment, starts)], counter__in=counters
    )


def read(row_keys: Collection[RowKey], worker: UUID) -> Found:
    """The worker's mark comes in the same statement, so no batch can commit between the two."""
    found, ordered = {}, list(row_keys)
    with session("QuotaUsage") as usages:
        mark = Subquery(model("LedgerMark").objects.filter(worker=worker).values("batch"))
        for first in range(0, len(ordered), BATCH):
            for row in _near(usages, ordered[first : first + BATCH]).annotate(written=mark):
                found[row_key_of(row)] = row, row.written or 0
    return found


def lock(
    usages: Any, row_keys: Collection[RowKey], new: Mapping[RowKey, Entry]
) -> list[QuotaUsage]:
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
    found = list(usages.filter(pk__in=known.values()).order_by("pk").select_for_update())
    if new.keys() - map(
        row_key_of, found
    ):  # as under REPEATABLE READ, if another has just made one
        raise OperationalError("A row of the ledger is hidden from this transaction. Try again.")
    return found


def save(usages: Any, rows: Iterable[QuotaUsage]) -> None:
    """One plain statement a row: `bulk_update` takes many times the CPU to build its own."""
    connection, meta = connections[usages.db], usages.model._meta
    quote, fields = connection.ops.quote_name, [meta.get_field(name) for name in _CHANGING]
    values = []
    for row in rows:
        row.share = row.used_since_reset / max(row.limit + row.granted, 1)
        values.append(
            [*(f.get_db_prep_save(getattr(row, f.name), connection) for f in fields), row.pk]
        )
    columns = ", ".join(f"{quote(field.column)} = %s" for field in fields)
    if values:
        with connection.cursor() as cursor:
            cursor.executemany(f"UPDATE {quote(meta.db_table)} SET {columns} WHERE id = %s", values)


def mark(usages: Any, worker: UUID, batch: int) -> bool:
    """Record a batch in its own transaction. False if an earlier try at it did commit."""
    marks, until = model("LedgerMark").objects.using(usages.db), moment(clock.now() + _KEEP_MARK)
    marks.bulk_create([marks.model(worker=worker, keep_until=until)], ignore_conflicts=True)
    return bool(marks.filter(worker=worker, batch__lt=batch).update(batch=batch, keep_until=until))


def prune() -> int:
    """Delete some of the rows whose time is up, and say how many went."""
    names, deleted = ("QuotaUsage", "QuotaGrant", "LedgerMark"), 0
    with session("QuotaUsage") as usages:
        tables = [model(name).objects.using(usages.db) for name in names]
        old = [table.filter(keep_until__lte=moment(clock.now())) for table in tables]
        ids = [list(rows.values_list("pk", flat=True)[:PRUNE_BATCH]) for rows in old]
    if any(ids):
        with writing("QuotaUsage"):
            for rows, pks in zip(old, ids, strict=True):
                deleted += rows.filter(pk__in=pks).delete()[0]
    return deleted
