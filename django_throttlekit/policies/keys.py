"""Keys: how a policy finds the subject of a request."""

import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from django.core.exceptions import BadRequest, RequestDataTooBig, SuspiciousOperation
from django.http import QueryDict
from django.http.multipartparser import MultiPartParserError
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
        return Key(kind, name.lower().replace("_", "-"))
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
    fields = _fields(request)
    value = fields.get(name) if isinstance(fields, dict) else None
    usable = isinstance(value, str | int | float) and not isinstance(value, bool)
    return subjects.typed(str(value)) if usable else None


def _fields(request: Any) -> object:
    """The body's fields as the view will see them, read so that the view can still read them."""
    parsed = vars(request).get("_full_data")  # by DRF
    if isinstance(parsed, dict):
        return parsed
    request = getattr(request, "_request", request)
    media = (request.content_type or "").lower()
    if media == "application/x-www-form-urlencoded":
        return QueryDict(request.body, encoding=request.encoding)
    if media != "multipart/form-data":
        # Whatever type it claims, since many views call json.loads without looking.
        return json.loads(
            request.body.decode(request.encoding) if request.encoding else request.body
        )
    with suppress(RequestDataTooBig, RawPostDataException):
        body = request.body  # now it is kept, and the view may read it after request.POST
        if request.method != "POST":
            return request.parse_file_upload(request.META, io.BytesIO(body))[0]
    return request.POST


_READERS: dict[str, Callable[[Any, str], str | None]] = {
    "ip": lambda request, name: None,
    "global": lambda request, name: subjects.GLOBAL,
    "user": lambda request, name: subjects.of_user(getattr(request, "user", None)),
    "header": lambda request, name: subjects.opaque(request.META.get(meta_name(name))),
    "get": lambda request, name: subjects.opaque(request.GET.get(name)),
    "post": _post,
    "url": _url,
}
