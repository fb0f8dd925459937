"""A reader for each policy option. Settings, decorators, `Policy` and the admin all use these.

Each takes the value and where it stands, and raises a ValueError that says the fix.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from http import HTTPMethod
from typing import Any, NamedTuple

from django_throttlekit.core.rates import MAX_QUOTA, Rate, parse_duration, parse_rates
from django_throttlekit.core.types import Algorithm
from django_throttlekit.errors import ConfigError, shown, unknown
from django_throttlekit.errors import gettext as _
from django_throttlekit.policies.hooks import Hook, is_hook
from django_throttlekit.policies.keys import Key, parse_key

ALL = (None,)
UNSAFE = ("DELETE", "PATCH", "POST", "PUT")
ALGORITHM_NAMES = {a.name.lower(): a for a in Algorithm if a < Algorithm.PENALTY}
STORE_ERROR_MODES = ("local", "allow", "deny")
MAX_BUCKETS, MAX_KEYS, MAX_ITEMS, MAX_STEPS, MAX_CONCURRENCY = 100, 4, 1000, 10, 10_000

METHODS = [
    *map(str, HTTPMethod),
    "QUERY",
    "COPY",
    "LOCK",
    "MKCOL",
    "MOVE",
    "PROPFIND",
    "PROPPATCH",
    "REPORT",
    "UNLOCK",
]


class CountIf(NamedTuple):
    statuses: frozenset[int]
    login_failed: bool
    hook: Hook | None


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
        if (
            pattern.startswith("^")
            or "://" in pattern
            or re.search(r"<.*>|\{.*\}|\.\*|\$$", pattern)
        ):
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


def _tiers(value: object, where: str) -> dict[str, tuple[Rate, ...]]:
    if not isinstance(value, Mapping) or len(value) > MAX_ITEMS:
        raise ValueError(_('Give each tier a rate or None, as in {"pro": "600/min"}.'))
    tiers = {
        tier_name(name): () if rate is None else parse_rates(rate) for name, rate in value.items()
    }
    if len(tiers) < len(value):
        raise ValueError(_("Two tiers differ only in letter case or spaces. Keep one."))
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
    steps = tuple(map(parse_duration, items(value, r"[,;\n]")))
    if not 1 <= len(steps) <= MAX_STEPS:
        raise ValueError(_('Give from 1 to %d durations, such as "30min".') % MAX_STEPS)
    return steps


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


READERS: dict[str, Callable[[object, str], object]] = {
    "rate": lambda value, where: Hook(value, where) if is_hook(value) else parse_rates(value),
    "key": _keys,
    "algorithm": _algorithm,
    "burst": lambda value, where: whole(value, 1),
    "buckets": lambda value, where: whole(value, 1, MAX_BUCKETS),
    "cost": lambda value, where: Hook(value, where) if is_hook(value) else whole(value, 0),
    "method": _methods,
    "paths": _paths,
    "views": _views,
    "exclude": _patterns,
    "tiers": _tiers,
    "dry_run": lambda value, where: flag(value),
    "count_if": _count_if,
    "penalty": _penalty,
    "plan": _plan,
    "notify_at": _shares,
    "concurrency": lambda value, where: whole(value, 1, MAX_CONCURRENCY),
    "on_store_error": lambda value, where: choice(value, STORE_ERROR_MODES),
}


def read_options(options: Mapping[str, object], where: str) -> dict[str, Any]:
    """Read each option by itself. None stands for one that is left out."""
    parsed = {}
    for option, value in options.items():
        place = f"{where}[{option!r}]"
        if option not in READERS:
            raise ConfigError("E003", place, value, unknown(option, READERS))
        try:
            if value is not None:
                parsed[option] = READERS[option](value, place)
        except ValueError as error:
            raise ConfigError("E004", place, value, error, option) from None
    return parsed


def hooks_in(parsed: object) -> list[Hook]:
    """The callables in what a reader returned."""
    if isinstance(parsed, tuple):
        return [hook for part in parsed for hook in hooks_in(part)]
    return [parsed] if isinstance(parsed, Hook) else []
