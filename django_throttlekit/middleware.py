"""Applies the policies that name `paths` or `views`, and the blocks that hold everywhere."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest
from django.http.response import HttpResponseBase

from django_throttlekit.core.cancellation import shielded
from django_throttlekit.core.decision import UNLIMITED
from django_throttlekit.engine.outcome import RateLimited
from django_throttlekit.policies.binding import Binding
from django_throttlekit.runtime.lifetime import aready_runtime, current_runtime, ready_runtime
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.web import current_request, lifecycle, urls
from django_throttlekit.web.frameworks import expect_rate_limited, handover_to
from django_throttlekit.web.state import enter, open_state, publish, state_of


class RateLimitMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        current_runtime().at_start_up()
        next(urls.routes(), None)  # loads the URLconf, and so the frameworks that it uses
        expect_rate_limited()
        self.get_response = get_response
        self._async = iscoroutinefunction(get_response)
        if self._async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> HttpResponseBase | Awaitable[HttpResponseBase]:
        if self._async:
            return self._acall(request)
        token = current_request.current.set(request)
        try:
            return current_request.finish(request, self._serve(request))
        finally:
            current_request.current.reset(token)

    async def _acall(self, request: HttpRequest) -> HttpResponseBase:
        token = current_request.current.set(request)
        try:
            return current_request.finish(request, await self._aserve(request))
        finally:
            current_request.current.reset(token)

    def _serve(self, request: HttpRequest) -> HttpResponseBase:
        runtime = ready_runtime()
        work, response = _work(runtime, request), None
        try:
            if work:
                view = partial(self.get_response, request)
                response = lifecycle.serve(runtime, request, work.bindings, view, work.handover)
            else:
                response = self.get_response(request)
        finally:
            if state := open_state(request):  # an inner entry point's, whose view raised
                lifecycle.close(state, response)
        return response

    async def _aserve(self, request: HttpRequest) -> HttpResponseBase:
        runtime = await aready_runtime()
        work, response = _work(runtime, request), None
        try:
            if work:
                view = partial(self._aview, request)
                response = await lifecycle.aserve(
                    runtime, request, work.bindings, view, work.handover
                )
            else:
                response = await self.get_response(request)
        finally:
            if state := open_state(request):
                await lifecycle.aclose(state, response)
        return response

    async def _aview(self, request: HttpRequest) -> HttpResponseBase:
        """Run the view. A sync one goes on after a disconnect, and `count_if` needs its answer."""
        match, state = urls.resolved(request), state_of(request)
        if not (match and state) or iscoroutinefunction(match.func):
            return cast(HttpResponseBase, await self.get_response(request))
        context = contextvars.copy_context()
        task = asyncio.create_task(self.get_response(request), context=context)
        try:
            return cast(HttpResponseBase, await shielded(task, partial(lifecycle.aclose, state)))
        finally:
            for variable, value in context.items():  # such as a language that the view activated
                variable.set(value)

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponseBase | None:
        if isinstance(error, RateLimited):
            state, _ = enter(current_runtime(), request)
            return lifecycle.refuse(state, state.add_raised(error))
        if known := state_of(request):
            known.raised = error  # Django makes a response of it before `serve` could see it
        return None


class _Work(NamedTuple):
    bindings: Sequence[Binding]  # the policies that match
    handover: lifecycle.Handover | None  # the way to defer them, if that may be needed


def _work(runtime: Runtime, request: HttpRequest) -> _Work | None:
    known, snapshot = request.__dict__, runtime.loader.snapshot
    publish(request, UNLIMITED, limited=False)
    if not runtime.config.enabled:
        return None
    bindings = urls.bindings_at(snapshot.router, request.path_info, known.get("urlconf"))
    if not (compiled := snapshot.compiled(bindings)).has_work:
        return None
    match = urls.resolved(request) if compiled.reads_request else None
    return _Work(bindings, handover_to(match.func) if match else None)
