"""The counters of a replay, which go to disk when there are many."""

import sqlite3
from collections.abc import Sequence

from django_throttlekit.core import clock
from django_throttlekit.core.step import step
from django_throttlekit.core.types import Answer, Balance, Charge, Op
from django_throttlekit.stores.base import Store

IN_MEMORY = 20_000


class ReplayStore(Store):
    """A store that never drops a live counter."""

    name, reach = "replay", "process"

    def __init__(self) -> None:
        self._recent: dict[str, tuple[int, bytes | None]] = {}  # each with its expiry
        self._db = sqlite3.connect("")  # a temporary file, deleted on closing
        self._db.execute("CREATE TABLE counter (key PRIMARY KEY, value) WITHOUT ROWID")

    def run(self, op: Op, charges: Sequence[Charge]) -> Answer:
        now, keys, values, known = clock.now(), [], [], []
        for charge in charges:
            keys.append(key := charge.key)
            values.append(self._recent[key][1] if key in self._recent else self._on_disk(key))
            # There is no ledger, so a quota that the store does not hold is unused.
            known.append(charge if charge.balance else charge._replace(balance=Balance()))
        readings, writes = step(op, known, values, now)
        for index, expires, value in writes:
            self._recent[keys[index]] = expires, value
        if len(self._recent) > IN_MEMORY:
            self._spill(now)
        return now, readings

    def close(self) -> None:
        self._db.close()

    def _on_disk(self, key: str) -> bytes | None:
        row = self._db.execute("SELECT value FROM counter WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def _spill(self, now: int) -> None:
        recent = sorted(self._recent.items())
        live = [(key, value) for key, (expires, value) in recent if expires > now]
        void = [(key,) for key, (expires, _) in recent if expires <= now]
        self._db.executemany("REPLACE INTO counter VALUES (?, ?)", live)
        self._db.executemany("DELETE FROM counter WHERE key = ?", void)
        self._recent = {}
