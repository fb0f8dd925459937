"""Applying policies to a django-ninja operation, once it has authenticated."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from django.http import HttpRequest
from django.http.response import HttpResponseBase
from django.utils.translation import gettext as _
from ninja import NinjaAPI
from ninja.errors import AuthorizationError, HttpError, Throttled
from ninja.openapi.schema import OpenAPISchema
from ninja.operation import Operation

from django_throttlekit.compat import ninja as compat
from django_throttlekit.compat.wrapping import wrap_on_class
from django_throttlekit.engine.outcome import RateLimited, Violation
from django_throttlekit.engine.pipeline import adecide, decide
from django_throttlekit.policies.binding import Binding
from django_throttlekit.runtime.lifetime import aready_runtime, current_runtime, ready_runtime
from django_throttlekit.web import lifecycle, openapi, responses
from django_throttlekit.web.callers import RequestCaller
from django_throttlekit.web.headers import retry_after
from django_throttlekit.web.stacks import on_operation, outermost_stack
from django_throttlekit.web.state import RequestState, open_state, state_of
from django_throttlekit.web.urls import routes

View = Callable[..., HttpResponseBase]
AsyncView = Callable[..., Awaitable[HttpResponseBase]]
Answer = HttpResponseBase | None  # None lets the operation run


@cache
def install() -> None:
    compat.intercept(view=_view, aview=_aview, checks=_checks, achecks=_achecks)
    wrap_on_class(NinjaAPI, "on_exception", _on_exception)
    wrap_on_class(OpenAPISchema, "operation_details", _operation_details)


def _view(
    view: View, this: object, request: HttpRequest, /, *args: object, **kwargs: object
) -> HttpResponseBase:
    call = partial(view, this, request, *args, **kwargs)
    with _serving(request, view, kwargs):
        return lifecycle.serve(current_runtime(), request, None, call)


async def _aview(
    view: AsyncView, this: object, request: HttpRequest, /, *args: object, **kwargs: object
) -> HttpResponseBase:
    call = partial(view, this, request, *args, **kwargs)
    with _serving(request, view, kwargs):
        return await lifecycle.aserve(current_runtime(), request, None, call)


def _checks(check: Callable[..., Answer], operation: Operation, request: HttpRequest) -> Answer:
    """Run ninja's checks, and then our policies. A request that ninja refuses spends nothing."""
    with _checking(request) as state:
        answer = check(operation, request)
    if not state or (bindings := _due(state, operation, answer)) is None:
        return answer
    runtime = ready_runtime()
    caller = RequestCaller(runtime.addressing, request)
    outcome = decide(runtime, caller, bindings, earlier=state.outcome)
    state.add(outcome)
    if outcome.refusal and lifecycle.is_for_denied_view(outcome.refusal, runtime.config):
        return lifecycle.refuse(state, outcome.refusal)
    return _refuse(state, operation, outcome.refusal) if outcome.refusal else answer


async def _achecks(
    check: Callable[..., Awaitable[Answer]], operation: Operation, request: HttpRequest
) -> Answer:
    with _checking(request) as state:
        answer = await check(operation, request)
    if not state or (bindings := _due(state, operation, answer)) is None:
        return answer
    runtime = await aready_runtime()
    caller = RequestCaller(runtime.addressing, request)
    outcome = await adecide(runtime, caller, bindings, earlier=state.outcome)
    state.add(outcome)
    if outcome.refusal and lifecycle.is_for_denied_view(outcome.refusal, runtime.config):
        return await lifecycle.arefuse(state, outcome.refusal)
    return _refuse(state, operation, outcome.refusal) if outcome.refusal else answer


@contextmanager
def _serving(request: HttpRequest, view: compat.Wrapper, kwargs: dict[str, Any]) -> Iterator[None]:
    compat.complete_mock(request, view, kwargs)
    try:
        yield
    finally:
        if state := state_of(request):
            state.stage = ""


@contextmanager
def _checking(request: HttpRequest) -> Iterator[RequestState | None]:
    if (state := open_state(request)) is None:
        yield None
        return
    state.stage = "checks"
    try:
        yield state
    finally:
        state.stage = "operation"


def _due(state: RequestState, operation: Operation, answer: Answer) -> tuple[Binding, ...] | None:
    """What the middleware and our throttles have deferred, and what the decorators apply."""
    if state.throttled:
        return None
    if answer is not None:
        # Authentication has failed, so the request counts by address. A plan is for customers.
        find = state.runtime.loader.snapshot.policy
        found = [(each, find(each.policy)) for each in state.take_deferred()]
        return tuple(each for each, policy in found if policy and not policy.plan) or None
    if stack := outermost_stack(compat.function_of(operation)):
        state.applied_early = stack.bindings
        return (*state.take_deferred(), *stack.bindings)
    return None if state.deferred is None else state.take_deferred()


def _refuse(state: RequestState, operation: Operation, refusal: Violation) -> HttpResponseBase:
    state.refusal_response = operation.api.on_exception(state.request, _exception(refusal))
    return state.refusal_response


def _exception(refusal: Violation) -> HttpError:
    status, error = responses.status_of(refusal), HttpError(503, _("Service unavailable"))
    if status == 429:
        error = Throttled(retry_after(refusal.decision.retry_after))
    elif status != 503:
        error = AuthorizationError() if status == 403 else HttpError(400, _("Bad request"))
    error.message = refusal.message or error.message
    return error


def _on_exception(
    handle: Callable[..., HttpResponseBase], api: NinjaAPI, request: HttpRequest, error: Exception
) -> HttpResponseBase:
    """A RateLimited is answered as a throttle's refusal is, through the project's handler."""
    if isinstance(error, lifecycle.Answered):
        return error.response
    if not isinstance(error, RateLimited | Throttled):
        return handle(api, request, error)
    state = state_of(request) or RequestState(current_runtime(), request)
    if isinstance(error, RateLimited):
        theirs = _exception(state.add_raised(error))
        error = error if compat.has_handler(api, RateLimited) else theirs
    state.throttled, state.refusal_response = True, handle(api, request, error)
    if state is not state_of(request):
        lifecycle.add_headers(state, state.refusal_response)
    return state.refusal_response


def _operation_details(
    describe: Callable[..., dict[str, Any]], schema: OpenAPISchema, operation: Operation
) -> dict[str, Any]:
    details, known = describe(schema, operation), vars(schema)
    if "throttlekit_routes" not in known:
        known["throttlekit_routes"] = {
            each: route for route in routes() for each in compat.operations_of(route.view)
        }
    route, snapshot = known["throttlekit_routes"].get(operation), current_runtime().loader.snapshot
    routed = snapshot.router.at(route.path, route.name) if route else ()
    if openapi.may_refuse(snapshot, [*routed, *on_operation(operation)], operation.methods):
        openapi.describe(details["responses"], 429)
    return details
