"""Our uses of the private parts of Django's requests and responses."""

import io
import shutil
import tempfile
import weakref
from collections.abc import Callable, ItemsView, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.http import HttpRequest
from django.http.response import HttpResponseBase, ResponseHeaders
from django.utils.functional import LazyObject


def loaded_user(request: HttpRequest) -> object:
    """The request's user if it is loaded already. Asking a lazy user anything would load it."""
    user = vars(request).get("user")
    if user is None or issubclass(type(user), LazyObject):
        return user_on_arrival(request)
    return user


def user_on_arrival(request: HttpRequest) -> object:
    """The user that was loaded from the session, if any. `login()` and `logout()` leave it."""
    known = vars(request)
    return known.get("_cached_user") or known.get("_acached_user")


@contextmanager
def peek_at_body(request: HttpRequest) -> Iterator[io.BufferedIOBase]:
    """The body as a file, of any size, leaving the request as if nobody had read it.

    `request.body` refuses a large upload, and `request.POST` forbids the view to read the stream
    or to set its upload handlers. Raises RawPostDataException if the stream is gone already.
    """
    private: Any = request
    if private._read_started:
        yield io.BytesIO(request.body)
        return
    if not (hasattr(private._stream, "seekable") and private._stream.seekable()):
        spool = tempfile.SpooledTemporaryFile(  # noqa: SIM115 (it lasts as long as the request)
            settings.FILE_UPLOAD_MAX_MEMORY_SIZE, dir=settings.FILE_UPLOAD_TEMP_DIR
        )
        weakref.finalize(request, spool.close)
        shutil.copyfileobj(private._stream, spool)
        private._stream = spool
    private._stream.seek(0)
    try:
        yield private._stream
    finally:
        private._stream.seek(0)


def on_close(response: HttpResponseBase, job: Callable[[], None]) -> None:
    """Run `job` when the server closes the response.

    The public way is to wrap its content, which would keep a file from being sent by the kernel.
    """
    response._resource_closers.append(job)  # type: ignore[attr-defined]


def keep_from_log(response: HttpResponseBase) -> None:
    """Stop `django.request` from logging a response, as Django does for one that it has logged."""
    vars(response)["_has_been_logged"] = True


class ExtendedHeaders(ResponseHeaders):
    """A response's headers and some more, which must be ASCII with no line break.

    Django's setter checks and converts each value, which for five headers is a tenth of our time.
    """

    def __init__(self, headers: Mapping[str, str], more: Mapping[str, str]) -> None:
        checked = headers if isinstance(headers, ResponseHeaders) else ResponseHeaders(headers)
        self._store = store = vars(checked)["_store"].copy()
        for name, value in more.items():
            store[name.lower()] = name, value

    def items(self) -> ItemsView[str, str]:
        return _StoredItems(self)


class _StoredItems(ItemsView[str, str]):
    """The pairs as they are stored. Django's own view looks each name up again."""

    _mapping: ExtendedHeaders

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self._mapping._store.values())


def has_any_header(response: HttpResponseBase, lower_case_names: frozenset[str]) -> bool:
    """Django finds that a header is missing by raising KeyError, which is slow."""
    stored = getattr(response.headers, "_store", None)
    return not lower_case_names.isdisjoint(stored or map(str.lower, response.headers))
