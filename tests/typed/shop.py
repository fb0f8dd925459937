"""A small project for mypy, which `dev.py lint` checks.

Each wrong call has an ignore comment for the error that it must give. Strict mypy reports an
ignore comment that is not needed, so a wrong call that is accepted fails the check too.
"""

from datetime import date
from typing import assert_type

from django.http import HttpRequest, HttpResponse
from django.views import View

from django_throttlekit import (
    Decision,
    Plan,
    Policy,
    RateLimited,
    Usage,
    decision_for,
    limiter,
    ratelimit,
)

MAIL = Policy("mail", "3/h", key=["ip", "post:email"], penalty=["1min", "1h"], paths=["/mail/"])


def plan_of(customer: object) -> Plan:
    return Plan(
        "600/min, 500000/month",
        renews=date(2027, 1, 7),
        zone="Asia/Tokyo",
        overage=500,
        concurrency=10,
    )


@ratelimit("5/min", key="user", method=ratelimit.UNSAFE, algorithm="token_bucket", burst=9)
def order(request: HttpRequest, pk: int) -> HttpResponse:
    assert_type(decision_for(request), Decision)
    return HttpResponse(decision_for(request).remaining)


@ratelimit(plan=plan_of, key="user", notify_at=[0.8, 1])
async def answer(request: HttpRequest) -> HttpResponse:
    async with limiter.areserve(MAIL, request, cost=500) as reservation:
        await reservation.asettle(420)
    return HttpResponse()


@ratelimit(policy=MAIL, cost=2)
class Page(View):
    pass


def right(request: HttpRequest) -> None:
    assert_type(order(request, 7), HttpResponse)
    assert_type(limiter.usage("api", request), list[Usage])
    assert_type(limiter.grant("api", request, 5, reference="inv-7", lasting=True), bool)
    assert_type(limiter.revoke("api", request, "inv-7"), int)
    Page.as_view()
    try:
        with limiter.reserve("partner", timeout=30) as reservation:
            reservation.settle(3)
    except RateLimited as error:
        assert_type(error.decision.retry_after, float | None)


def wrong(request: HttpRequest) -> None:
    ratelimit(3.5)  # type: ignore[arg-type]
    ratelimit("5/min", kye="ip")  # type: ignore[call-arg]
    ratelimit(concurrency="many")  # type: ignore[arg-type]
    ratelimit("5/min", algorithm="leaky")  # type: ignore[arg-type]
    ratelimit("5/min", paths=["/*"])  # type: ignore[call-arg]
    Policy("p", "5/min", on_store_error="ignore")  # type: ignore[arg-type]
    Plan("5/min", renews="monthly")  # type: ignore[arg-type]
    order(request, "seven")  # type: ignore[arg-type]
    limiter.hit(MAIL, request, cost=1.5)  # type: ignore[arg-type]
    limiter.reserve(MAIL).settle("all")  # type: ignore[arg-type]
    decision_for(request).remaining = 0  # type: ignore[misc]
