"""System checks. docs/checks.md lists them by number."""

from collections.abc import Iterable, Iterator
from typing import Any

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils.text import get_text_list

from django_throttlekit import conf
from django_throttlekit.checks import deployment, leftovers, logins
from django_throttlekit.compat.restframework import drf_class
from django_throttlekit.decorators import bare_use_error, ratelimit
from django_throttlekit.errors import ConfigError, gettext, unknown
from django_throttlekit.policies import inventory, sharing
from django_throttlekit.policies.binding import Binding, Changes
from django_throttlekit.policies.editing.lint import MIDDLEWARE
from django_throttlekit.policies.globs import Globs
from django_throttlekit.policies.options import hooks_in, read_options
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.routing import Router
from django_throttlekit.stores.selection import choose, family
from django_throttlekit.web.urls import Route, middleware_position, routes

_AUTH = "django.contrib.auth.middleware.AuthenticationMiddleware"
_LOCALE = "django.middleware.locale.LocaleMiddleware"
_CORS = "corsheaders.middleware.CorsMiddleware"


def check(**kwargs: Any) -> list[checks.CheckMessage]:
    config, found = conf.read()
    try:
        found += _project(config)
    except ConfigError as error:  # a decorator's, raised as its module is imported
        found.append(error)
    return _messages({problem.text: problem for problem in found}.values())


def check_deployment(**kwargs: Any) -> list[checks.CheckMessage]:
    """The warnings of `check --deploy`, about things that only the operator can confirm."""
    config, _errors = conf.read()
    if not config.enabled:
        return []
    return _messages([*deployment.proxies(config), *deployment.store_reach(config)])


def _messages(found: Iterable[ConfigError]) -> list[checks.CheckMessage]:
    kinds = {"E": checks.Error, "W": checks.Warning}
    return [kinds[problem.id[-4]](problem.text, id=problem.id) for problem in found]


def _project(config: conf.Config) -> list[ConfigError]:
    urls = list(routes())
    bindings = [(route, binding) for route in urls for binding in inventory.bindings_at(route.view)]
    declared = [each.policy for _route, each in bindings if isinstance(each.policy, Policy)]
    return [
        *_middleware(config),
        *_unknown_views(config, urls),
        *_unthrottled_views(config, urls),
        *_policies(config, declared),
        *_missing_policies(config, bindings),
        *_changed_by_decorators(config, bindings),
        *_idle(config, urls),
        *logins.problems(config.policies, middleware_position(MIDDLEWARE) is not None),
        *leftovers.problems(),
        *deployment.tenant_apps(),
        *deployment.databases(),
    ]


def _middleware(config: conf.Config) -> Iterator[ConfigError]:
    routed = [policy for policy in config.policies.values() if policy.paths or policy.views]
    if (ours := middleware_position(MIDDLEWARE)) is None:
        for policy in routed:
            option = "paths" if policy.paths else "views"
            reason = f"Only the middleware applies it. Add {MIDDLEWARE!r} to the end of MIDDLEWARE."
            yield ConfigError("E009", f"{policy.where}[{option!r}]", policy.options[option], reason)
        return
    needs_user, needs_view = any(p.needs_user for p in routed), any(p.views for p in routed)
    may_need_user = any(p.hooks for p in routed) and not needs_user
    for code, other, matters, why in [
        ("E010", _CORS, True, "browsers cannot read a 429, and their preflights are counted"),
        ("E011", _AUTH, needs_user, "every user counts as anonymous"),
        ("E011", _LOCALE, needs_view, "translated URLs do not match their views"),
        ("W008", _AUTH, may_need_user, "your policies' callables find no request.user"),
    ]:
        if matters and (middleware_position(other) or 0) > ours:
            reason = f"Move it below {other}, or {why}."
            yield ConfigError(code, f"MIDDLEWARE[{ours}]", MIDDLEWARE, reason)


def _unknown_views(config: conf.Config, urls: list[Route]) -> Iterator[ConfigError]:
    names = sorted({route.name for route in urls})
    for policy in config.policies.values():
        # A project need not have a namespace that it excludes whole, such as the admin's.
        excluded = [x for x in policy.exclude if x[0] not in "/*" and not x.endswith(":*")]
        for option, patterns in ("views", policy.views), ("exclude", excluded):
            where = f"{policy.where}[{option!r}]"
            for pattern in patterns:
                if not any(map(Globs([(pattern, 0)]).matching, names)):
                    reason = f"{gettext('No URL has this name.')} {unknown(pattern, names)}"
                    yield ConfigError("E013", where, pattern, reason, option)


def _unthrottled_views(config: conf.Config, urls: list[Route]) -> Iterator[ConfigError]:
    per_user = Router((p, Binding(p)) for p in config.policies.values() if p.needs_user)
    for route in urls:
        cls = drf_class(route.view)
        if cls and not inventory.throttles_on(route.view)[1]:
            for binding in per_user.at(route.path, route.name):
                assert isinstance(binding.policy, Policy)
                reason = (
                    "It needs the user, whom DRF finds only inside the view. Add "
                    "django_throttlekit.drf.PolicyThrottle to DEFAULT_THROTTLE_CLASSES or to "
                    "this view's throttle_classes, or exclude the view."
                )
                where = f"{binding.policy.where} on the view"
                yield ConfigError("E012", where, cls.__name__, reason)


def _policies(config: conf.Config, declared: list[Policy]) -> Iterator[ConfigError]:
    try:
        store = choose(config.cache, config.state_dir, config.store_timeout)[0]
    except (ImportError, KeyError, ValueError, ImproperlyConfigured) as error:
        reason = f"That cache cannot be used ({error}). Install its client, or correct CACHES."
        yield ConfigError("E002", "THROTTLEKIT['CACHE']", config.cache or "default", reason)
        return
    if not config.cache and family(None) == "unknown":
        reason = "It is new to us, so each host counts alone. To use it, set THROTTLEKIT['CACHE']."
        backend = settings.CACHES["default"]["BACKEND"]
        yield ConfigError("W003", "CACHES['default']", backend, reason)
    for policy in [*config.policies.values(), *declared]:
        try:
            policy.check_size(store.max_bytes, store.name)
            sharing.check_agree(policy, config.policies.get(policy.name, policy))
            for hook in policy.hooks:
                hook.check()
        except ConfigError as error:
            yield error


def _missing_policies(
    config: conf.Config, bindings: list[tuple[Route, Binding]]
) -> Iterator[ConfigError]:
    """One warning for each policy that views name and settings lack."""
    in_settings = {*config.policies, *conf.policy_names()}  # an invalid one has its own message
    views: dict[str, set[str]] = {}
    for route, binding in bindings:
        if isinstance(binding.policy, str) and binding.policy not in in_settings:
            views.setdefault(binding.policy, set()).add(route.name)
    for policy, names in views.items():
        reason = (
            f"THROTTLEKIT['POLICIES'] has no policy of this name to limit {_some_views(names)}. "
            "Add it there, or silence this warning if the policy is stored in the admin."
        )
        yield ConfigError("W001", "policy", policy, reason)


def _some_views(names: set[str]) -> str:
    listed = sorted(names)
    if len(listed) > 4:
        listed[3:] = [f"{len(listed) - 3} others"]
    return f"the {'views' if len(names) > 1 else 'view'} {get_text_list([*listed], 'and')}"


def _changed_by_decorators(
    config: conf.Config, bindings: list[tuple[Route, Binding]]
) -> Iterator[ConfigError]:
    """Check the options that decorators change in the policies that they name."""
    router = Router((policy, Binding(name)) for name, policy in config.policies.items())
    for route, binding in bindings:
        changes, where = binding.changes or Changes(), f"@ratelimit on {route.name}"
        for hook in hooks_in(tuple(read_options(changes, where).values())):
            hook.check()
        only_cost = changes.keys() == {"cost"}
        if only_cost and Binding(binding.policy) in router.at(route.path, route.name):
            reason = (
                f"The middleware has charged {binding.policy!r} by then, at its own cost. "
                "Exclude this view from the policy, or give the policy a cost callable."
            )
            yield ConfigError("E008", f"{where}['cost']", changes["cost"], reason)


def _idle(config: conf.Config, urls: list[Route]) -> Iterator[ConfigError]:
    """Warn of configuration that is valid, but cannot do what it seems to."""
    for policy in config.policies.values():
        if policy.exclude and not (policy.paths or policy.views):
            reason = 'It narrows paths or views, and there are none. Add "paths": ["/*"].'
            where = f"{policy.where}['exclude']"
            yield ConfigError("W004", where, policy.options["exclude"], reason)
        cost = policy.cost if isinstance(policy.cost, int) else 0
        if any(0 < x.capacity < cost for x in policy.limits if x.is_rate):
            reason = "That is above the limit, so every request is denied. Lower it."
            yield ConfigError("W004", f"{policy.where}['cost']", cost, reason)
    for route in urls:
        if isinstance(route.view, ratelimit):
            yield bare_use_error(route.view)
        view, _ours = inventory.throttles_on(route.view)
        if getattr(view, "throttle_scope", None) in config.policies and not view.throttle_classes:
            reason = "No throttle reads it. Add PolicyThrottle to the view's throttle_classes."
            where = f"{type(view).__name__}.throttle_scope"
            yield ConfigError("W004", where, view.throttle_scope, reason)
