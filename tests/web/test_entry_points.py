"""One table of cases, through every entry point."""

import uuid
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.test import Client
from django.urls import path
from ninja import NinjaAPI

from django_throttlekit import channels, drf, limiter, ninja, ratelimit
from django_throttlekit.core.clock import moment
from django_throttlekit.models import Denial, Override
from django_throttlekit.web.headers import NAMES
from tests.project.views import Api, aok, ok

pytestmark = pytest.mark.django_db
ONE, TWO = "192.0.2.1", "192.0.2.2"


def on_ninja(view, **options):
    api = NinjaAPI(urls_namespace=uuid.uuid4().hex)
    api.get("/a/", **options)(view)
    return path("", api.urls)


def returning(request):
    return {}


async def areturning(request):
    return {}


def reserving(request):
    with limiter.reserve("p", request):
        return ok(request)


URLS = {
    "middleware": lambda: path("a/", ok),
    "decorator": lambda: path("a/", ratelimit(policy="p")(ok)),
    "async decorator": lambda: path("a/", ratelimit(policy="p")(aok)),
    "drf": lambda: path("a/", Api.as_view(throttle_classes=[drf.PolicyThrottle.using("p")])),
    "ninja": lambda: on_ninja(returning, throttle=ninja.PolicyThrottle("p")),
    "async ninja": lambda: on_ninja(areturning, throttle=ninja.PolicyThrottle("p")),
    "ninja decorator": lambda: on_ninja(ratelimit(policy="p")(returning)),
    "limiter": lambda: path("a/", reserving),
}


def over_http(ip, key):
    response = Client().get("/a/", REMOTE_ADDR=ip, headers={"X-Key": key})
    return response.status_code, response.headers


@async_to_sync
async def over_websocket(ip, key):
    sent = []

    async def accept(scope, receive, send):
        await send({"type": "websocket.accept"})

    async def receive():
        return {"type": "websocket.connect"}

    async def send(message):
        sent.append(message)

    scope = {
        "type": "websocket",
        "path": "/a/",
        "client": (ip, 1),
        "headers": [(b"x-key", key.encode())],
        "extensions": {"websocket.http.response": {}},
    }
    await channels.RateLimitMiddleware(accept, connect="p")(scope, receive, send)
    named = {name.lower(): name for name in (*NAMES, "Retry-After")}
    headers = {named.get(name.decode()): value.decode() for name, value in sent[0]["headers"]}
    return sent[0].get("status", 200), headers


# A case is a policy, an override, the requests and the audit. Each request is the seconds since
# the last, the address and the key, and then the status, `RateLimit` and `Retry-After`.
CASES = {
    "a window": (
        {"rate": "2/min"},
        None,
        [
            (0, ONE, "", 200, '"p";r=1;t=60', None),
            (10, ONE, "", 200, '"p";r=0;t=50', None),
            (10, ONE, "", 429, '"p";r=0;t=40', "40"),
            (0, TWO, "", 200, '"p";r=1;t=60', None),
            (40, ONE, "", 200, '"p";r=0;t=10', None),
        ],
        [(f"ip:{ONE}", "denied", "2/min", 1)],
    ),
    "a quota beside a window, at a cost": (
        {"rate": "9/min, 3/month", "cost": 2},
        None,
        [
            (0, ONE, "", 200, '"p-min";r=7;t=60, "p-month";r=1;t=1440000', None),
            (0, ONE, "", 429, '"p-min";r=7;t=60, "p-month";r=1;t=1440000', "1440000"),
        ],
        [(f"ip:{ONE}", "denied", "3/month", 1)],
    ),
    "a penalty, by a header": (
        {"rate": "1/s", "penalty": "1h", "key": ["ip/24", "header:X-Key"]},
        None,
        [
            (0, ONE, "", 200, '"p";r=0;t=1', None),
            (0, ONE, "k", 200, '"p";r=0;t=1', None),
            (0, TWO, "k", 429, '"p";r=0;t=3600', "3600"),
            (5, TWO, "k", 429, '"p";r=0;t=3595', "3595"),
        ],
        [("ip:192.0.2.0/24+key:", "denied", "1/s", 2)],
    ),
    "a slot": (
        {"concurrency": 1},
        None,
        [(0, ONE, "", 200, '"p-concurrent";r=0;t=1', None)] * 2,
        [],
    ),
    "a dry run": (
        {"rate": "0/min", "dry_run": True},
        None,
        [(0, ONE, "", 200, None, None)],
        [(f"ip:{ONE}", "dry_run", "0/min", 1)],
    ),
    "a block with an end": (
        {"rate": "1/min"},
        {"action": "block", "seconds": 90},
        [(0, ONE, "", 429, None, "90"), (90, ONE, "", 200, '"p";r=0;t=60', None)],
        [(f"ip:{ONE}", "blocked", "", 1)],
    ),
    "a block": (
        {"rate": "1/min"},
        {"action": "block"},
        [(0, ONE, "", 403, None, None)],
        [(f"ip:{ONE}", "blocked", "", 1)],
    ),
    "another rate": (
        {"rate": "0/min"},
        {"action": "rate", "rate": "5/min"},
        [(0, ONE, "", 200, '"p";r=4;t=60', None)],
        [],
    ),
    "a plan that fails": (
        {"plan": lambda address: 1 / 0},
        None,
        [(0, ONE, "", 503, None, "1")],
        [(f"ip:{ONE}", "unavailable", "", 1)],
    ),
}


@pytest.mark.parametrize("entry", [*URLS, "channels"])
@pytest.mark.parametrize("case", CASES)
def test_every_entry_point_gives_the_same_decisions_headers_and_audit(
    configure, mount, clock, entry, case
):
    policy, override, requests, audit = CASES[case]
    configure(p={**policy, "paths": "/a/" if entry == "middleware" else None})
    if entry in URLS:
        mount(URLS[entry]())
    if override:
        fields = dict(override)
        seconds = fields.pop("seconds", None)
        end = seconds and moment(clock.ms) + timedelta(seconds=seconds)
        Override.objects.create(subject=f"ip:{ONE}", policy="p", expires_at=end, **fields)
    for pause, ip, key, status, state, wait in requests:
        clock.advance(pause)
        found, headers = (over_http if entry in URLS else over_websocket)(ip, key)
        if entry == "limiter" and status == 200:  # a view that reserves gets no headers for it
            state = None
        assert (found, headers.get("RateLimit"), headers.get("Retry-After")) == (
            status,
            state,
            wait,
        )
    rows = Denial.objects.order_by("pk").values_list("subject", "outcome", "rate", "count")
    assert [(subject[:20], *rest) for subject, *rest in rows] == audit
