"""Files in STATE_DIR that hold a stopping worker's batches until any worker has written them.

A file keeps its batch's worker and number, so the worker's mark lets it be billed only once.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from django.db import connections, router

from django_throttlekit.core import clock
from django_throttlekit.core.types import Algorithm, Limit
from django_throttlekit.errors import logger
from django_throttlekit.quotas.entries import Batch, Entry, Refund, RowKey
from django_throttlekit.quotas.rows import KEEP_MARK
from django_throttlekit.runtime.database import model

FORMAT = 1
_LIMIT = (
    *("quota", "window", "capacity", "counter", "policy"),
    *("takes_credit", "overage", "raised_by", "thresholds"),
)
_TABLES = ("costs", "lots", "returned")  # an entry's dicts, whose keys JSON would turn into text


class Spool:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._saved: dict[Batch, Path] = {}
        self._saving = threading.RLock()  # reentrant, for a signal's handler

    def save(self, batch: Batch) -> None:
        """Put a batch on disk, unless it is there. Raises OSError."""
        from django_throttlekit.stores.embedded.location import claim

        with self._saving:
            if batch in self._saved:
                return
            name = f"{_prefix()}{batch.worker}-{batch.number:012}"
            draft = claim(self._state_dir / f"{name}.part")
            with draft.open("w", encoding="utf-8") as file:
                json.dump(_as_data(batch), file)
                file.flush()
                os.fsync(file.fileno())
            self._saved[batch] = draft.replace(draft.with_name(f"{name}.json"))

    def discard(self, batch: Batch) -> None:
        """Delete the file of a batch that is written. One that stays behind bills nothing."""
        if path := self._saved.pop(batch, None):
            with suppress(OSError):
                path.unlink()

    def left_behind(self) -> Iterator[Batch]:
        """The batches in this database's files, each worker's in the order of their numbers."""
        # A listing may miss a file that is made meanwhile, and yet show a later one, whose number
        # would mark both as written. A second listing has every file before those of the first.
        last = {_worker_of(path): path.name for path in self._files()}
        for path in self._files() if last else ():
            if path.name <= last.get(_worker_of(path), "") and (batch := _read(path)):
                self._saved[batch] = path
                try:
                    yield batch
                finally:
                    self._saved.pop(batch, None)

    def has_files(self) -> bool:
        return bool(self._files())

    def _files(self) -> list[Path]:
        """Those in STATE_DIR, and in the directory that `claim` uses when that is unwritable."""
        user, pattern = os.geteuid() if os.name == "posix" else 0, f"{_prefix()}*.json"
        private = Path(tempfile.gettempdir(), f"django-throttlekit-{user}")
        found: list[Path] = []
        with suppress(OSError):
            found += self._state_dir.glob(pattern)
        with suppress(OSError):
            if private.lstat().st_uid == user:
                found += private.glob(pattern)
        return sorted(found, key=lambda path: path.name)


def _prefix() -> str:
    """Projects may share a STATE_DIR, so a file's name says which database it is for."""
    database = connections.settings[router.db_for_write(model("QuotaUsage"))]
    place = [str(database[part]) for part in ("HOST", "PORT", "NAME", "USER")]
    place.append(str(database["OPTIONS"].get("service", "")))
    return f"unbilled-{hashlib.sha256(repr(place).encode()).hexdigest()[:16]}-"


def _worker_of(path: Path) -> str:
    return path.name.rpartition("-")[0]


def _read(path: Path) -> Batch | None:
    try:
        data = json.loads(path.read_text("utf-8"))
        if data["format"] > FORMAT:  # a later release's, for one of its workers to write
            return None
        batch = _from_data(data)
    except FileNotFoundError:  # another worker has just written it
        return None
    except (ValueError, KeyError, TypeError):
        logger.error("The quota use in %s is damaged, and is not billed.", path)
    else:
        if clock.now() < batch.made_at + KEEP_MARK:
            return batch
        # Its worker's mark may be pruned, and then nothing says whether it is on the bill.
        logger.error("The quota use in %s is too old to bill safely, and is dropped.", path)
    path.unlink(missing_ok=True)
    return None


def _as_data(batch: Batch) -> dict[str, Any]:
    entries, refunds = [], []
    for row_key, entry in batch.entries.items():
        data = {each.name: getattr(entry, each.name) for each in fields(entry)}
        data.update({name: list(data[name].items()) for name in _TABLES})
        data["limit"] = {name: getattr(entry.limit, name) for name in _LIMIT}
        del data["batch"]  # the file says which
        for refund in data.pop("refunds"):
            refunds.append([row_key, refund])
        entries.append([row_key, data])
    head = {"format": FORMAT, "worker": str(batch.worker), "number": batch.number}
    # Refunds lie apart, since an older worker takes an entry with an unknown field for damaged.
    return {**head, "made_at": batch.made_at, "entries": entries, "refunds": refunds}


def _from_data(data: dict[str, Any]) -> Batch:
    entries = {}
    for row_key, entry in data["entries"]:
        terms = {name: value for name, value in entry["limit"].items() if name in _LIMIT}
        terms["thresholds"] = tuple(terms["thresholds"])
        entry["limit"] = Limit(Algorithm.CALENDAR, **terms)
        entry["costs"], entry["returned"] = dict(entry["costs"]), dict(entry["returned"])
        entry["lots"] = {tuple(lot): cost for lot, cost in entry["lots"]}
        entries[RowKey(*row_key)] = Entry(**entry)
    for row_key, refund in data.get("refunds", ()):
        entries[RowKey(*row_key)].refunds.append(Refund(*refund))
    return Batch(uuid.UUID(data["worker"]), data["number"], entries, data["made_at"])
