"""The request that the middleware is serving, for code that is given a copy of it, or none."""

from collections.abc import Callable
from contextvars import ContextVar

from django.http import HttpRequest
from django.http.response import HttpResponseBase

Finisher = Callable[[HttpRequest, HttpResponseBase], None]

current: ContextVar[HttpRequest | None] = ContextVar("throttlekit_request", default=None)
_FINISHERS = "_throttlekit_finishers"


def on_response(request: HttpRequest, finisher: Finisher) -> None:
    vars(request).setdefault(_FINISHERS, []).append(finisher)


def finish(request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
    for finisher in request.__dict__.pop(_FINISHERS, ()):
        finisher(request, response)
    return response
