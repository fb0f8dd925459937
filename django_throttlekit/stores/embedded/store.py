"""The embedded store: how a call reads and writes the file, and repairs one that is bad."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.step import step
from django_throttlekit.core.types import Algorithm, Answer, Charge, Op
from django_throttlekit.errors import logger
from django_throttlekit.stores.base import Busy, Store, StoreError, attempts
from django_throttlekit.stores.embedded import location
from django_throttlekit.stores.embedded.pages import Pages, from_row, outgrows_row, to_row

_SETUP = """
PRAGMA page_size = 2048; -- each write logs whole pages, and most states are small
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA temp_store = MEMORY;
CREATE TABLE IF NOT EXISTS counter (key TEXT NOT NULL UNIQUE, expires INTEGER, state BLOB);
CREATE INDEX IF NOT EXISTS expiry ON counter (expires);
CREATE TABLE IF NOT EXISTS page (key TEXT, number INTEGER, bytes BLOB, UNIQUE (key, number));
CREATE TRIGGER IF NOT EXISTS drop_pages AFTER DELETE ON counter BEGIN
    DELETE FROM page WHERE key = OLD.key;
END;

-- Inserting into this view changes several counters, if none differs from what was read.
CREATE TEMP VIEW change (state, key, was, expires, kept_until) AS SELECT 0, 0, 0, 0, 0;
CREATE TEMP TRIGGER apply INSTEAD OF INSERT ON change BEGIN
    SELECT RAISE(ABORT, 'changed')
        WHERE NEW.was IS NOT (SELECT state FROM counter WHERE key = NEW.key);
    DELETE FROM counter WHERE NEW.state IS NULL AND key = NEW.key;
    UPDATE counter SET state = NEW.state WHERE NEW.state IS NOT NEW.was AND key = NEW.key;
    UPDATE counter SET expires = NEW.kept_until WHERE key = NEW.key AND expires < NEW.expires;
    INSERT OR REPLACE INTO counter SELECT NEW.key, NEW.expires, NEW.state
        WHERE NEW.was IS NULL AND NEW.state IS NOT NULL;
END;
"""
_READ = "SELECT state FROM counter WHERE key = ?"
_UPDATE = "UPDATE counter SET state = ? WHERE key = ? AND state = ? AND expires >= ?"
# New rows clear out more than their number of expired ones, so the file follows the live counters.
_SWEEP_EVERY = 16
_SWEEP = "DELETE FROM counter WHERE rowid IN (SELECT rowid FROM counter WHERE expires <= ? LIMIT ?)"
_TRIES_UNLOCKED = 3
_STUCK = 3.0  # seconds locked with no write
_CONTENDED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class _Change(NamedTuple):
    """A row of the view `change`."""

    state: bytes | None
    key: str
    was: bytes | None
    expires: int = 0
    kept_until: int = 0


class _NeedsLock(Exception):
    """The call has pages to write, which takes several statements."""


class EmbeddedStore(Store):
    """Reads without the file's lock, and writes in one statement if nothing has changed since.

    SQLite then takes and frees the lock with no Python in between, so a worker that is waiting for
    the GIL holds nobody up. Only a call that keeps losing, or has pages to write, locks first.
    """

    name, reach = "embedded", "host"

    def __init__(self, directory: Path, filename: str) -> None:
        self._wanted = directory / filename
        self.path = ""
        self._db: sqlite3.Connection | None = None
        self._inode, self._added = 0, _SWEEP_EVERY - 1  # a short-lived process sweeps too
        self._lock = threading.RLock()

    def run(self, op: Op, charges: Sequence[Charge]) -> Answer:
        with self._lock:
            try:
                return self._run(op, charges)
            except (sqlite3.Error, OSError) as error:
                self.close()
                raise StoreError(f"{self.path or self._wanted}: {error}") from error

    def diagnose(self) -> list[str]:
        try:
            used = location.claim(self._wanted)
        except OSError as error:
            return [f"{self._wanted} cannot be written, nor can a temporary file: {error}"]
        if fault := self.foreign_file():
            return [fault]
        if used != self._wanted:
            return [
                f"{self._wanted} cannot be written, so counters are kept in {used}, which a "
                "restart may clear. Set THROTTLEKIT['STATE_DIR'] to a directory of this OS user's."
            ]
        return []

    def foreign_file(self) -> str | None:
        """Why this process would not see the workers' counters, if they run as another OS user."""
        with suppress(OSError):  # a call would then fail, and say why
            return location.kept_by_another_user(self._wanted, location.claim(self._wanted))
        return None

    def close(self) -> None:
        with self._lock:
            if self._db:
                self._db.close()
                self._db = None

    def __del__(self) -> None:
        self.close()

    @contextmanager
    def closed_for_fork(self) -> Iterator[None]:
        """SQLite forbids carrying a connection across a fork."""
        with self._lock:
            self.close()
            yield

    def _run(self, op: Op, charges: Sequence[Charge]) -> Answer:
        # SQLite's own waiting sleeps up to 100 ms at a time, and cannot tell busy from stuck.
        progress, since, repaired, tries_left = None, 0.0, False, _TRIES_UNLOCKED
        for waited in attempts():
            try:
                db = self._connection()
                if self._added >= _SWEEP_EVERY:
                    db.execute(_SWEEP, (clock.now(), 4 * _SWEEP_EVERY))
                    self._added = 0
                if tries_left:
                    with suppress(_NeedsLock):
                        return self._unlocked(db, op, charges)
                return self._locked(db, op, charges)
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0)
                if code == sqlite3.SQLITE_CONSTRAINT_TRIGGER and tries_left:
                    tries_left -= 1
                elif code & 0xFF in _CONTENDED:
                    if progress != (progress := self._last_write()):
                        since = waited
                    if waited - since > _STUCK:
                        raise
                elif not repaired and (code in _DAMAGED or code == sqlite3.SQLITE_IOERR_SHORT_READ):
                    logger.error("%s is damaged (%s). Its counters start anew.", self.path, error)
                    self._discard()
                    repaired = True
                else:
                    raise
        raise Busy

    def _unlocked(self, db: sqlite3.Connection, op: Op, charges: Sequence[Charge]) -> Answer:
        db.execute("BEGIN")
        with db:
            answer, changes = self._decide(db, op, charges, locked=False)
        _apply(db, changes)
        return answer

    def _locked(self, db: sqlite3.Connection, op: Op, charges: Sequence[Charge]) -> Answer:
        db.execute("BEGIN IMMEDIATE")
        with db:
            answer, changes = self._decide(db, op, charges, locked=True)
            _apply(db, changes)
        return answer

    def _decide(
        self, db: sqlite3.Connection, op: Op, charges: Sequence[Charge], *, locked: bool
    ) -> tuple[Answer, list[_Change]]:
        keys, values, changes = [], [], {}
        for charge in charges:
            keys.append(key := charge.key)
            was = row[0] if (row := db.execute(_READ, (key,)).fetchone()) else None
            values.append(from_row(db, key, was))
            changes[key] = _Change(was, key, was)  # one that is only read must not change either
        now = clock.now()
        readings, writes = step(op, charges, values, now)
        for index, expires, value in writes:
            key = keys[index]
            is_log = charges[index].limit.algorithm is Algorithm.SLIDING_WINDOW
            if value and is_log and outgrows_row(value):
                if not locked:
                    raise _NeedsLock
                row = to_row(Pages(db, key).save(value))
            else:
                row = to_row(value)
            self._added += values[index] is None
            # A little longer than needed, so that most hits leave the index alone.
            kept_until = expires + (expires - now) // 8
            changes[key] = _Change(row, key, changes[key].was, expires, kept_until)
        return (now, readings), [*changes.values()] if writes else []

    def _connection(self) -> sqlite3.Connection:
        # A worker that kept writing to a deleted file would count apart from the others.
        if self._db and self._is_our_file():
            return self._db
        self.close()
        if not self.path and (fault := self.foreign_file()):
            logger.warning("%s", fault)
        self.path = str(location.claim(self._wanted))
        self._inode = os.stat(self.path).st_ino
        db = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            db.executescript(_SETUP)
        except sqlite3.Error:
            db.close()
            raise
        self._db = db
        return db

    def _is_our_file(self) -> bool:
        try:
            return os.stat(self.path).st_ino == self._inode
        except FileNotFoundError:
            return False

    def _last_write(self) -> int:
        try:
            return os.stat(self.path + "-wal").st_mtime_ns
        except FileNotFoundError:
            return 0

    def _discard(self) -> None:
        if self._is_our_file():  # else another worker has replaced it already
            for suffix in ("-shm", "-wal", ""):
                Path(self.path + suffix).unlink(missing_ok=True)
        self.close()


def _apply(db: sqlite3.Connection, changes: list[_Change]) -> None:
    # Most calls change one counter that exists, which is quicker without the view.
    if len(changes) == 1 and changes[0].state and db.execute(_UPDATE, changes[0][:4]).rowcount:
        return
    if changes:
        rows = ", ".join(["(?, ?, ?, ?, ?)"] * len(changes))
        db.execute(f"INSERT INTO change VALUES {rows}", [*chain(*changes)])
