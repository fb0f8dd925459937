"""A request's way in and out. The outermost entry point opens its visit, and closes it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.contrib.auth.signals import user_login_failed
from django.core.exceptions import PermissionDenied
from django.dispatch import receiver
from django.http import Http404, HttpResponse

from django_throttlekit import engine
from django_throttlekit.core.decision import UNLIMITED
from django_throttlekit.core.types import Charge
from django_throttlekit.leases import Hold
from django_throttlekit.policies.policy import Policy, Use
from django_throttlekit.runtime import Runtime
from django_throttlekit.stores.breaker import Breaker
from django_throttlekit.visit import Visit, watching_login
from django_throttlekit.web import headers, responses

VISIT = "_throttlekit"


def enter(request: Any) -> tuple[Visit, bool]:
    """The request's visit, and whether the caller opened it."""
    known = request.__dict__
    if visit := known.get(VISIT):
        visit.request = request
        return visit, False
    visit = known[VISIT] = Visit(request, True)
    return visit, True


def publish(request: Any, visit: Visit) -> None:
    request.ratelimit = visit.decision if visit.decision is not None else UNLIMITED
    request.limited = visit.flagged is not None or visit.refusal is not None


def serve(
    live: Runtime, request: Any, uses: Sequence[Use], drf: Any, view: Callable[[], Any]
) -> Any:
    """Apply `uses` around `view`. `drf` is its class, if it is a DRF view."""
    visit, opened = enter(request)
    response = None
    try:
        visit.before_drf = drf
        refusal = engine.decide(live, visit, uses)
        _admit(request, visit)
        response = (
            responses.refuse(request, refusal, live.config.denied_view) if refusal else view()
        )
    except Exception as error:
        visit.raised = error
        raise
    finally:
        if opened:
            close(live, request, visit, response)
    return response


async def aserve(
    live: Runtime, request: Any, uses: Sequence[Use], drf: Any, view: Callable[[], Awaitable[Any]]
) -> Any:
    visit, opened = enter(request)
    response = None
    try:
        visit.before_drf = drf
        refusal = await engine.adecide(live, visit, uses)
        _admit(request, visit)
        response = await (
            responses.arefuse(request, refusal, live.config.denied_view) if refusal else view()
        )
    except Exception as error:
        visit.raised = error
        raise
    finally:
        if opened:
            _dress(live, request, visit, response)
            if visit.holds:
                asks = any(hold.policy.hooks for hold in visit.holds)
                due = (
                    await sync_to_async(_due)(live, visit, response)
                    if asks
                    else _due(live, visit, response)
                )
                await _agive_back(live, due)
    return response


def close(live: Runtime, request: Any, visit: Visit, response: Any) -> None:
    _dress(live, request, visit, response)
    if visit.holds:
        _give_back(live, _due(live, visit, response))


def _admit(request: Any, visit: Visit) -> None:
    publish(request, visit)
    if visit.handed and visit.before_drf:
        from django_throttlekit.web.restframework import expect_handed

        expect_handed(visit.before_drf)
    visit.before_drf = None


def _dress(live: Runtime, request: Any, visit: Visit, response: Any) -> None:
    # Dropped, so that a request object that a test sends again is counted again.
    request.__dict__.pop(VISIT, None)
    if visit.decision is not None and hasattr(response, "headers"):
        if visit.refusal:
            responses.mark(response, visit.refusal)
        headers.add(response, visit, live.config.headers)


def _due(live: Runtime, visit: Visit, response: Any) -> list[Hold]:
    """What to give back now. The slots of a streamed response are left for its end."""
    slots = [hold for hold in visit.holds if hold.slot]
    policies = {hold.policy for hold in visit.holds if not hold.slot}
    free = {policy for policy in policies if not _counts(policy, visit, response)}
    refunds = [hold for hold in visit.holds if not hold.slot and hold.policy in free]
    if not (slots and getattr(response, "streaming", False)):
        return refunds + slots
    response._resource_closers.append(partial(_give_back, live, slots))
    if response.is_async:  # Django 5.2 does not close a response whose client has gone
        response.streaming_content = _holding(response.streaming_content, live, slots)
    return refunds


async def _holding(
    content: AsyncIterator[bytes], live: Runtime, slots: list[Hold]
) -> AsyncIterator[bytes]:
    try:
        async for part in content:
            yield part
    finally:
        await _agive_back(live, slots)


def _counts(policy: Policy, visit: Visit, response: Any) -> bool:
    assert policy.count_if
    statuses, on_failed_login, hook = policy.count_if
    # These two are how a view answers 404 and 403. Any other exception counts.
    if isinstance(visit.raised, Http404 | PermissionDenied):
        response = response or HttpResponse(
            status=404 if isinstance(visit.raised, Http404) else 403
        )
    elif visit.raised or response is None:
        return True
    if hook:
        return hook.ask(policy.name, response, bool, True)
    return response.status_code in statuses or (on_failed_login and visit.login_failed)


def _by_store(holds: list[Hold]) -> dict[Breaker, list[Charge]]:
    charges: dict[Breaker, list[Charge]] = {}
    for hold in holds:
        if charge := hold.take():
            charges.setdefault(hold.source, []).append(charge)
    return charges


def _give_back(live: Runtime, holds: list[Hold]) -> None:
    for source, charges in _by_store(holds).items():
        live.stores.refund(source, charges)


async def _agive_back(live: Runtime, holds: list[Hold]) -> None:
    for source, charges in _by_store(holds).items():
        # Shielded, because a client that disconnects now would cancel the refund.
        await asyncio.shield(live.stores.arefund(source, charges))


@receiver(user_login_failed)
def _on_login_failed(request: Any = None, **kwargs: Any) -> None:
    if visit := getattr(request, VISIT, None) or watching_login.get():
        visit.login_failed = True
