"""A policy's options as the text of a form's fields, and back."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from django.utils.translation import gettext as _

from django_throttlekit.core.rates import Rate, short_duration
from django_throttlekit.errors import ConfigError, shown
from django_throttlekit.policies.hooks import is_hook
from django_throttlekit.policies.options import READERS, hooks_in, items
from django_throttlekit.policies.snapshot import Row, check_row

EDITABLE = [option for option in READERS if option != "plan"]
ONE_A_LINE = ("paths", "views", "exclude", "tiers")
# What an option that is left out amounts to.
DEFAULTS: Mapping[str, object] = {
    **dict.fromkeys(("paths", "views", "exclude"), ()),
    "key": "ip",
    "algorithm": "sliding_window",
    "buckets": 10,
    "cost": 1,
    "method": "ALL",
    "tiers": {},
    "dry_run": False,
    "penalty": "none",
}
_UNLIMITED = ("unlimited", "none")


def plainly(value: object) -> str:
    """Any value, valid or not, on one line."""
    if isinstance(value, Mapping):
        return "; ".join(f"{name}: {plainly(rate)}" for name, rate in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(plainly, value))
    if isinstance(value, set | frozenset):
        return ", ".join(sorted(map(plainly, value)))
    if callable(value):
        return f"{getattr(value, '__name__', type(value).__name__)}()"
    return "unlimited" if value is None else ", ".join(str(value).strip().splitlines())


def written(option: str, value: Any) -> str:
    """An option's value as somebody would type it."""
    with suppress(ValueError):
        if value is not None and not is_hook(value):
            return _written(option, value, READERS[option](value, ""))
    return plainly(value) or repr(value)  # an invalid value must show, so that it can be cleared


def _written(option: str, value: Any, read: Any) -> str:
    match option:
        case "tiers":
            return "\n".join(f"{name}: {written('rate', rate)}" for name, rate in value.items())
        case "paths" | "views" | "exclude":
            return "\n".join(read)
        case "algorithm":
            return str(read.name.lower())
        case "dry_run" | "on_store_error":
            return str(read).lower()
        case "method":
            return ", ".join(sorted(str(method or "ALL") for method in items(value)))
        case "notify_at":
            return ", ".join(f"{share * 100:g}%" for share in read)
        case "rate" if not isinstance(value, str):
            return ", ".join(map(Rate.__str__, read))
        case "penalty" if not isinstance(value, str):
            return ", ".join(map(short_duration, read)) or "none"
    return plainly(value)


def tidy(text: str) -> str:
    """Without the spaces, empty lines and line ends that typing and browsers add."""
    return "\n".join(filter(None, map(str.strip, text.splitlines())))


def read(option: str, text: str, present: str = "") -> object:
    """What to store for a field's text. None is an unlimited rate. Raises ValueError.

    A line of the `present` text stays whole, since a path from settings may hold a space.
    """
    value: object = text
    match option:
        case "rate" if text.lower() in _UNLIMITED:
            return None
        case "tiers":
            value = _tiers(text)
        case "key":
            value = items(text, r"[,;\n]")
        case "paths" | "views" | "exclude" | "method" | "count_if":
            kept = set(present.splitlines() if option in ONE_A_LINE else ())
            lines = ([line] if line in kept else items(line) for line in text.splitlines())
            value = [item for line in lines for item in line]
    try:
        check_row(Row("", True, {option: value}))
    except ConfigError as error:
        raise ValueError(error.reason) from None
    if option in ("burst", "buckets", "cost", "concurrency", "dry_run", "notify_at"):
        value = READERS[option](value, "")
    return list(value) if isinstance(value, tuple) else value


def _tiers(text: str) -> dict[str, str | None]:
    tiers: dict[str, str | None] = {}
    for line in items(text, r"\n|;(?=[^;\n]*[:=])"):
        parts = re.fullmatch(r"(.+?)\s*[:=]\s*([^:=]+)", line)
        if not parts:
            reason = _("%s needs a name, a colon and a rate, as in pro: 600/min.")
            raise ValueError(reason % shown(line))
        name, rate = parts.groups()
        if re.search(r"[:=]\s*(\d|unlimited|none)", name, re.IGNORECASE):
            raise ValueError(_("Put each tier on a line of its own. %s has several.") % shown(line))
        if name in tiers:
            raise ValueError(_("The tier %s is there twice. Keep one.") % shown(name))
        tiers[name] = None if rate.lower() in _UNLIMITED else rate
    return tiers


def same(option: str, one: object, other: object) -> bool:
    """Whether two values of an option mean the same. None is one that is left out."""
    return _meaning(option, one) == _meaning(option, other)


def _meaning(option: str, value: object) -> object:
    value = DEFAULTS.get(option) if value is None else value
    with suppress(ValueError):
        if value is not None and not names_code(option, value):
            meant = READERS[option](value, "")
            unordered = option in ("rate", "paths", "views", "exclude")
            return set(meant) if unordered and isinstance(meant, tuple) else meant
    return value


def names_code(option: str, value: object) -> bool:
    with suppress(ValueError):
        return value is not None and bool(hooks_in(READERS[option](value, "")))
    return False
