"""Keys: how a policy finds the subject of a request."""

import codecs
import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import BadRequest, RequestDataTooBig, SuspiciousOperation
from django.http import QueryDict
from django.http.multipartparser import MultiPartParser, MultiPartParserError
from django.http.request import RawPostDataException

from django_throttlekit.errors import gettext as _
from django_throttlekit.errors import unknown
from django_throttlekit.policies import subjects
from django_throttlekit.policies.addresses import Addressing, parse_network
from django_throttlekit.policies.hooks import Hook, is_hook
from django_throttlekit.policies.routing import resolved

_UNREADABLE = (
    *(BadRequest, SuspiciousOperation, MultiPartParserError, RawPostDataException),
    *(OSError, ValueError, LookupError, RecursionError),
)


class Key(NamedTuple):
    kind: str
    name: str = ""
    hook: Hook | None = None

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}" if self.name else self.kind

    def subject(self, request: Any, group: str, addressing: Addressing) -> str | None:
        """None stands for the client's address."""
        if self.hook:
            return self.hook.ask(group, request, lambda v: _of_answer(v, request, addressing), None)
        try:
            return _READERS[self.kind](request, self.name)
        except _UNREADABLE:
            return None

    def subject_of(self, value: object, addressing: Addressing) -> str | None:
        """The subject of a request for which this key has `value`."""
        if self.kind == "global":
            return subjects.GLOBAL
        if isinstance(value, str):
            return subjects.typed(value) if self.kind == "post" else subjects.opaque(value)
        return subjects.of_value(value, addressing)


def parse_key(value: object, where: str) -> Key:
    if is_hook(value):
        return Key("callable", hook=Hook(value, where))
    kind, _colon, name = (part.strip() for part in str(value).partition(":"))
    kind = "user" if kind.lower() == "user_or_ip" else kind.lower()
    if kind in ("ip", "user", "global") and not name:
        return Key(kind)
    if kind == "header" and re.fullmatch(r"[\w-]+", name, re.ASCII):
        return Key(kind, name.removeprefix("HTTP_").lower().replace("_", "-"))
    if kind in ("get", "post", "url") and name:
        return Key(kind, name)
    try:
        parse_network(name if kind == "ip" else value)
    except ValueError:
        kinds = ["ip", "user", "global", "header:NAME", "get:NAME", "post:NAME", "url:KWARG"]
        raise ValueError(unknown(value, kinds)) from None
    raise ValueError(
        _(
            'A key says how clients are told apart, as "ip" does. '
            "To block or allow one address, add an override."
        )
    )


def meta_name(header: str) -> str:
    name = header.upper().replace("-", "_")
    return name if name in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{name}"


def _of_answer(value: object, request: Any, addressing: Addressing) -> str | None:
    if not isinstance(value, list | tuple):
        return subjects.of_value(value, addressing)
    address = addressing.client(request.META).subject
    return subjects.join(subjects.of_value(part, addressing) or address for part in value or [None])


def _url(request: Any, name: str) -> str | None:
    match = request.resolver_match or resolved(request)
    value = match and match.kwargs.get(name)
    return None if value is None else subjects.opaque(str(getattr(value, "pk", value)))


def _post(request: Any, name: str) -> str | None:
    for read in _body_readers(request):
        with suppress(*_UNREADABLE):
            fields = read(getattr(request, "_request", request))
            value = fields.get(name) if isinstance(fields, dict) else None
            if isinstance(value, str | int | float) and not isinstance(value, bool):
                return subjects.typed(str(value))
    return None


def _body_readers(request: Any) -> list[Callable[[Any], object]]:
    """The ways that the view may read the body, likeliest first. Each leaves it readable.

    The declared type is only a hint: DRF accepts wildcards, and many views call json.loads.
    """
    if isinstance(parsed := vars(request).get("_full_data"), dict):  # by DRF
        return [lambda request: parsed]
    media = request.META.get("CONTENT_TYPE", "").partition(";")[0].strip().lower()
    if media.startswith("multipart/"):
        return [_multipart, _json]
    return [_form, _json] if media.endswith("/x-www-form-urlencoded") else [_json, _form]


def _charset(request: Any) -> str:
    charset = codecs.lookup(request.encoding or settings.DEFAULT_CHARSET).name
    if charset in ("punycode", "idna"):  # a client could tie up a worker: they take quadratic time
        raise LookupError(charset)
    return charset


def _json(request: Any) -> object:
    return json.loads(request.body.decode(_charset(request)) if request.encoding else request.body)


def _form(request: Any) -> object:
    return QueryDict(request.body, encoding=_charset(request))


def _multipart(request: Any) -> object:
    charset = _charset(request)
    try:
        return MultiPartParser(request.META, io.BytesIO(request.body), [], charset).parse()[0]
    except (RequestDataTooBig, RawPostDataException):  # a large upload, or one that has been read
        return request.POST


_READERS: dict[str, Callable[[Any, str], str | None]] = {
    "ip": lambda request, name: None,
    "global": lambda request, name: subjects.GLOBAL,
    "user": lambda request, name: subjects.of_request_user(request),
    "header": lambda request, name: subjects.opaque(request.META.get(meta_name(name))),
    "get": lambda request, name: subjects.opaque(request.GET.get(name)),
    "post": _post,
    "url": _url,
}
