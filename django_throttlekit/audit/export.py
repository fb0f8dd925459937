"""CSV for spreadsheets, in which nothing that a client typed can run as a formula."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from django.utils import timezone

CONTENT_TYPE = "text/csv; charset=utf-8"
_CHUNK = 65_536


def csv_chunks(header: Sequence[str], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    """The file in pieces, so that one of any length can be streamed."""
    out = io.StringIO()
    out.write("\N{BYTE ORDER MARK}")  # without it, Excel reads UTF-8 as the system's code page
    csv.writer(out).writerow(header)
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer.writerow(map(_cell, row))
        if out.tell() > _CHUNK:
            yield out.getvalue()
            out.seek(0)
            out.truncate()
    yield out.getvalue()


def local(time: datetime) -> datetime:
    """A time in the current zone. With USE_TZ off, it is local already."""
    return timezone.localtime(time) if time.tzinfo else time


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        # With an offset, a spreadsheet would take it for text.
        return f"{local(value):%Y-%m-%d %H:%M:%S}"
    if isinstance(value, str):
        # A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
        first = unicodedata.normalize("NFKC", value[:1])
        if first.isspace() or first.startswith(("=", "+", "-", "@")):
            return f"'{value}"
    return value
