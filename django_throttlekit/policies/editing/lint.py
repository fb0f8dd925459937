"""Policy lint: finds where a valid policy does less than it seems to, given URLs and settings."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cached_property
from typing import NamedTuple

from django.utils.translation import gettext as _

from django_throttlekit.logins import policies as login_policies
from django_throttlekit.policies import inventory
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.hooks import Hook
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.routing import Router
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.web.urls import bindings_at, middleware_position, resolve, routes

MIDDLEWARE = "django_throttlekit.middleware.RateLimitMiddleware"
_WILD = re.compile(r"\*+|\?|\[[^\]]+\]")


class Review(NamedTuple):
    idle: bool  # the policy has paths or views, but applies to no URL
    notes: list[str]


class Urls:
    """The URLconf, read once for many policies."""

    def __init__(self) -> None:
        self.routes = list(routes())

    @cached_property
    def named(self) -> set[str]:
        """The policies that views or the login guard apply by name."""
        views = {b.name for route in self.routes for b in inventory.bindings_at(route.view)}
        return views | set(login_policies.DEFAULTS if login_policies.is_guarded() else ())

    def matching(self, option: str, pattern: str, exclude: tuple[str, ...] = ()) -> Iterator[str]:
        """Paths of real URLs that one of a policy's `paths` or `views` applies to."""
        policy = Policy.build("*", {"rate": None, option: [pattern], "exclude": exclude}, "")
        router = Router([(policy, Binding(policy))])
        for route in self.routes:
            # Try a second value for the arguments, in case `exclude` names the first.
            for path in {route.path, re.sub(r"(?<=/)1(?=/|$)", "907", route.path)}:
                if router.at(path, route.name):
                    yield path
        for path in self._like(pattern) if option == "paths" else ():
            if bindings_at(router, path) and (resolve(path) or resolve(f"{path}/")):
                yield path

    def _like(self, pattern: str) -> Iterator[str]:
        """Example paths that may fit both the pattern and a route. A route has 1 for arguments."""
        example = _WILD.sub("1", pattern)
        yield example.rstrip("/") or "/"
        words = example.split("/")
        for route in self.routes:
            pairs = zip(route.path.split("/"), words + [""] * route.path.count("/"), strict=False)
            yield "/".join(word if word and "1" in own else own for own, word in pairs)


def review(policy: Policy, urls: Urls, *, in_code: bool) -> Review:
    """Lint one policy. `in_code` says that code declares the policy, and so also applies it."""
    applied = in_code or policy.name in urls.named
    patterns = [*(("paths", p) for p in policy.paths), *(("views", v) for v in policy.views)]
    notes, matches_a_url = [*_about_counting(policy), *_about_abuse(policy)], False
    for option, pattern in patterns:
        if not any(urls.matching(option, pattern)):
            notes.append(_unmatched(pattern, urls))
        elif not any(urls.matching(option, pattern, policy.exclude)):
            notes.append(_("Every URL that %s matches is excluded.") % pattern)
        else:
            matches_a_url = True
    for pattern in policy.exclude:
        if pattern.startswith("/") and not any(urls.matching("paths", pattern)):
            notes.append(_unmatched(pattern, urls))
    notes += _lacking_stars(policy, urls)
    if patterns and middleware_position(MIDDLEWARE) is None:
        notes.append(_("RateLimitMiddleware is not in MIDDLEWARE, so paths and views do nothing."))
        matches_a_url = False
    if not (patterns or applied):
        notes.append(_("It has no paths or views, so it applies only where code names it."))
    if policy.exclude and not patterns:
        notes.append(_("Exclude does nothing, because it narrows only paths and views."))
    return Review(bool(patterns) and not (matches_a_url or applied), notes)


def _unmatched(pattern: str, urls: Urls) -> str:
    known = {route.path if "/" in pattern else route.name for route in urls.routes}
    close = get_close_matches(pattern, known, 1, 0.75)
    hint = "".join(" " + _("Did you mean %s?") % path for path in close)
    return _("No URL of this site matches %s.") % pattern + hint


def _lacking_stars(policy: Policy, urls: Urls) -> Iterator[str]:
    patterns = {*policy.paths, *policy.exclude}
    for pattern in sorted(p for p in patterns if p.startswith("/") and not _WILD.search(p)):
        stem = pattern.rstrip("/") + "/"
        below = {r.path for r in urls.routes if r.path.startswith(stem) and r.path != stem}
        if below and not (patterns - {pattern}) & {*below, f"{stem}*"}:
            words = {"path": pattern, "all": f"{stem}*"}
            yield _("%(path)s is that one path only. For all below it, write %(all)s.") % words


def _about_counting(policy: Policy) -> Iterator[str]:
    config = current_runtime().config
    if not config.enabled:
        yield _("The setting ENABLED is off, so nothing is limited.")
    if policy.dry_run:
        yield _("It is a dry run: it counts and records, and refuses nobody.")
    cost = policy.cost if isinstance(policy.cost, int) else 1
    if any(0 < limit.capacity < cost for limit in policy.limits if limit.is_rate):
        yield _("The cost is above the limit, so no request fits.")
    if not cost:
        yield _("The cost is 0, so requests spend nothing.")
    unknown = [tier for tier in policy.tiers if tier not in ("user", "anonymous")]
    if unknown and not config.tier:
        sentence = _("Without the setting TIER, only code can put somebody in these tiers: %s.")
        yield sentence % ", ".join(unknown)


def _about_abuse(policy: Policy) -> Iterator[str]:
    config = current_runtime().config
    if policy.parsed["max_wait"] and not config.trusted_proxies:
        yield _("Its max_wait sheds nothing, because the setting TRUSTED_PROXIES names no proxy.")
    if not policy.parsed["ban"]:
        return
    varies = policy.plan or isinstance(policy.rate, Hook)
    if not (varies or any(limit.is_window for limit in policy.known_limits())):
        yield _("It bans nobody: that takes a rate with a window, such as 20/min, and not a quota.")
    if middleware_position(MIDDLEWARE) is None:
        yield _("RateLimitMiddleware is not in MIDDLEWARE, so a ban does not reach every URL.")
    if config.proxy_sign and config.trusted_proxies is None and not policy.needs_user:
        yield _("It bans no address behind your proxy until the setting TRUSTED_PROXIES names it.")
