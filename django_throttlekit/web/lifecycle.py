"""A request's way in and out, for the entry points that stand around a view."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeGuard

from asgiref.sync import sync_to_async
from django.db import connections
from django.http import HttpRequest
from django.http.response import HttpResponseBase
from django.template.response import SimpleTemplateResponse

from django_throttlekit.conf import Config
from django_throttlekit.core.cancellation import shielded
from django_throttlekit.engine.outcome import Outcome, RateLimited, Violation
from django_throttlekit.engine.pipeline import adecide, decide
from django_throttlekit.policies.binding import Binding
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.web import current_request, headers, responses, settlement
from django_throttlekit.web.callers import EarlyCaller, RequestCaller
from django_throttlekit.web.state import RequestState, enter

# For a view that authenticates by itself: makes it apply what is deferred, once it has.
Handover = Callable[[], None]


def serve(
    runtime: Runtime,
    request: HttpRequest,
    bindings: Sequence[Binding] | None,
    view: Callable[[], HttpResponseBase],
    handover: Handover | None = None,
) -> HttpResponseBase:
    """Apply `bindings` around `view`. With None, only close what is applied inside it."""
    state, opened = enter(runtime, request)
    response = None
    try:
        refusal = None
        if bindings is not None:
            caller = (EarlyCaller if handover else RequestCaller)(runtime.addressing, request)
            outcome = decide(runtime, caller, bindings, earlier=state.outcome)
            refusal = _admit(state, outcome, handover)
        response = _passed_on(state, refuse(state, refusal)) if refusal else view()
    except Exception as error:
        state.raised = error
        if not _is_ours_to_answer(error, opened):
            raise
        response = refuse(state, state.add_raised(error))
        _roll_back()
    finally:
        if opened and not is_left_to_middleware(state, response):
            close(state, response)
    return response


async def aserve(
    runtime: Runtime,
    request: HttpRequest,
    bindings: Sequence[Binding] | None,
    view: Callable[[], Awaitable[HttpResponseBase]],
    handover: Handover | None = None,
) -> HttpResponseBase:
    state, opened = enter(runtime, request)
    response = None
    try:
        refusal = None
        if bindings is not None:
            caller = (EarlyCaller if handover else RequestCaller)(runtime.addressing, request)
            outcome = await adecide(runtime, caller, bindings, earlier=state.outcome)
            refusal = _admit(state, outcome, handover)
        response = _passed_on(state, await arefuse(state, refusal)) if refusal else await view()
    except Exception as error:
        state.raised = error
        if not _is_ours_to_answer(error, opened):
            raise
        response = await arefuse(state, state.add_raised(error))
    finally:
        if opened and not is_left_to_middleware(state, response):
            await aclose(state, response)
    return response


class Answered(Exception):
    """Carries a refusal out of a ninja operation, whose other decorators expect no response."""

    def __init__(self, response: HttpResponseBase) -> None:
        self.response = response


def refuse(state: RequestState, refusal: Violation) -> HttpResponseBase:
    response = responses.refuse(state.request, refusal, state.runtime.config.denied_view)
    state.refusal_response = response
    return response


async def arefuse(state: RequestState, refusal: Violation) -> HttpResponseBase:
    if state.runtime.config.denied_view or responses.wants_page(state.request):
        return await sync_to_async(refuse)(state, refusal)  # a view or a template may query
    return refuse(state, refusal)


def is_for_denied_view(refusal: Violation, config: Config) -> bool:
    """Whether DENIED_VIEW answers inside DRF or ninja: for a decorator, but not a throttle."""
    return bool(config.denied_view and refusal.applied and refusal.applied.binding.by_decorator)


def is_left_to_middleware(state: RequestState, response: object) -> bool:
    """Whether the middleware must close this request: only it sees an exception's response."""
    return (
        response is None
        and state.raised is not None
        and current_request.current.get() is state.request
    )


def close(state: RequestState, response: HttpResponseBase | None) -> None:
    """End a request: settle what it holds, and put the headers on its response."""
    state.closed, response = True, _if_response(response)
    if settlement.is_due(state, response):
        settlement.settle(state, response)
    if response is not None:
        _add_headers_once_judged(state, response)


async def aclose(state: RequestState, response: HttpResponseBase | None) -> None:
    if response is None:
        # On the request's own thread. A sync view goes on running there after its client has
        # gone, and until it ends it keeps its slot and has its deferred policies to meet.
        await shielded(sync_to_async(close)(state, None))
        return
    state.closed, response = True, _if_response(response)
    if settlement.is_due(state, response):
        await settlement.asettle(state, response)
    if response is not None:
        _add_headers_once_judged(state, response)


def add_headers(state: RequestState, response: HttpResponseBase) -> None:
    outcome, families = state.outcome, state.runtime.config.headers
    if state.refusal and settlement.was_refused(state, response):
        ours = headers.build(outcome, state.refusal, state.settled, families)
        headers.add_refusal(response, state.refusal, ours)
    elif not outcome.refusal:
        headers.add(response, headers.build(outcome, None, state.settled, families))


def _add_headers_once_judged(state: RequestState, response: HttpResponseBase) -> None:
    """Add the headers now, and again after rendering if the refunds are decided only then."""
    add_headers(state, response)
    if not state.judged and state.reservations and isinstance(response, SimpleTemplateResponse):
        response.add_post_render_callback(partial(add_headers, state))


def _passed_on(state: RequestState, refusal: HttpResponseBase) -> HttpResponseBase:
    if state.stage == "operation":
        raise Answered(refusal)
    return refusal


def _if_response(result: object) -> HttpResponseBase | None:
    """The result if it is a response. A decorated helper, or a buggy view, may give anything."""
    return result if isinstance(result, HttpResponseBase) else None


def _admit(state: RequestState, outcome: Outcome, handover: Handover | None) -> Violation | None:
    state.add(outcome)
    if handover:
        overrides = state.runtime.loader.snapshot.overrides
        if state.deferred is not None or (overrides and overrides.blocks_users):
            state.deferred = state.deferred or ()
            handover()
    return outcome.refusal


def _is_ours_to_answer(error: Exception, opened: bool) -> TypeGuard[RateLimited]:
    """Whether to answer a view's RateLimited here. The middleware does if it is installed."""
    return isinstance(error, RateLimited) and opened and current_request.current.get() is None


def _roll_back() -> None:
    """Do to ATOMIC_REQUESTS' transactions what an exception would have, had it gone on."""
    for connection in connections.all(initialized_only=True):
        if connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block:
            connection.set_rollback(True)
