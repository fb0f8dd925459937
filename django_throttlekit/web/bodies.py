"""Reads a field of a request's body, and leaves the body for the view to read in any way."""

import codecs
import json
from collections.abc import Callable, Mapping
from contextlib import suppress

from django.conf import settings
from django.core.exceptions import BadRequest, SuspiciousOperation
from django.http import HttpRequest, QueryDict
from django.http.multipartparser import MultiPartParser, MultiPartParserError
from django.http.request import RawPostDataException

from django_throttlekit.compat.http import peek_at_body
from django_throttlekit.compat.restframework import parsed_data, plain_request

UNREADABLE = (
    *(BadRequest, SuspiciousOperation, MultiPartParserError, RawPostDataException),
    *(OSError, ValueError, LookupError, RecursionError),
)


# Stands for a field whose body can be read in two ways that disagree. Nobody sends such a body
# by accident, and those who do share one counter, whichever way the view reads it.
_AMBIGUOUS = "\0ambiguous"


def field(request: HttpRequest, name: str) -> str | None:
    """The value of a field in the body. A dotted name, such as "data.email", may be nested."""
    for readers in _readers(request):
        found = set()
        for read in readers:
            with suppress(*UNREADABLE):
                value = _find(read(plain_request(request)), name)
                if isinstance(value, str | int | float) and not isinstance(value, bool):
                    found.add(str(value))
        if found:
            return found.pop() if len(found) == 1 else _AMBIGUOUS
    return None


def _find(fields: object, name: str) -> object:
    if not isinstance(fields, Mapping):
        return None
    outer, dot, inner = name.partition(".")
    # The nested field comes first, so that a client cannot hide it behind one with a dotted name.
    nested = _find(fields.get(outer), inner) if dot else None
    return fields.get(name) if nested is None else nested


def _readers(request: HttpRequest) -> list[list[Callable[[HttpRequest], object]]]:
    """The ways that the view may read the body: the likely ones, and then the others.

    The declared type is only a hint: DRF accepts wildcards, and many views call json.loads.
    """
    if isinstance(parsed := parsed_data(request), dict):
        return [[lambda request: parsed]]
    media = request.META.get("CONTENT_TYPE", "").partition(";")[0].strip().lower()
    if media.startswith("multipart/"):
        return [[_multipart, _json_if_object]]
    if media.endswith("/x-www-form-urlencoded"):
        return [[_form, _json]]
    return [[_json, _json_by_charset] if request.encoding else [_json], [_form]]


def _charset(request: HttpRequest) -> str:
    charset = codecs.lookup(request.encoding or settings.DEFAULT_CHARSET).name
    if charset in ("punycode", "idna"):  # a client could tie up a worker: they take quadratic time
        raise LookupError(charset)
    return charset


def _json(request: HttpRequest) -> object:
    return json.loads(request.body)


def _json_by_charset(request: HttpRequest) -> object:
    return json.loads(request.body.decode(_charset(request)))


def _json_if_object(request: HttpRequest) -> object:
    """Reading `request.body` would spoil a large upload, so look at how the body starts first."""
    with peek_at_body(request) as body:
        is_object = body.read(4096).lstrip(b"\0 \t\r\n\xef\xbb\xbf\xff\xfe")[:1] in (b"{", b"")
    return _json(request) if is_object else None


def _form(request: HttpRequest) -> object:
    return QueryDict(request.body, encoding=_charset(request))


def _multipart(request: HttpRequest) -> object:
    try:
        with peek_at_body(request) as body:  # with no upload handlers, files are passed over
            return MultiPartParser(request.META, body, [], _charset(request)).parse()[0]
    except RawPostDataException:  # something before us has parsed it
        return request.POST
