"""Keys: what a policy counts by. `KINDS` has one entry for each kind of key."""

import base64
import ipaddress
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from uuid import UUID

from django.db.models import Model
from django.http import HttpRequest

from django_throttlekit.errors import gettext as _
from django_throttlekit.errors import shown, unknown
from django_throttlekit.policies import subjects
from django_throttlekit.policies.addresses import Addressing, ClientAddress, is_network
from django_throttlekit.policies.hooks import Hook, is_hook

_SCHEMES = {name.lower(): name for name in ("JWT", "ApiKey", "OAuth", "DPoP", "SSWS", "HMAC")}


class RequestSource(Protocol):
    """What a key can read from a request. `RequestCaller` provides it."""

    plain: HttpRequest  # Django's own request, without a framework's wrapper
    client: ClientAddress

    def signed_in(self) -> object: ...
    def body_field(self, name: str) -> object: ...
    def url_pattern(self) -> str | None: ...
    def url_argument(self, name: str) -> str | None: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class KeyKind:
    """Everything that depends on the kind of a key."""

    forms: Sequence[str]
    """How people write the key, for help and errors. A form with a colon takes a name."""

    subject_prefix: str
    """How the key's subjects start. It is blank if they can be of any sort."""

    from_request: Callable[[RequestSource, str], object]
    """Gives the value for a request and the key's name, or None if the request has none."""

    is_logged: Callable[[str], bool] = lambda name: False
    """Whether an access log has the value for the key's name, so that replay can decide."""

    takes_typed_value: bool = False
    """Whether explain uses the "key value" that an operator typed as this key's value."""

    may_block: bool = False
    """Whether reading the value may wait for I/O, so that async code must use a thread."""

    if_missing: str = ""
    """Advice for the warning that the key never has a value. Blank means no warning."""

    clean_name: Callable[[str], str] = str
    """Gives the usual spelling of the key's name, or "" if the name is not valid."""

    spellings: Callable[[str, str], list[str]] = lambda name, text: [text]
    """Gives the texts that a view takes for the same value as `text`, the usual one first."""

    subject_of_text: Callable[[str], str | None] = subjects.opaque
    """Gives the subject for a value that is text."""

    @property
    def counts_by_value(self) -> bool:
        """Whether its subjects can be digests of a value, such as an API key or a username."""
        return self.subject_prefix in ("key:", "field:", "")


def meta_name(header: str) -> str:
    """The name of a header in `request.META`."""
    name = header.upper().replace("-", "_")
    return name if name in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{name}"


def _header_name(name: str) -> str:
    is_valid = re.fullmatch(r"[\w-]+", name, re.ASCII)
    return name.removeprefix("HTTP_").lower().replace("_", "-") if is_valid else ""


def _header_spellings(name: str, text: str) -> list[str]:
    """Authentication ignores the case of an Authorization scheme, and the spaces after it."""
    if name != "authorization" or len(text.split()) != 2:
        return [text]
    sent, secret = text.split()
    usual = _SCHEMES.get(sent.lower(), sent.title())
    if usual == "Basic":
        with suppress(ValueError):  # base64 decoders pass over characters that do not belong
            secret = base64.b64encode(base64.b64decode(secret)).decode()
    schemes = usual, sent, sent.lower(), sent.upper()
    return [*(scheme + gap + secret for gap in (" ", "  ") for scheme in schemes), text]


def _id_spellings(name: str, text: str) -> list[str]:
    """A loose URL pattern passes on "007" and "+7", which the database then takes for 7."""
    # Plain hex is how tokens are written, so it is read as a UUID only where it names an object.
    if not re.fullmatch(r"[0-9a-f]{32}", text) or name.endswith(("pk", "id")):
        for id_type in UUID, int:
            with suppress(ValueError):
                return [str(id_type(text)), text]
    return [text, text]


KINDS = {
    "ip": KeyKind(
        forms=["ip", "ip/24"],
        subject_prefix="ip:",
        from_request=lambda request, name: request.client.address,
        is_logged=lambda name: True,
    ),
    "user": KeyKind(
        forms=["user"],
        subject_prefix="user:",
        from_request=lambda request, name: request.signed_in(),
        may_block=True,
        if_missing="Requests carry credentials, but nobody is signed in when the policy is "
        "applied. Apply it in the view, after it has authenticated, or count by the header.",
    ),
    "global": KeyKind(
        forms=["global"],
        subject_prefix=subjects.GLOBAL,
        from_request=lambda request, name: None,
        is_logged=lambda name: True,
    ),
    "route": KeyKind(
        forms=["route"],
        subject_prefix="route:",
        from_request=lambda request, name: request.url_pattern(),
        is_logged=lambda name: True,
        if_missing="The paths that it applies to match no URL pattern.",
        subject_of_text=subjects.of_route,
    ),
    "header": KeyKind(
        forms=["header:NAME"],
        subject_prefix="key:",
        from_request=lambda request, name: request.plain.META.get(meta_name(name)),
        is_logged=lambda name: name in ("user-agent", "referer"),
        takes_typed_value=True,
        if_missing="Check the header's name, and that no proxy drops it.",
        clean_name=_header_name,
        spellings=_header_spellings,
    ),
    "cookie": KeyKind(
        forms=["cookie:NAME"],
        subject_prefix="key:",
        from_request=lambda request, name: request.plain.COOKIES.get(name),
        takes_typed_value=True,
        if_missing="Check the cookie's name, whose letter case matters, and that it is set.",
        clean_name=lambda name: "" if re.search(r"[\s=]", name) else name,
    ),
    "get": KeyKind(
        forms=["get:NAME"],
        subject_prefix="key:",
        from_request=lambda request, name: request.plain.GET.get(name),
        is_logged=lambda name: True,
        takes_typed_value=True,
        if_missing="Check the name of the query's parameter.",
    ),
    "post": KeyKind(
        forms=["post:NAME"],
        subject_prefix="field:",
        from_request=lambda request, name: request.body_field(name),
        takes_typed_value=True,
        may_block=True,
        if_missing="Check the field's name, and give the policy the method POST.",
        subject_of_text=subjects.typed,
    ),
    "url": KeyKind(
        forms=["url:KWARG"],
        subject_prefix="key:",
        from_request=lambda request, name: request.url_argument(name),
        is_logged=lambda name: True,
        if_missing="Check that the URL pattern has an argument of this name.",
        spellings=_id_spellings,
    ),
    "callable": KeyKind(
        forms=[],
        subject_prefix="",
        from_request=lambda request, name: None,  # `Caller.ask` calls the key's hook instead
        takes_typed_value=True,
        may_block=True,
        if_missing="The callable returns nothing, or fails. "
        "It may read something that is set later.",
    ),
}
FORMS = [form for kind in KINDS.values() for form in kind.forms]


class Key(NamedTuple):
    """One part of a policy's key, such as "ip/24" or "header:x-api-key"."""

    kind: str  # a name in `KINDS`
    name: str = ""
    hook: Hook | None = None
    prefixes: tuple[int, ...] = ()  # of an "ip" key: the lengths of its IPv4 and IPv6 networks

    def __str__(self) -> str:
        """This text is part of a counter's identity, so it is stored data."""
        if self.prefixes:
            return "/".join([self.kind, *map(str, self.prefixes)])
        return f"{self.kind}:{self.name}" if self.name else self.kind

    @property
    def spec(self) -> KeyKind:
        """The entry in `KINDS` for this key."""
        return KINDS[self.kind]

    def subject_of(self, value: object, addressing: Addressing) -> str | None:
        """The subject for which this key has `value`. None if the value stands for nobody."""
        if self.kind == "global":
            return subjects.GLOBAL
        if isinstance(value, str):
            spec = KINDS[self.kind]
            return spec.subject_of_text(spec.spellings(self.name, value)[0])
        if self.prefixes and isinstance(value, ipaddress.IPv4Address | ipaddress.IPv6Address):
            address = addressing.at(value).address or value
            length = (*self.prefixes, addressing.ipv6_prefix)[address.version == 6]
            value = ipaddress.ip_network((address, length), strict=False)
        return subjects.of_value(value, addressing)

    def aliases_of(self, value: object) -> list[str]:
        """The subjects of the value's other spellings, under which an override may be stored."""
        if isinstance(value, Model) and subjects.has_secret_key(value):
            return [subjects.of_instance(value) or ""]
        others = self.spec.spellings(self.name, value)[1:] if isinstance(value, str) else []
        return [subject for other in others if (subject := subjects.opaque(other))]


def parse_key(value: object, where: str) -> Key:
    """Read one part of the option `key`. Raises a ValueError that says the fix."""
    if is_hook(value):
        return Key("callable", hook=Hook(value, where))
    text = re.sub(r"\s*([:/])\s*", r"\1", str(value).strip())
    words = [word for word in re.split(r"[\s+&|]|/(?=[a-zA-Z])", text) if word]
    keys = [word for word in words if _key(word) or re.match(r"ip/\d", word)]
    # A field's name may hold a space, so "post:first name" is one key, and "post:email ip" is not.
    if len(keys) > 1 and set(words) <= {*keys, "and"}:
        raise ValueError(_('Put commas between keys, as in "%s".') % ", ".join(keys[:4]))
    if key := _key(str(value)):
        return key
    if text.lower().startswith("ip/") and ":" not in text:
        return Key("ip", prefixes=_prefixes(text.split("/")[1:]))
    if is_network(re.sub(r"(?i)^ip:", "", text)):
        raise ValueError(
            _(
                'A key says how clients are told apart, as "ip" does. '
                "To block or allow one address, add an override."
            )
        )
    with_colon = ":".join(words)  # for "header X-Api-Key"
    meant = with_colon if len(words) == 2 and _key(with_colon) else ", ".join(keys[:4]).lower()
    if meant:
        reason = _("%(word)s is unknown. Did you mean %(close)r?")
        raise ValueError(reason % {"word": shown(value), "close": meant})
    raise ValueError(unknown(value, FORMS))


def _key(text: str) -> Key | None:
    """The key that a text such as "user" or "header:X-Api-Key" stands for, if any."""
    kind, _colon, name = (part.strip() for part in text.partition(":"))
    kind = "user" if kind.lower() == "user_or_ip" else kind.lower()
    if spec := KINDS.get(kind):
        if kind in spec.forms and not name:
            return Key(kind)
        if any(":" in form for form in spec.forms) and spec.clean_name(name):
            return Key(kind, spec.clean_name(name))
    return None


def _prefixes(texts: list[str]) -> tuple[int, ...]:
    with suppress(ValueError):
        v4, *v6 = lengths = tuple(map(int, texts))
        if 1 <= v4 <= 32 and len(v6) <= 1 and all(1 <= length <= 128 for length in v6):
            return lengths
    raise ValueError(_('Write "ip/24", or "ip/24/48": up to 32 bits of IPv4, then 128 of IPv6.'))
