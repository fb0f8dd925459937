"""The answer to a request that is refused."""

import json
from collections.abc import Callable
from datetime import timedelta
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.template import Context, Engine, Template, TemplateDoesNotExist, loader
from django.utils import timezone
from django.utils.timesince import timeuntil
from django.utils.translation import get_language, gettext_lazy, ngettext, override

from django_throttlekit.policies.hooks import Hook
from django_throttlekit.visit import Refusal
from django_throttlekit.web.headers import retry_after

_PROBLEMS = "https://iana.org/assignments/http-problem-types#"
_KINDS = {
    429: (_PROBLEMS + "quota-exceeded", gettext_lazy("Too many requests")),
    403: ("about:blank", gettext_lazy("Forbidden")),
    503: ("about:blank", gettext_lazy("Service unavailable")),
}


def refuse(request: HttpRequest, refusal: Refusal, view: Hook | None) -> HttpResponseBase:
    if view and refusal.status != 503:
        function: Callable[..., Any] = view.function
        response = (async_to_sync(function) if iscoroutinefunction(function) else function)(
            request, refusal.decision
        )
        return response.render() if hasattr(response, "render") else response  # type: ignore[no-any-return]
    return _page(request, refusal) if _wants_page(request) else _problem(refusal)


async def arefuse(request: HttpRequest, refusal: Refusal, view: Hook | None) -> HttpResponseBase:
    if view or _wants_page(request):  # the project's view or template may query the database
        return await sync_to_async(refuse)(request, refusal, view)
    return _problem(refusal)


def mark(response: HttpResponseBase, refusal: Refusal) -> None:
    """Say when to retry, and keep the refusal from caches, whoever built it."""
    response.headers["Cache-Control"] = "no-store"
    # Another of DRF's throttles may ask for longer.
    theirs = response.headers.get("Retry-After", "")
    if seconds := retry_after(refusal.decision.retry_after):
        response.headers["Retry-After"] = str(
            max(seconds, int(theirs) if theirs.isdecimal() else 0)
        )


def _wants_page(request: HttpRequest) -> bool:
    # Browsers name HTML when they navigate. Scripts, curl and fetch() send */* or JSON first.
    first = request.META.get("HTTP_ACCEPT", "").lstrip()[:21].lower()
    return bool(first.startswith(("text/html", "application/xhtml+xml")))


def _problem(refusal: Refusal) -> HttpResponse:
    seconds = retry_after(refusal.decision.retry_after)
    body = _problem_body(refusal.status, tuple(refusal.violated), seconds)
    return HttpResponse(body, "application/problem+json", refusal.status)


@lru_cache(1024)
def _problem_body(status: int, violated: tuple[str, ...], seconds: int | None) -> bytes:
    with override(None):  # programs compare this text, so it is never translated
        kind, title = map(str, _KINDS[status])
    problem = {"type": kind, "title": title, "status": status, "violated-policies": violated}
    return json.dumps({**problem, "retry_after": seconds, "error": title}).encode()


def _page(request: HttpRequest, refusal: Refusal) -> HttpResponse:
    seconds = retry_after(refusal.decision.retry_after)
    context = {
        "decision": refusal.decision,
        "status": refusal.status,
        "title": _KINDS[refusal.status][1],
        "retry_after": seconds,
        "wait": seconds and _in_words(seconds),
        "language": get_language(),
    }
    own = ["429.html"] if refusal.status == 429 else []
    try:
        template = loader.select_template([*own, "throttlekit/429.html"])
    except TemplateDoesNotExist:  # the project does not load templates from apps
        return HttpResponse(_our_page().render(Context(context)), status=refusal.status)
    return HttpResponse(template.render(context, request), status=refusal.status)


def _in_words(seconds: int) -> str:
    if seconds < 120:
        return ngettext("%d second", "%d seconds", seconds) % seconds
    now = timezone.now()
    return timeuntil(now + timedelta(seconds=seconds + 59), now)


@cache
def _our_page() -> Template:
    source = (
        files("django_throttlekit").joinpath("templates/throttlekit/429.html").read_text("utf-8")
    )
    return Engine(libraries={"i18n": "django.templatetags.i18n"}).from_string(source)
