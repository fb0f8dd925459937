"""Only what was served is billed, and nothing is served for less than it costs."""

from uuid import uuid4

import pytest
from asgiref.sync import async_to_sync
from django.http import HttpResponse
from django.template.response import SimpleTemplateResponse
from django.test import AsyncClient, Client
from django.urls import path
from ninja import NinjaAPI

from django_throttlekit import Policy, RateLimited, drf, limiter, ratelimit
from django_throttlekit import ninja as throttles
from django_throttlekit.models import Denial, QuotaUsage
from tests.project.views import Api, ok

pytestmark = pytest.mark.django_db
MONTH, NEVER = Policy("month", "100/month", concurrency=1), Policy("never", "0/h")


def billed():
    return sum(row.used for row in QuotaUsage.objects.all())


def crash(request):
    raise RuntimeError


@pytest.mark.parametrize(
    "view",
    [
        crash,
        lambda request: HttpResponse(status=503),
        lambda request: SimpleTemplateResponse("none"),
    ],
)
@pytest.mark.parametrize(
    ("options", "bill"),
    [
        ({"plan": lambda who: "9/min, 100/month"}, 0),
        ({"plan": lambda who: "9/min, 100/month", "count_if": "5xx"}, 5),
        ({"rate": "9/min, 100/month"}, 5),
    ],
)
def test_under_a_plan_a_server_error_is_free(configure, mount, view, options, bill):
    configure(api={"key": "global", "paths": "/*", **options})
    mount(view=view)
    client = Client(raise_request_exception=False)
    assert all(client.get("/view/").status_code >= 500 for _ in range(5))
    assert ([each.used for each in limiter.usage("api")], billed()) == ([5, bill], bill)


@pytest.mark.parametrize("more", [{}, {"concurrency": 1}])
def test_a_stream_of_ninjas_is_charged_once(configure, mount, more):
    streaming = pytest.importorskip("ninja.streaming", reason="Ninja streams from 1.6 on.")
    api = NinjaAPI(urls_namespace=uuid4().hex)

    @api.get("/", response=streaming.JSONL[int])
    @ratelimit("100/month", **more)
    async def stream(request):
        yield 7

    @async_to_sync
    async def read():
        return [part async for part in (await AsyncClient().get("/n/")).streaming_content]

    mount(path("n/", api.urls))
    assert ([read(), read()], billed()) == ([[b"7\n"]] * 2, 2)


def test_a_block_that_another_limit_refuses_gives_its_quota_back(configure):
    @async_to_sync
    async def refused_inside():
        async with limiter.areserve(MONTH, "a", 7):
            await limiter.areserve(NEVER, "a")

    with pytest.raises(RateLimited), limiter.reserve(MONTH, "a", 5):
        limiter.reserve(NEVER, "a")
    with pytest.raises(RateLimited):
        refused_inside()
    with pytest.raises(RateLimited), limiter.reserve(MONTH, "a", 5) as reservation:
        reservation.settle(3)
        limiter.reserve(NEVER, "a")
    with pytest.raises(KeyError), limiter.reserve(MONTH, "a", 1):
        raise KeyError
    assert (limiter.usage(MONTH, "a")[0].used, billed()) == (4, 4)


@pytest.mark.parametrize("rate", ["100/month", "100/h"])
def test_a_reservation_of_nothing_needs_room(configure, mount, client, clock, rate):
    policy = Policy("p", rate, key="global", concurrency=1)
    with limiter.reserve(policy, cost=0) as reservation:
        reservation.settle(100)
    with pytest.raises(RateLimited) as refused:
        limiter.reserve(policy, cost=0)
    mount(free=ratelimit(policy, cost=0)(ok))
    assert limiter.hit(policy, cost=0) and limiter.peek(policy, cost=0)
    assert client.get("/free/").status_code == 200
    clock.advance(refused.value.decision.retry_after)
    assert limiter.reserve(policy, cost=0).decision


def by_query(request):
    return 100 // int(request.GET["n"])


@pytest.mark.parametrize("at", ["/view/", "/drf/", "/ninja/"])
@pytest.mark.parametrize(
    ("query", "status"), [("n=9e2", 400), ("", 400), ("n=-1", 400), ("n=0", 503)]
)
def test_a_cost_that_cannot_be_told_refuses_the_request(configure, mount, web, at, query, status):
    policy = Policy("dear", "1000/month", cost=by_query)
    api = NinjaAPI(throttle=throttles.PolicyThrottle(policy), urls_namespace=uuid4().hex)
    api.get("/")(lambda request: {})
    in_drf = Api.as_view(throttle_classes=[drf.PolicyThrottle.using(policy)])
    mount(path("ninja/", api.urls), view=ratelimit(policy)(ok), drf=in_drf)
    assert (web.get(f"{at}?{query}").status_code, web.get(f"{at}?n=2").status_code) == (status, 200)
    assert (billed(), Denial.objects.get().policy) == (50, "dear")


@pytest.mark.parametrize("more", [{"dry_run": True}, {"tiers": {"anonymous": None}}])
def test_it_refuses_nothing_where_no_limit_is_enforced(configure, client, more):
    configure(dear={"rate": "9/h", "paths": "/ok/", "cost": by_query, **more})
    assert client.get("/ok/").status_code == 200
