"""The answer to a request that is refused."""

import json
from functools import cache, lru_cache
from importlib.resources import files

from django.core.exceptions import DisallowedHost
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.template import Context, Engine, Template, TemplateDoesNotExist, loader
from django.template.response import SimpleTemplateResponse
from django.urls import get_script_prefix
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.translation import get_language, gettext_lazy, override

from django_throttlekit.engine.outcome import Violation
from django_throttlekit.policies.hooks import Hook
from django_throttlekit.web import waits
from django_throttlekit.web.headers import retry_after

_PROBLEMS = "https://iana.org/assignments/http-problem-types#"
_KINDS = {
    429: (_PROBLEMS + "quota-exceeded", gettext_lazy("Too many requests")),
    400: ("about:blank", gettext_lazy("Bad request")),
    403: ("about:blank", gettext_lazy("Forbidden")),
    503: ("about:blank", gettext_lazy("Service unavailable")),
}
_NOT_LIMITED = {"unavailable": 503, "shed": 503, "invalid": 400}  # DENIED_VIEW answers the others


def status_of(refusal: Violation) -> int:
    if refusal.kind in _NOT_LIMITED:
        return _NOT_LIMITED[refusal.kind]
    return 403 if refusal.kind == "blocked" and refusal.decision.retry_after is None else 429


def refuse(request: HttpRequest, refusal: Violation, view: Hook | None) -> HttpResponseBase:
    """`view` is the project's DENIED_VIEW."""
    if view and refusal.kind not in _NOT_LIMITED:
        response: HttpResponseBase = view.call(request, refusal.decision)
        return response.render() if isinstance(response, SimpleTemplateResponse) else response
    return _page(request, refusal) if wants_page(request) else _problem(refusal)


def wants_page(request: HttpRequest) -> bool:
    # Browsers name HTML when they navigate. Scripts, curl and fetch() send */* or JSON first.
    first = request.META.get("HTTP_ACCEPT", "").lstrip()[:21].lower()
    return bool(first.startswith(("text/html", "application/xhtml+xml")))


def _problem(refusal: Violation) -> HttpResponse:
    seconds = retry_after(refusal.decision.retry_after)
    violated = tuple([each.charge.limit.label for each in refusal.over])
    is_for_all = refusal.rule and not refusal.rule.policy  # a block that no one policy accounts for
    if refusal.kind in ("blocked", "shed", "invalid") and refusal.applied and not is_for_all:
        violated = (refusal.applied.policy.label,)
    status = status_of(refusal)
    body = _problem_body(status, violated, seconds, refusal.message)
    return HttpResponse(body, "application/problem+json", status)


@lru_cache(1024)
def _problem_body(
    status: int, violated: tuple[str, ...], seconds: int | None, message: str
) -> bytes:
    with override(None):  # programs compare this text, so it is never translated
        kind, title = map(str, _KINDS[status])
    problem = {"type": kind, "title": title, "status": status, "violated-policies": violated}
    if message:
        problem["detail"] = message
    return json.dumps({**problem, "retry_after": seconds, "error": title}).encode()


def _page(request: HttpRequest, refusal: Violation) -> HttpResponse:
    seconds = retry_after(refusal.decision.retry_after)
    status = status_of(refusal)
    context = {
        "decision": refusal.decision,
        "status": status,
        "title": _KINDS[status][1],
        "message": refusal.message,
        "retry_after": seconds,
        "wait": seconds and waits.length(seconds),
        "until": waits.end(refusal.decision.retry_after or 0),
        "can_reload": bool(seconds) and request.method == "GET",
        "back": _previous_page(request),
        "home": get_script_prefix(),
        "language": get_language(),
    }
    own = ["429.html"] if status == 429 else []
    try:
        template = loader.select_template([*own, "throttlekit/429.html"])
    except TemplateDoesNotExist:  # the project does not load templates from apps
        return HttpResponse(_our_page().render(Context(context)), status=status)
    return HttpResponse(template.render(context, request), status=status)


def _previous_page(request: HttpRequest) -> str:
    """The page of this site that the visitor came from, if the browser names it."""
    url: str = request.META.get("HTTP_REFERER", "")
    try:
        return url if url_has_allowed_host_and_scheme(url, request.get_host()) else ""
    except DisallowedHost:
        return ""


@cache
def _our_page() -> Template:
    page = files("django_throttlekit").joinpath("templates/throttlekit/429.html")
    engine = Engine(libraries={"i18n": "django.templatetags.i18n"})
    return engine.from_string(page.read_text("utf-8"))
