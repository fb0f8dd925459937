"""Reads the URLconf: its routes, a path's view and pattern, and the redirects it causes."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.http import Http404, HttpRequest
from django.http.response import HttpResponseBase
from django.urls import (
    ResolverMatch,
    URLResolver,
    get_resolver,
    get_script_prefix,
    get_urlconf,
    set_urlconf,
    translate_url,
)
from django.utils.encoding import escape_uri_path, uri_to_iri
from django.utils.module_loading import import_string
from django.utils.regex_helper import normalize
from django.utils.translation import get_language, get_language_from_path, override

from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.routing import MAX_CACHED, MAX_CACHED_PATH, Router

_COMMON = "django.middleware.common.CommonMiddleware"
_LOCALE = "django.middleware.locale.LocaleMiddleware"


class Route(NamedTuple):
    path: str  # one that it would match, with 1 for each argument
    name: str
    view: Callable[..., object]


def routes() -> Iterator[Route]:
    if getattr(settings, "ROOT_URLCONF", None):
        yield from _walk(get_resolver(), "/", "")


def _walk(resolver: URLResolver, path: str, namespace: str) -> Iterator[Route]:
    for entry in resolver.url_patterns:
        try:
            piece = re.sub(r"%\(\w+\)s", "1", normalize(entry.pattern.regex.pattern)[0][0])
        except ValueError:  # a regular expression that Django cannot reverse either
            piece = "1"
        if isinstance(entry, URLResolver):
            inner = f"{namespace}{entry.namespace}:" if entry.namespace else namespace
            yield from _walk(entry, path + piece, inner)
        else:
            yield Route(path + piece, namespace + (entry.name or entry.lookup_str), entry.callback)


def resolved(request: HttpRequest) -> ResolverMatch | None:
    """What the request resolves to. Django itself finds out only after all middleware."""
    return request.resolver_match or resolve(request.path_info, vars(request).get("urlconf"))


def resolve(path: str, urlconf: str | None = None) -> ResolverMatch | None:
    if not (urlconf := urlconf or getattr(settings, "ROOT_URLCONF", None)):
        return None
    resolver = _loaded(get_resolver(urlconf))
    try:
        if len(path) > MAX_CACHED_PATH:
            return resolver.resolve(path)
        return _resolve_recent(resolver, path, get_language())
    except Http404:  # not remembered: a converter may find its object the next time
        return None


@lru_cache(MAX_CACHED)
def _resolve_recent(resolver: URLResolver, path: str, language: str | None) -> ResolverMatch:
    return resolver.resolve(path)


@lru_cache(256)
def _loaded(resolver: URLResolver) -> URLResolver:
    """Import a URLconf outside the request, or its views would seem to be decorated for that."""
    serving = get_urlconf()
    set_urlconf(None)
    try:
        resolver.url_patterns  # noqa: B018 (it imports them)
    finally:
        set_urlconf(serving)
    return resolver


def bindings_at(router: Router, path: str, urlconf: str | None = None) -> tuple[Binding, ...]:
    """What the middleware applies to a path. Its forms in all languages are one."""
    match = resolve(path, urlconf) if router.needs_view else None
    urlconf = urlconf or getattr(settings, "ROOT_URLCONF", None)
    others = _in_no_language(path, urlconf) if urlconf and _is_translated(urlconf) else ()
    return router.at(path, match.view_name if match else None, *others)


def argument(match: ResolverMatch | None, name: str) -> str | None:
    """An argument of the URL pattern. A converter may have made a model instance of it."""
    value = match.kwargs.get(name) if match else None
    return None if value is None else str(getattr(value, "pk", value))


def route_at(path: str, urlconf: str | None = None) -> str | None:
    """A path's URL pattern, as it reads in the default language and with no prefix."""
    match, urlconf = resolve(path, urlconf), urlconf or getattr(settings, "ROOT_URLCONF", "")
    if not (match and urlconf and _is_translated(urlconf) and _has_prefix(path, urlconf)):
        return f"/{match.route}" if match else None
    with override(settings.LANGUAGE_CODE):
        match = resolve(_in_default_language(path), urlconf) or match
    return _without_prefix(f"/{match.route}")


def _is_translated(urlconf: str) -> bool:
    _loaded(get_resolver(urlconf))  # before the next line would import it in its own way
    return is_language_prefix_patterns_used(urlconf)[0]


def _in_no_language(path: str, urlconf: str) -> tuple[str, ...]:
    if not get_language_from_path(path):
        return ()
    find = _forms if len(path) > MAX_CACHED_PATH else _recent_forms
    return find(path, urlconf, get_resolver(urlconf))


def _forms(path: str, urlconf: str, resolver: URLResolver) -> tuple[str, ...]:
    """A translated path's other spellings. `resolver` ties the cache to one load of the URLs."""
    if not _has_prefix(path, urlconf):
        return ()
    default = _in_default_language(path)
    return _without_prefix(path), default, _without_prefix(default)


_recent_forms = lru_cache(MAX_CACHED)(_forms)


def _has_prefix(path: str, urlconf: str) -> bool:
    """Whether a path starts with a language. "/hr/" does not if every language serves it."""
    with override(get_language_from_path(path)):
        own = resolve(path, urlconf)
    with override("zz"):  # a code that is set aside, and so is nobody's prefix
        other = resolve(path, urlconf)
    return not (own and other and (own.func, own.route) == (other.func, other.route))


def _in_default_language(path: str) -> str:
    with override(get_language_from_path(path) or settings.LANGUAGE_CODE):
        url = translate_url(escape_uri_path(path), settings.LANGUAGE_CODE)
    return "/" + uri_to_iri(url).removeprefix(get_script_prefix()).lstrip("/")


def _without_prefix(path: str) -> str:
    return "/" + path[1:].partition("/")[2] if get_language_from_path(path) else path


def only_redirects(request: HttpRequest, response: HttpResponseBase) -> bool:
    """Whether this answer just sends the client to the same URL with a slash or a language.

    Django's middleware makes such a redirect from a 404, after ours has seen the request.
    """
    path, match = request.path_info, resolved(request)
    urlconf = vars(request).get("urlconf") or getattr(settings, "ROOT_URLCONF", "")
    if response.status_code == 301 and (
        not match or getattr(match.func, "__name__", "") == "catch_all_view"
    ):
        return response.get("Location", "").partition("?")[0] == escape_uri_path(request.path + "/")
    if response.status_code != 404 or not urlconf or match:
        return False
    slashed = [path + "/"] if settings.APPEND_SLASH and not path.endswith("/") else []
    targets = slashed if middleware_position(_COMMON) is not None else []
    prefixed = all(is_language_prefix_patterns_used(urlconf)) and not get_language_from_path(path)
    if prefixed and middleware_position(_LOCALE) is not None:
        targets = [*targets, *(f"/{get_language()}{each}" for each in [path, *slashed])]
    matches = (resolve(target, urlconf) for target in targets)
    return any(match and getattr(match.func, "should_append_slash", True) for match in matches)


def middleware_position(path: str) -> int | None:
    """Where a middleware, or a subclass of it, stands."""
    for index, entry in enumerate(settings.MIDDLEWARE):
        try:
            classes = getattr(import_string(entry), "__mro__", ())
        except ImportError:
            continue  # Django reports it
        if path in [f"{cls.__module__}.{cls.__name__}" for cls in classes]:
            return index
    return None
