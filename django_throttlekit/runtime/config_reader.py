"""Reads stored policies and overrides, at a cost that follows what has changed.

Overrides are held in pages, by primary key. Saving or deleting a row gives its part a new
`Revision`, and workers read only those parts. A thorough read also finds changes that nothing
announced, by a digest of each page that the database computes.
"""

import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import Aggregate, Count, F, Q, TextField

from django_throttlekit.overrides.index import Rule
from django_throttlekit.policies.snapshot import Row
from django_throttlekit.runtime.database import session, writing

POLICIES, EVERYTHING = "policies", "everything"  # the parts that are not a page's number
PAGE_BITS = 9
_MAX_RANGES = 100  # past this many pages, the whole table is read
_COLUMNS = (*Rule._fields[:-1], "expires_at")
_DIGESTS = {
    "postgresql": "ENCODE(SHA256(CONVERT_TO("
    "STRING_AGG(ROW(%(expressions)s)::text, '' ORDER BY id), 'UTF8')), 'hex')",
    "mysql": "SUM(CRC32(JSON_ARRAY(%(expressions)s)))",
    "sqlite": "GROUP_CONCAT(JSON_ARRAY(%(expressions)s))",  # it has no hash function
}


class Page(NamedTuple):
    digest: int | None  # None on a database that gives none
    rules: list[Rule]


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredConfig:
    rows: list[Row] | None = None  # None until they are read
    pages: Mapping[int, Page] = field(default_factory=dict)
    revisions: Mapping[str, int] = field(default_factory=dict)

    def rules_not_in(self, other: "StoredConfig") -> Iterator[Rule]:
        for number, page in self.pages.items():
            theirs = other.pages.get(number)
            if theirs is None:
                yield from page.rules
            elif theirs is not page:
                yield from set(page.rules).difference(theirs.rules)


def page_of(pk: int) -> str:
    """The part that holds an override."""
    return str(pk >> PAGE_BITS)


def revise(parts: Iterable[str]) -> None:
    with writing("Revision") as revisions:
        # One order for all workers, so that none deadlock.
        for part in sorted(parts):
            revisions.update_or_create(part=part, defaults={"token": secrets.randbits(63)})


def read(known: StoredConfig, thorough: bool) -> StoredConfig:
    """What is stored now. It shares with `known` each page that has not changed."""
    with session("Revision") as table:
        revisions = dict(table.values_list("part", "token"))  # first, so that no change is missed
        revised = {part for part, token in revisions.items() if known.revisions.get(part) != token}
        thorough = thorough or known.rows is None or EVERYTHING in revised
        rows = _read_policies() if thorough or POLICIES in revised else known.rows
        numbers = {int(part) for part in revised - {POLICIES, EVERYTHING}}
        pages = _read_pages(known.pages, numbers, thorough) if thorough or numbers else known.pages
    return StoredConfig(rows=rows, pages=pages, revisions=revisions)


def _read_policies() -> list[Row]:
    with session("StoredPolicy") as policies:
        return [policy.row() for policy in policies.order_by("pk")]


def _read_pages(known: Mapping[int, Page], revised: set[int], thorough: bool) -> dict[int, Page]:
    with session("Override") as overrides:
        live = overrides.live()
        digests = _digests(live if thorough else _within(live, revised))
        pages = {
            number: page
            for number, page in known.items()
            if number not in revised
            and (not thorough or (page.digest is not None and page.digest == digests.get(number)))
        }
        fresh = {number: Page(digests[number], []) for number in digests.keys() - pages.keys()}
        for values in _within(live, fresh).values_list(*_COLUMNS) if fresh else ():
            if page := fresh.get(values[0] >> PAGE_BITS):
                page.rules.append(Rule.of(values))
    return pages | fresh


def _within(overrides: Any, pages: Collection[int]) -> Any:
    """At least the overrides of these pages."""
    if len(pages) > _MAX_RANGES:
        return overrides
    ranges = (Q(pk__gte=page << PAGE_BITS, pk__lt=(page + 1) << PAGE_BITS) for page in pages)
    return overrides.filter(reduce(or_, ranges, Q(pk__in=[])))


def _digests(overrides: Any) -> dict[int, int | None]:
    """A digest of each page that holds any of these overrides."""
    pages = overrides.values_list(F("pk").bitrightshift(PAGE_BITS))
    if template := _DIGESTS.get(connections[overrides.db].vendor):
        digest = Aggregate(*_COLUMNS, template=template, output_field=TextField())
        return {number: hash(str(text)) for number, text in pages.annotate(digest=digest)}
    return {number: None for number, _count in pages.annotate(count=Count("pk"))}
