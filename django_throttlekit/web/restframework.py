"""Applying policies inside a DRF view, where the user is known and a refusal is an exception."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from django.http.response import HttpResponseBase
from django.template.response import SimpleTemplateResponse
from django.utils.translation import gettext_lazy as _
from rest_framework import exceptions
from rest_framework.request import Request

from django_throttlekit.compat.http import on_close
from django_throttlekit.compat.restframework import plain_request
from django_throttlekit.compat.wrapping import wrap_on_class, wrap_on_instance
from django_throttlekit.core.types import Op
from django_throttlekit.engine.outcome import Outcome, RateLimited, Violation
from django_throttlekit.engine.pipeline import decide
from django_throttlekit.policies.addresses import ClientAddress
from django_throttlekit.policies.binding import Binding
from django_throttlekit.runtime.lifetime import current_runtime, ready_runtime
from django_throttlekit.web import lifecycle, responses, settlement, waits
from django_throttlekit.web.callers import RequestCaller
from django_throttlekit.web.headers import retry_after
from django_throttlekit.web.state import RequestState, enter, state_of

if TYPE_CHECKING:  # DRF imports throttle classes, and so this module, while it defines APIView
    from rest_framework.views import APIView

_REFUSED = "_throttlekit_refused"  # set on a view whose throttles have refused


class StoreUnavailable(exceptions.APIException):
    status_code = 503
    default_detail = _("Service unavailable")
    default_code = "store_unavailable"


def apply(
    request: Request,
    view: "APIView",
    bindings: Sequence[Binding],
    client: ClientAddress | None = None,
    subjects: Mapping[Binding, Sequence[str]] | None = None,
) -> Violation | None:
    """Decide on `bindings` and on what was deferred. Gives a 429, and raises any other refusal."""
    runtime = ready_runtime()
    state, opened = enter(runtime, plain_request(request))
    dispatching = hasattr(view, "headers")  # and not a throttle that is being called by hand
    if opened and dispatching:  # DRF gives a throttle no sight of the response
        wrap_on_instance(view, "finalize_response", partial(_finalize, state))
        wrap_on_instance(view, "raise_uncaught_exception", partial(_crash, state))
    # DRF runs every throttle even after one has denied, and those must spend nothing.
    op = Op.REFUSE if hasattr(view, _REFUSED) else Op.HIT
    caller = RequestCaller(
        runtime.addressing, request, settles=dispatching or not opened, client=client
    )
    caller.subjects = subjects or {}
    outcome = decide(runtime, caller, (*state.take_deferred(), *bindings), op, state.outcome)
    state.add(outcome)
    if opened and not dispatching:
        state.closed = state.judged = True
        settlement.settle(state, None)
    elif state.reservations:
        expect_rate_limited()
        settlement.at_request_end(state)  # an async view that is cancelled is never finalized
    if (refusal := outcome.refusal) is None:
        return None
    if dispatching:
        setattr(view, _REFUSED, True)
        wrap_on_instance(view, "handle_exception", partial(_answer, state, refusal))
    if responses.status_of(refusal) != 429:
        raise _exception(refusal, outcome)
    return refusal


def enforce(request: Request, view: "APIView", bindings: Sequence[Binding]) -> None:
    if refusal := apply(request, view, bindings):
        view.throttled(request, retry_after(refusal.decision.retry_after))  # type: ignore[arg-type]


def expect_deferred(view_class: type) -> None:
    """Make sure that a view applies what is deferred to it, even with no throttle of ours."""
    wrap_on_class(view_class, "check_throttles", _check_throttles)


def expect_rate_limited() -> None:
    from rest_framework.views import APIView

    wrap_on_class(APIView, "handle_exception", _handle_exception)


def _check_throttles(check: Callable[..., None], view: "APIView", request: Request) -> None:
    check(view, request)
    if (state := state_of(request)) and state.deferred is not None:
        enforce(request, view, ())


def _handle_exception(
    handle: Callable[..., HttpResponseBase], view: "APIView", error: Exception
) -> HttpResponseBase:
    """A RateLimited is answered as a throttle's refusal is, through the project's handler."""
    if not isinstance(error, RateLimited | exceptions.Throttled):
        return handle(view, error)
    state, opened = enter(current_runtime(), plain_request(view.request))
    if opened:
        wrap_on_instance(view, "finalize_response", partial(_finalize, state))
    theirs: Exception = error
    if isinstance(error, RateLimited):
        theirs = _exception(state.add_raised(error), error.outcome)
    state.throttled, state.refusal_response = True, handle(view, theirs)
    return state.refusal_response


def _exception(refusal: Violation, outcome: Outcome) -> exceptions.APIException:
    status, detail = responses.status_of(refusal), _detail(refusal, outcome)
    if status == 429:
        return _reworded(exceptions.Throttled(retry_after(refusal.decision.retry_after)), detail)
    if refusal.kind == "shed":
        return StoreUnavailable(detail or None, "overloaded")
    if status == 503:
        return StoreUnavailable()
    return exceptions.PermissionDenied() if status == 403 else exceptions.ParseError()


def _detail(refusal: Violation, outcome: Outcome) -> str:
    """The policy's message or, of several limits, which one refused. Blank for DRF's own words."""
    seconds, applied = refusal.decision.retry_after, refusal.applied
    shows_numbers = applied and applied.policy.parsed["headers"]
    is_one_of_several = refusal.over and len(outcome.shown) > 1
    if refusal.message or not (is_one_of_several and seconds and shows_numbers):
        return refusal.message
    limit = refusal.over[0].charge.limit
    rate = _("%d at once") % limit.quota if limit.slots else limit.rate
    sentence = _('Request was throttled by the limit "%(name)s" (%(rate)s). Try again in %(wait)s.')
    return sentence % {"name": limit.label, "rate": rate, "wait": waits.length(seconds)}


def _reworded(error: exceptions.Throttled, detail: str) -> exceptions.Throttled:
    """Replace DRF's usual words, but not those that a view's `throttled()` has chosen."""
    if detail and str(error.detail).startswith(str(exceptions.Throttled.default_detail)):
        error.detail = exceptions.ErrorDetail(detail, error.default_code)
    return error


def _answer(
    state: RequestState,
    refusal: Violation,
    handle: Callable[[Exception], HttpResponseBase],
    error: Exception,
) -> HttpResponseBase:
    if lifecycle.is_for_denied_view(refusal, state.runtime.config):
        try:
            return lifecycle.refuse(state, refusal)
        except Exception as raised:  # DENIED_VIEW may raise for the project's exception handler
            error = raised
    elif isinstance(error, exceptions.Throttled):
        _reworded(error, _detail(refusal, state.outcome))
    state.refusal_response = handle(error)
    return state.refusal_response


def _finalize(
    state: RequestState, finalize: Callable[..., HttpResponseBase], *args: object, **kwargs: object
) -> HttpResponseBase:
    response = finalize(*args, **kwargs)
    if not (state.reservations and _on_event_loop()):
        lifecycle.close(state, response)
    # An async view finalizes on the event loop, which a store call must not block.
    elif isinstance(response, SimpleTemplateResponse) and not response.is_rendered:
        response.add_post_render_callback(partial(lifecycle.close, state))
    else:
        lifecycle.add_headers(state, response)
        on_close(response, partial(lifecycle.close, state, response))
    return response


def _crash(
    state: RequestState, reraise: Callable[[Exception], NoReturn], error: Exception
) -> NoReturn:
    state.raised = error
    if not lifecycle.is_left_to_middleware(state, None):
        state.closed = True
        if not _on_event_loop():  # else Django's signal of the crash settles it
            lifecycle.close(state, None)
    reraise(error)


def _on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
