"""Settles a request's reservations: which charges go back, and when its slots are free."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache, partial

from asgiref.sync import sync_to_async
from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
from django.core.handlers.asgi import ASGIHandler, ASGIRequest
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import got_request_exception, request_finished
from django.dispatch import receiver
from django.http import Http404, HttpRequest, HttpResponse, StreamingHttpResponse
from django.http.multipartparser import MultiPartParserError
from django.http.response import HttpResponseBase
from django.template.response import SimpleTemplateResponse

from django_throttlekit.compat.http import on_close
from django_throttlekit.core.cancellation import shielded
from django_throttlekit.engine.outcome import RateLimited
from django_throttlekit.engine.reservation import Reservation, goes_back
from django_throttlekit.policies.hooks import HookFailed
from django_throttlekit.policies.policy import Policy
from django_throttlekit.web.state import RequestState, state_of
from django_throttlekit.web.urls import only_redirects

_BEFORE_REDIRECT = (301, 404)
# The answers that Django makes of exceptions. Any other is a 500.
_STATUSES: dict[type[Exception], int] = {
    Http404: 404,
    PermissionDenied: 403,
    RateLimited: 429,
    BadRequest: 400,
    SuspiciousOperation: 400,
    MultiPartParserError: 400,
}


def settle(state: RequestState, response: HttpResponseBase | None) -> None:
    """Settle a request's reservations. `response` is None if the view raised or was cancelled."""
    if isinstance(response, SimpleTemplateResponse) and _waits_for_rendering(state, response):
        response.add_post_render_callback(partial(settle, state))
        at_request_end(state)
        return
    streams = isinstance(response, StreamingHttpResponse)
    refunds = _refunds(state, response)
    for reservation in state.reservations:
        reservation.adjust(refunds, close=not streams)
    if isinstance(response, StreamingHttpResponse):
        _close_with_stream(state, response)


async def asettle(state: RequestState, response: HttpResponseBase | None) -> None:
    ready = isinstance(response, HttpResponse) and getattr(response, "is_rendered", True)
    if not ready or _asks_callable(state):
        # On the request's own thread, where Django will signal its end.
        await shielded(sync_to_async(settle)(state, response))
        return
    refunds = _refunds(state, response)
    closings = [each.aadjust(refunds, close=True) for each in state.reservations]
    await (closings[0] if len(closings) == 1 else shielded(asyncio.gather(*closings)))


def is_due(state: RequestState, response: HttpResponseBase | None) -> bool:
    """Whether there may be anything to settle. Most requests have nothing."""
    return (
        bool(state.reservations or _is_shed(state))
        or getattr(response, "status_code", 0) in _BEFORE_REDIRECT
    )


def _is_shed(state: RequestState) -> bool:
    return state.refusal is not None and state.refusal.kind == "shed"


def awaits_response(state: RequestState) -> bool:
    """Whether `count_if` has yet to judge this request."""
    return bool(state.reservations) and any(one.policy.count_if for one in state.outcome.applied)


def true_costs(
    request: HttpRequest, policy: str, cost: int
) -> list[tuple[Reservation, dict[str, int]]] | None:
    """The adjustments that bring a policy's charges to `cost`. None if it was not applied."""
    state = state_of(request)
    if state is None or all(one.policy.name != policy for one in state.outcome.applied):
        return None
    if policy in state.settled_policies:
        raise ValueError(f"The policy {policy!r} is settled already. A cost is settled once.")
    state.settled_policies += (policy,)
    state.reserve_all()
    due, settled = [], dict(state.settled)
    for reservation in state.reservations:
        keys = [charge.key for charge in reservation.charges if charge.limit.policy == policy]
        # Of a counter that two entry points have charged, the first bears the whole cost.
        due.append((reservation, {key: 0 if key in settled else cost for key in keys}))
        settled.update(dict.fromkeys(keys, cost))
    state.settled = settled
    return due


def was_refused(state: RequestState, response: HttpResponseBase) -> bool:
    """Whether this is a refusal. A view may drop the one that it got from another, and go on."""
    met = state.refusal is not None or state.throttled
    return met and (response is state.refusal_response or response.status_code >= 400)


def _asks_callable(state: RequestState) -> bool:
    return any(one.policy.count_if and one.policy.count_if.hook for one in state.outcome.applied)


def _waits_for_rendering(state: RequestState, response: SimpleTemplateResponse) -> bool:
    if response.is_rendered:
        return False
    if _asks_callable(state):
        return True
    # With no resolver match, a test has called the view itself, and may never render the answer.
    holds = awaits_response(state) or any(each.holds_slots for each in state.reservations)
    holds = holds or any(one.plan for one in state.outcome.applied)  # rendering may yet fail
    return holds and state.request.resolver_match is not None


def _refunds(state: RequestState, response: HttpResponseBase | None) -> dict[str, int]:
    """The charges that go back, by the way that the request ended. They are decided once."""
    if state.judged:
        return {}
    cancelled = response is None and state.raised is None
    answer = response if response is not None else HttpResponse(status=_status(state.raised))
    is_free = (_is_shed(state) and was_refused(state, answer)) or (
        answer.status_code in _BEFORE_REDIRECT and only_redirects(state.request, answer)
    )
    crashed = answer.status_code >= 500
    refused = (
        answer.status_code == 429
        or was_refused(state, answer)
        or type(state.raised).__name__ == "Ratelimited"  # django-ratelimit's, which is a 403
    )

    if not (refused or is_free or crashed or awaits_response(state)):  # the usual end
        state.judged = True
        return {}

    def counts(policy: Policy) -> bool:
        if policy.count_if is None:
            return True
        statuses, on_failed_login, hook = policy.count_if
        if state.login_failed and (on_failed_login or cancelled):
            return True
        if cancelled and any(status < 400 for status in statuses):  # it might have succeeded
            return True
        try:
            return hook.ask(policy.name, answer, bool) if hook else answer.status_code in statuses
        except HookFailed:
            return True

    applied = state.outcome.applied
    verdicts = {one.policy: counts(one.policy) for one in applied}
    # A paying customer is not billed for our own failure, unless `count_if` says so.
    billed = {each.name for each in verdicts if each.plan and not each.count_if}
    if is_free:
        state.reserve_all()
    refunds = {
        charge.key: 0
        for reservation in state.reservations
        for charge in reservation.charges
        if is_free
        or goes_back(charge, applied, verdicts.__getitem__, refused)
        or (crashed and charge.limit.is_quota and charge.limit.policy in billed)
    }
    state.judged, state.settled = True, {**state.settled, **refunds}
    return refunds


def _status(error: Exception | None) -> int:
    """The status that Django makes of an error. A cancelled request might have been a 200."""
    if error is None:
        return 200
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def _close_with_stream(state: RequestState, response: StreamingHttpResponse) -> None:
    close = partial(settle, state, None)
    on_close(response, close)
    at_request_end(state)
    if isinstance(state.request, ASGIRequest):  # a stream that raises there ends with no signal
        content = response.streaming_content
        response.streaming_content = (
            _aguarded(content, close)
            if isinstance(content, AsyncIterator)
            else _guarded(content, close)
        )


def _guarded(content: Iterator[bytes], close: Callable[[], None]) -> Iterator[bytes]:
    try:
        yield from content
    except Exception:
        close()
        raise


async def _aguarded(
    content: AsyncIterator[bytes], close: Callable[[], None]
) -> AsyncIterator[bytes]:
    try:
        async for part in content:
            yield part
    except Exception:
        await sync_to_async(close)()
        raise
    await sync_to_async(close)()  # the async test client would close it on the event loop


@cache
def _this_thread() -> threading.local:
    """Made on first use, so that under gevent it is one that knows of greenlets."""
    return threading.local()


def at_request_end(state: RequestState) -> None:
    """Settle when the request ends, if nothing has by then. Call this on the request's thread.

    Django neither renders nor closes a response if its client has gone, or if middleware replaces
    it. It still signals the end of the request.
    """
    # Bounded, because the requests of a test client end with no signal that we heed.
    vars(_this_thread()).setdefault("states", deque(maxlen=1000)).append(state)


@receiver(request_finished)
def _on_request_finished(sender: type | None, **kwargs: object) -> None:
    # A real handler has one request on a thread at a time. A test client can have several.
    if sender and issubclass(sender, WSGIHandler | ASGIHandler):
        for state in vars(_this_thread()).pop("states", ()):
            settle(state, None)


@receiver(got_request_exception)
def _on_crash(request: HttpRequest | None = None, **kwargs: object) -> None:
    """Settle a request whose response failed to render, and so ran no callbacks."""
    state = state_of(request) if request else None
    if state and state.closed and not state.judged:
        settle(state, HttpResponse(status=500))
