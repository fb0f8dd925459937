"""The options of a policy. `OPTIONS` has one entry for each, which says how to read and show it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPMethod
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from django.utils.functional import Promise
from django.utils.text import format_lazy
from django.utils.translation import gettext_lazy

from django_throttlekit.core.rates import (
    MAX_QUOTA,
    Rate,
    parse_duration,
    parse_durations,
    parse_rates,
    short_duration,
)
from django_throttlekit.core.types import Algorithm
from django_throttlekit.errors import ConfigError, shown, unknown
from django_throttlekit.errors import gettext as _
from django_throttlekit.policies.hooks import Hook, is_hook
from django_throttlekit.policies.keys import FORMS, Key, parse_key

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

ALL = (None,)
UNSAFE = ("DELETE", "PATCH", "POST", "PUT")
ALGORITHM_NAMES = {a.name.lower(): a for a in Algorithm if a < Algorithm.PENALTY}
STORE_ERROR_MODES = ("local", "allow", "deny")
MAX_BUCKETS, MAX_KEYS, MAX_ITEMS, MAX_STEPS, MAX_CONCURRENCY = 100, 4, 1000, 10, 10_000
METHODS = [
    *map(str, HTTPMethod),
    *("QUERY", "COPY", "LOCK", "MKCOL", "MOVE", "PROPFIND", "PROPPATCH", "REPORT", "UNLOCK"),
]
MAX_MESSAGE, MAX_WAIT = 500, 60_000
_YES_OR_NO = [("false", gettext_lazy("No")), ("true", gettext_lazy("Yes"))]
_UNLIMITED = ("unlimited", "none")
# The start of a URL: a scheme and any host, or else a domain or an address that a path follows.
_HOST = re.compile(
    r"\w+://[^/]*|((\*\.)?([\w-]+\.)+[a-zA-Z]{2,}|localhost|\d+(\.\d+){3})(:\d+)?(?=/)"
)


class CountIf(NamedTuple):
    statuses: frozenset[int]
    login_failed: bool
    hook: Hook | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Option:
    """Everything that depends on which option it is."""

    read: Callable[[object, str], Any]
    """Parses a value, given where it stands. Raises a ValueError that says the fix."""

    default: object = None
    """What leaving the option out amounts to, as it would be written in settings."""

    is_limit: bool = False
    """Whether a policy needs no rate if it has this option."""

    needs_rate: bool = False
    """Whether the option means nothing in a policy with no rate, tiers or plan."""

    given_by_plan: bool = False
    """Whether a `plan` takes this option's place."""

    algorithm: str = ""
    """The only algorithm that the option goes with, if there is one."""

    on_decorator: bool = True
    """Whether `@ratelimit` takes the option."""

    stored: bool = True
    """Whether a stored policy may have the option, in a `StoredPolicy` column of the same name."""

    label: "StrOrPromise"
    """The name of the option's field in the admin."""

    help: "StrOrPromise" = ""
    """The text below that field."""

    choices: Sequence[tuple[str, "StrOrPromise"]] = ()
    """The texts that the form offers, with their labels. With none, the field takes any text."""

    one_a_line: bool = False
    """Whether the form's field has a line for each item."""

    unordered: bool = False
    """Whether the same items mean the same in any order."""

    to_text: Callable[[Any, Any], str] = lambda given, parsed: plainly(given)
    """Writes a valid value as somebody would type it."""

    from_text: Callable[[str, str], object] = lambda typed, before: typed
    """Gives the value for what was typed in the form's field, and what the field held before."""

    stored_parsed: bool = False
    """Whether the column holds what `read` gives, such as a number, and not what was typed."""


def items(value: object, separators: str = r"[,;\s]") -> list[Any]:
    """One value or several. Text is split where people would put a separator."""
    if isinstance(value, str):
        value = re.split(separators, value)
    found = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if len(found) > MAX_ITEMS:
        raise ValueError(_("Give at most %d.") % MAX_ITEMS)
    found = [item.strip() if isinstance(item, str) else item for item in found]
    return [item for item in found if item != ""]


def whole(value: object, least: int, most: int = MAX_QUOTA) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,20}\s*", value):
        value = int(value)
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        reason = _("Give a whole number from %(least)d to %(most)d.")
        raise ValueError(reason % {"least": least, "most": most})
    return value


def flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "false", "0"):
        raise ValueError(_("Give True or False."))
    return word in ("true", "1")


def choice(value: object, choices: Iterable[str]) -> str:
    word = re.sub(r"[\s_-]+", "_", str(value).strip().lower())
    for known in choices:
        if word == known.replace("-", "_"):
            return known
    raise ValueError(unknown(value, choices))


def tier_name(value: object) -> str:
    return str(value).strip().casefold()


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


def _rates(value: object) -> tuple[Rate, ...]:
    if isinstance(value, str) and re.fullmatch(r"[^\d/]+", value.strip()):
        reason = _(
            '%s is not a rate, such as "100/min". '
            'For no limit, write "unlimited" in the admin, or None in code.'
        )
        raise ValueError(reason % shown(value))
    return parse_rates(value)


def _rate_to_text(given: object, rates: Sequence[Rate]) -> str:
    return plainly(given) if isinstance(given, str | None) else ", ".join(map(str, rates))


def _rate_from_text(typed: str, before: str = "") -> str | None:
    return None if typed.lower() in _UNLIMITED else typed


def _keys(value: object, where: str) -> tuple[Key, ...]:
    keys = tuple(dict.fromkeys(parse_key(item, where) for item in items(value, r"[,;\n]")))
    if not 1 <= len(keys) <= MAX_KEYS:
        raise ValueError(_('Give from 1 to %d keys, such as "ip".') % MAX_KEYS)
    return keys


def _algorithm(value: object, where: str) -> Algorithm:
    return ALGORITHM_NAMES.get(choice(value, [*ALGORITHM_NAMES, "gcra"]), Algorithm.TOKEN_BUCKET)


def _methods(value: object, where: str) -> frozenset[str] | None:
    words = {"ALL" if item is None else str(item).upper() for item in items(value)}
    if "UNSAFE" in words:
        words = words - {"UNSAFE"} | set(UNSAFE)
    for word in words - {"ALL", *METHODS}:
        raise ValueError(unknown(word, METHODS))
    if not words:
        raise ValueError(_('Give a method, such as "POST", or leave the option out.'))
    return None if "ALL" in words else frozenset(words | {"HEAD"} if "GET" in words else words)


def _patterns(value: object, where: str) -> tuple[str, ...]:
    patterns = tuple(items(value))
    for pattern in patterns:
        if not isinstance(pattern, str) or len(pattern) > 500:
            raise ValueError(_("Give text of up to 500 characters for each."))
        if host := _HOST.match(pattern):
            reason = _("Only the path is matched, on every host. Write %s.")
            raise ValueError(reason % shown(pattern[host.end() :] or "/*"))
        if re.search(r"^\^|://|<.*>|\{.*\}|\.\*|\$$", pattern):
            reason = _('%s is not a glob. Write a path with * for any part, such as "/api/*".')
            raise ValueError(reason % shown(pattern))
        if re.search(r"\?.*=", pattern):
            raise ValueError(_("Only the path is matched. Take the query off %s.") % shown(pattern))
        if "/" in pattern and not pattern.startswith(("/", "*")):
            raise ValueError(_("Start the path %s with a slash.") % shown(pattern))
    return patterns


def _paths(value: object, where: str) -> tuple[str, ...]:
    paths = _patterns(value, where)
    for path in paths:
        if not path.startswith(("/", "*")):
            reason = _('Start the path %s with a slash. URL names belong under "views".')
            raise ValueError(reason % shown(path))
    return paths


def _views(value: object, where: str) -> tuple[str, ...]:
    views = _patterns(value, where)
    for view in views:
        if "/" in view:
            raise ValueError(_('%s is not a URL name. Paths belong under "paths".') % shown(view))
    return views


def _patterns_from_text(typed: str, before: str) -> list[str]:
    """A line that the field held before stays whole, since a path in settings may hold a space."""
    kept = set(before.splitlines())
    patterns: list[str] = []
    for line in typed.splitlines():
        patterns += [line] if line in kept else items(line)
    return patterns


def _pattern_option(
    read: Callable[[object, str], object], label: "StrOrPromise", help: "StrOrPromise"
) -> Option:
    """One of the options that tell the middleware which URLs a policy applies to."""
    return Option(
        read=read,
        default=(),
        on_decorator=False,
        label=label,
        help=help,
        one_a_line=True,
        unordered=True,
        to_text=lambda given, patterns: "\n".join(patterns),
        from_text=_patterns_from_text,
    )


def _tiers(value: object, where: str) -> dict[str, tuple[Rate, ...]]:
    if not isinstance(value, Mapping) or len(value) > MAX_ITEMS:
        raise ValueError(_('Give each tier a rate or None, as in {"pro": "600/min"}.'))
    tiers = {tier_name(name): () if rate is None else _rates(rate) for name, rate in value.items()}
    if len(tiers) < len(value):
        raise ValueError(_("Two tiers differ only in letter case or spaces. Keep one."))
    return tiers


def _tiers_to_text(given: Mapping[str, object], tiers: Mapping[str, Sequence[Rate]]) -> str:
    return "\n".join(
        f"{name}: {_rate_to_text(rate, tiers[tier_name(name)])}" for name, rate in given.items()
    )


def _tiers_from_text(typed: str, before: str) -> dict[str, str | None]:
    tiers: dict[str, str | None] = {}
    for line in items(typed, r"\n|;(?=[^;\n]*[:=])"):
        parts = re.fullmatch(r"(.+?)\s*[:=]\s*([^:=]+)", line)
        if not parts:
            reason = _("%s needs a name, a colon and a rate, as in pro: 600/min.")
            raise ValueError(reason % shown(line))
        name, rate = parts.groups()
        if re.search(r"[:=]\s*(\d|unlimited|none)", name, re.IGNORECASE):
            raise ValueError(_("Put each tier on a line of its own. %s has several.") % shown(line))
        if name in tiers:
            raise ValueError(_("The tier %s is there twice. Keep one.") % shown(name))
        tiers[name] = _rate_from_text(rate)
    return tiers


def _count_if(value: object, where: str) -> CountIf:
    if is_hook(value):
        return CountIf(frozenset(), False, Hook(value, where))
    words = {str(item).lower() for item in items(value)}
    statuses: set[int] = set()
    for word in (words or {""}) - {"login_failed"}:
        if not re.fullmatch(r"[1-5](xx|[0-9][0-9])", word):
            raise ValueError(
                _('Give statuses such as 401 or "4xx", "login_failed", or a callable.')
            )
        statuses.update(range(int(word.replace("x", "0")), int(word.replace("x", "9")) + 1))
    return CountIf(frozenset(statuses), "login_failed" in words, None)


def _penalty(value: object, where: str) -> tuple[int, ...]:
    if tier_name(value) in ("0", "none"):
        return ()
    steps = tuple(step for item in items(value, r"[,;\n]") for step in parse_durations(item))
    if not 1 <= len(steps) <= MAX_STEPS:
        raise ValueError(_('Give from 1 to %d durations, such as "30min".') % MAX_STEPS)
    return steps


def _penalty_to_text(given: object, steps: Sequence[int]) -> str:
    if isinstance(given, str):
        return plainly(given)
    return ", ".join(map(short_duration, steps)) or "none"


def _plan(value: object, where: str) -> Hook:
    if not is_hook(value):
        raise ValueError(_("Give a function that returns a Plan, or its dotted path."))
    return Hook(value, where)


def _shares(value: object, where: str) -> tuple[float, ...]:
    shares = set()
    for item in items(re.sub(r"\s+%", "%", value) if isinstance(value, str) else value):
        match = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*(%?)", str(item))
        shares.add(float(match[1]) / (100 if match[2] else 1) if match else 0)
    if not (1 <= len(shares) <= MAX_STEPS and all(0 < share <= 1 for share in shares)):
        reason = _("Give up to %d shares of the quota, above 0 and up to 1, such as 0.8 or 80%%.")
        raise ValueError(reason % MAX_STEPS)
    return tuple(sorted(shares))


def _message(value: object, where: str) -> "StrOrPromise":
    if isinstance(value, Promise):  # it is translated for each request
        return cast("StrOrPromise", value)
    if not isinstance(value, str) or len(value) > MAX_MESSAGE or "\0" in value:
        raise ValueError(_("Give text of up to %d characters.") % MAX_MESSAGE)
    return value.strip()


def _max_wait(value: object, where: str) -> int:
    if (wait := parse_duration(value)) > MAX_WAIT:  # a bare 200 would be seconds
        raise ValueError(_('Give up to a minute, with its unit, such as "200ms".'))
    return wait


def _duration_to_text(given: object, length: int) -> str:
    return plainly(given) if isinstance(given, str) else short_duration(length)


OPTIONS = {
    "rate": Option(
        read=lambda value, where: Hook(value, where) if is_hook(value) else _rates(value),
        is_limit=True,
        given_by_plan=True,
        label=gettext_lazy("Rate"),
        help=gettext_lazy("Such as 100/min, 5/15min, or 60/min, 10000/month; or unlimited."),
        unordered=True,
        to_text=_rate_to_text,
        from_text=_rate_from_text,
    ),
    "key": Option(
        read=_keys,
        default="ip",
        label=gettext_lazy("Key"),
        help=format_lazy(
            gettext_lazy("Who is counted: {} or {}, with commas between several. Blank for ip."),
            ", ".join(FORMS[:-1]),
            FORMS[-1],
        ),
        from_text=lambda typed, before: items(typed, r"[,;\n]"),
    ),
    "algorithm": Option(
        read=_algorithm,
        default="sliding_window",
        label=gettext_lazy("Algorithm"),
        choices=[(name, name) for name in ALGORITHM_NAMES],
        to_text=lambda given, algorithm: algorithm.name.lower(),
    ),
    "burst": Option(
        read=lambda value, where: whole(value, 1),
        given_by_plan=True,
        algorithm="token_bucket",
        label=gettext_lazy("Burst"),
        help=gettext_lazy("For token_bucket: the most that can be spent at once."),
        stored_parsed=True,
    ),
    "buckets": Option(
        read=lambda value, where: whole(value, 1, MAX_BUCKETS),
        default=10,
        algorithm="sliding_counter",
        label=gettext_lazy("Buckets"),
        help=gettext_lazy("For sliding_counter: the slices in a window."),
        stored_parsed=True,
    ),
    "cost": Option(
        read=lambda value, where: Hook(value, where) if is_hook(value) else whole(value, 0),
        default=1,
        label=gettext_lazy("Cost"),
        help=gettext_lazy("How much each request counts. Blank for 1."),
        stored_parsed=True,
    ),
    "method": Option(
        read=_methods,
        default="ALL",
        label=gettext_lazy("Method"),
        help=gettext_lazy("Such as POST, or GET, POST. Blank for every method."),
        to_text=lambda given, methods: ", ".join(sorted(str(m or "ALL") for m in items(given))),
        from_text=lambda typed, before: items(typed),
    ),
    "paths": _pattern_option(
        _paths, gettext_lazy("Paths"), gettext_lazy("One on each line, such as /api/*.")
    ),
    "views": _pattern_option(
        _views,
        gettext_lazy("Views"),
        gettext_lazy("URL names, one on each line, such as login or api:*."),
    ),
    "exclude": _pattern_option(
        _patterns,
        gettext_lazy("Exclude"),
        gettext_lazy("Paths or URL names to leave out, one on each line."),
    ),
    "tiers": Option(
        read=_tiers,
        default={},
        is_limit=True,
        given_by_plan=True,
        label=gettext_lazy("Tiers"),
        help=gettext_lazy("One on each line, such as pro: 600/min, or staff: unlimited."),
        one_a_line=True,
        to_text=_tiers_to_text,
        from_text=_tiers_from_text,
    ),
    "dry_run": Option(
        read=lambda value, where: flag(value),
        default=False,
        label=gettext_lazy("Dry run"),
        help=gettext_lazy("Count and audit, but deny nothing."),
        choices=_YES_OR_NO,
        to_text=lambda given, is_on: str(is_on).lower(),
        stored_parsed=True,
    ),
    "count_if": Option(
        read=_count_if,
        needs_rate=True,
        label=gettext_lazy("Count if"),
        help=gettext_lazy(
            "Count only these outcomes: statuses such as 401 or 4xx, or login_failed."
        ),
        from_text=lambda typed, before: items(typed),
    ),
    "penalty": Option(
        read=_penalty,
        default="none",
        needs_rate=True,
        label=gettext_lazy("Penalty"),
        help=gettext_lazy(
            "How long a subject stays denied once over the limit, such as 30min. "
            "With several, such as 1min, 15min, 1day, each repeat takes the next."
        ),
        to_text=_penalty_to_text,
    ),
    "plan": Option(read=_plan, is_limit=True, stored=False, label=gettext_lazy("Plan")),
    "notify_at": Option(
        read=_shares,
        label=gettext_lazy("Notify at"),
        help=gettext_lazy("The shares of a quota at which a signal is sent, such as 80%, 100%."),
        to_text=lambda given, shares: ", ".join(f"{share * 100:g}%" for share in shares),
        stored_parsed=True,
    ),
    "concurrency": Option(
        read=lambda value, where: whole(value, 1, MAX_CONCURRENCY),
        is_limit=True,
        label=gettext_lazy("Concurrency"),
        help=gettext_lazy("The most requests in progress at once."),
        stored_parsed=True,
    ),
    "max_wait": Option(
        read=_max_wait,
        is_limit=True,
        label=gettext_lazy("Max wait"),
        help=gettext_lazy(
            "Shed a request that has waited longer than this for a worker, such as 200ms."
        ),
        to_text=_duration_to_text,
    ),
    "ban": Option(
        read=lambda value, where: parse_duration(value),
        needs_rate=True,
        label=gettext_lazy("Ban"),
        help=gettext_lazy("How long to block, everywhere, whoever goes over, such as 1day."),
        to_text=_duration_to_text,
    ),
    "headers": Option(
        read=lambda value, where: flag(value),
        default=True,
        label=gettext_lazy("Headers"),
        help=gettext_lazy("Whether the RateLimit headers show this policy's numbers."),
        choices=_YES_OR_NO[::-1],
        to_text=lambda given, is_on: str(is_on).lower(),
        stored_parsed=True,
    ),
    "message": Option(
        read=_message,
        label=gettext_lazy("Message"),
        help=gettext_lazy("What a refused client is told, as plain text."),
        to_text=lambda given, text: " ".join(text.split()),  # the field has one line
    ),
    "on_store_error": Option(
        read=lambda value, where: choice(value, STORE_ERROR_MODES),
        label=gettext_lazy("On store error"),
        choices=[
            ("", gettext_lazy("As ON_STORE_ERROR says")),
            *((mode, mode) for mode in STORE_ERROR_MODES),
        ],
        to_text=lambda given, mode: mode,
    ),
}
STORED = {name: option for name, option in OPTIONS.items() if option.stored}
LIMITS = {name for name, option in OPTIONS.items() if option.is_limit}
NOT_ON_DECORATORS = {name for name, option in OPTIONS.items() if not option.on_decorator}
# Each option's parsed value when it is left out.
DEFAULTS = {
    name: None if option.default is None else option.read(option.default, name)
    for name, option in OPTIONS.items()
}


def read_options(options: Mapping[str, object], where: str) -> dict[str, Any]:
    """Parse each option by itself. An option whose value is None counts as left out."""
    parsed = {}
    for option, value in options.items():
        place = f"{where}[{option!r}]"
        if option not in OPTIONS:
            raise ConfigError("E003", place, value, unknown(option, OPTIONS))
        try:
            if value is not None:
                parsed[option] = OPTIONS[option].read(value, place)
        except ValueError as error:
            raise ConfigError("E004", place, value, error, option) from None
    return parsed


def hooks_in(parsed: object) -> list[Hook]:
    """The project's callables in a parsed value, or in a tuple of such values."""
    if isinstance(parsed, tuple):
        return [hook for part in parsed for hook in hooks_in(part)]
    return [parsed] if isinstance(parsed, Hook) else []
