"""Reads log files, and puts their requests in order of time."""

import io
import marshal
import sqlite3
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module

from django.utils.translation import gettext as _

from django_throttlekit.errors import shown
from django_throttlekit.replay.formats import PADDING, Entry, Unreadable, json_name, parse

EXAMPLE = '203.0.113.9 - - [10/Oct/2026:13:55:36 +0000] "GET /api/ HTTP/1.1" 200 512'
MAX_LINE, _GIVE_UP_AFTER, _NAMED, _PROGRESS_EVERY = 65_536, 10_000, 5, 10_000
# A server writes a line when a request ends, but may stamp it with when it began.
_USUAL_DISORDER = 120_000
# By their first bytes. Python can be built without these modules, so they are imported at need.
_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}


class Reader:
    """The entries of several logs, in order of time. Lines that cannot be read are counted."""

    def __init__(self, names: Sequence[str], header: str, progress: Callable[[str], None]) -> None:
        """`header` is the one in which proxies name the client."""
        self._names, self._header, self._progress = names, json_name(header), progress
        self.has_header = False  # whether any line has it. This is known before the first entry
        self.requests = self.unreadable = self.late = 0
        self.first_unreadable: list[str] = []

    def __iter__(self) -> Iterator[Entry]:
        """Yield the entries, sorted on disk, so that the files may be many and in any order."""
        entries = (entry for name in self._names for entry in self._entries(name))
        with closing(sqlite3.connect("")) as db:  # a temporary file, deleted on closing
            db.execute("CREATE TABLE log (time, n, entry, PRIMARY KEY (time, n)) WITHOUT ROWID")
            db.executemany(
                "INSERT INTO log VALUES (?, ?, ?)",
                ((entry.time, n, marshal.dumps(entry[:])) for n, entry in enumerate(entries)),
            )
            for done, (stored,) in enumerate(db.execute("SELECT entry FROM log ORDER BY time, n")):
                if not done % _PROGRESS_EVERY:
                    text = _("Replayed %(done)d of %(all)d requests...")
                    self._progress(text % {"done": done, "all": self.requests})
                yield Entry._make(marshal.loads(stored))

    def _entries(self, name: str) -> Iterator[Entry]:
        latest = 0
        faults: Counter[str] = Counter()  # by their reason, which is empty if it is not known
        examples: dict[str, str] = {}
        for number, line in _lines(name):
            try:
                entry = parse(line, self._header)
            except Unreadable as error:
                self.unreadable += 1
                if len(self.first_unreadable) < _NAMED:
                    self.first_unreadable.append(f"{name}:{number}")
                faults[str(error)] += 1
                examples.setdefault(str(error), line)
                if not latest and faults.total() >= _GIVE_UP_AFTER:
                    break
                continue
            if not self.requests % _PROGRESS_EVERY:
                self._progress(_("Read %d requests...") % self.requests)
            self.requests += 1
            self.has_header = self.has_header or bool(entry.forwarded)
            if entry.time > latest:
                latest = entry.time
            elif entry.time < latest - _USUAL_DISORDER:
                self.late += 1
            yield entry
        if faults and not latest:
            reason = next((reason for reason, _count in faults.most_common() if reason), "")
            raise _refusal(name, reason, examples[reason])


def _refusal(name: str, reason: str, line: str) -> ValueError:
    unknown = _(
        "it is not an access log in the common or combined format, JSON lines, Caddy's console "
        "format or that of AWS ALB, either plain or compressed with gzip, bzip2 or xz"
    )
    text = _("Cannot replay %(name)s: %(reason)s. It has %(found)s, not lines like %(example)s.")
    return ValueError(
        text % {"name": name, "reason": reason or unknown, "found": shown(line), "example": EXAMPLE}
    )


def _lines(name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not empty, each with its number."""
    try:
        with ExitStack() as stack:
            raw = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
            start = raw.peek(8)  # type: ignore[union-attr]
            for magic, module in _DECOMPRESSORS.items():
                if start.startswith(magic):
                    raw = stack.enter_context(import_module(module).open(raw))
            text = stack.enter_context(io.TextIOWrapper(raw, "utf-8", "ignore"))
            number, continued = 0, False
            for piece in iter(partial(text.readline, MAX_LINE), ""):
                number += not continued
                line = "" if continued else piece.strip(PADDING)
                # The rest of an overlong line is dropped, unless all so far was padding.
                continued = piece[-1] != "\n" and (continued or bool(line))
                if line:
                    yield number, line
    except Exception as error:  # each decompressor has errors of its own
        reason = getattr(error, "strerror", None) or error
        message = _("Cannot read %(name)s: %(reason)s.")
        raise ValueError(message % {"name": name, "reason": reason}) from error
