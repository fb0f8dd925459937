from __future__ import annotations  # ninja must find the schema below through our wrappers

import asyncio
import sys
import uuid

import ninja
import pytest
from django.contrib.auth.models import Group, User
from django.http import HttpResponse
from django.urls import path, resolve
from ninja import NinjaAPI, Schema
from ninja.decorators import decorate_view
from ninja.security import HttpBearer
from ninja.testing import TestClient as NinjaClient
from ninja.throttling import BaseThrottle
from rest_framework.authtoken.models import Token

from django_throttlekit import Policy, RateLimited, limiter, ratelimit
from django_throttlekit.errors import ConfigError
from django_throttlekit.models import Override
from django_throttlekit.ninja import PolicyThrottle
from django_throttlekit.policies import inventory
from django_throttlekit.stores.memory import MemoryStore
from tests.support import left, statuses

ADA, BEN = ({"Authorization": f"Bearer {name}"} for name in ("ada", "ben"))
Status = getattr(ninja, "Status", lambda *pair: pair)  # before ninja 1.6, a tuple
pytestmark = pytest.mark.django_db


class Bearer(HttpBearer):
    """It makes no query, since an older ninja calls it on the event loop."""

    def __init__(self, users):
        super().__init__()
        self.users = {user.username: user for user in users}

    def authenticate(self, request, token):
        return self.users.get(token)


class Order(Schema):
    title: str


@pytest.fixture(autouse=True)
def members():
    return [User.objects.create(username=name) for name in ("ada", "ben")]


@pytest.fixture(params=["with middleware", "alone"])
def either_way(request):
    if request.param == "alone":
        request.getfixturevalue("no_middleware")


@pytest.fixture
def api(members):
    return NinjaAPI(auth=Bearer(members), urls_namespace=uuid.uuid4().hex)


@pytest.fixture(params=["sync", "async"])
def operation(request):
    def sync(request, status: int = 200):
        return Status(status, {"ok": True})

    async def asynchronous(request, status: int = 200):
        return sync(request, status)

    return sync if request.param == "sync" else asynchronous


@pytest.fixture
def serve(api, mount):
    return lambda: mount(path("n/", api.urls))


ANY = {200: dict, 401: dict}
WAYS = {
    "throttle": lambda api, op: api.get("/a", response=ANY, throttle=PolicyThrottle("p"))(op),
    "decorator": lambda api, op: api.get("/a", response=ANY)(ratelimit(policy="p")(op)),
    "above": lambda api, op: ratelimit(policy="p")(api.get("/a", response=ANY)(op)),
    "decorate_view": lambda api, op: api.get("/a", response=ANY)(
        decorate_view(ratelimit(policy="p"))(op)
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_bearer_has_a_counter_and_every_answer_has_headers(
    either_way, configure, api, serve, web, operation, way
):
    configure(p={"rate": "1/min", "key": "user", "count_if": [401], "concurrency": 1})
    WAYS[way](api, operation)
    serve()
    assert statuses(web, "/n/a", 2, headers=ADA) == [200, 200]
    for headers in ADA, BEN:
        assert left(web.get("/n/a?status=401", headers=headers)) == 0
        denied = web.get("/n/a", headers=headers)
        assert (denied.status_code, denied["Retry-After"], left(denied)) == (429, "60", 0)
        assert denied.json() == {"detail": "Too many requests."}


def test_the_middleware_waits_for_the_bearer_and_gives_them_their_tier(
    configure, api, serve, web, operation
):
    tiers = {"tiers": {"ada": "9/min"}, "paths": "/n/*"}
    configure(p={"rate": "1/min", "key": "user", **tiers}, TIER=lambda r: r.user.username)
    api.get("/a")(operation)
    serve()
    assert [left(web.get("/n/a", headers=headers)) for headers in (ADA, BEN)] == [8, 0]


def test_a_key_callable_can_read_what_authenticated(configure, api, serve, web, operation):
    configure(p={"rate": "9/min", "key": lambda request: request.auth, "paths": "/n/*"})
    api.get("/a")(operation)
    serve()
    assert [left(web.get("/n/a", headers=headers)) for headers in (ADA, BEN)] == [8, 8]


def test_a_blocked_bearer_is_refused_where_no_policy_applies(api, serve, web, operation, members):
    Override.objects.create(action="block", subject=f"user:{members[0].pk}")
    api.get("/a")(operation)
    serve()
    assert [web.get("/n/a", headers=headers).status_code for headers in (ADA, BEN)] == [403, 200]


def test_throttles_and_decorators_are_one_store_call_off_the_loop(
    api, serve, web, operation, monkeypatch
):
    throttles = [PolicyThrottle(Policy("one", "9/h"), Policy("two", "9/day"))]
    api.get("/a", throttle=throttles)(ratelimit("9/min")(operation))
    serve()
    calls, run = [], MemoryStore.run

    def noting(store, op, charges):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        calls.append(len(charges))
        return run(store, op, charges)

    monkeypatch.setattr(MemoryStore, "run", noting)
    assert (statuses(web, "/n/a", 1, headers=ADA), calls) == ([200], [3])
    assert {"one", "two"} < {each.name for each in inventory.bindings_at(resolve("/n/a").func)}


def test_a_request_that_ninjas_own_throttle_refuses_spends_nothing(
    either_way, api, serve, web, operation
):
    class Foreign(BaseThrottle):
        def allow_request(self, request):
            return "refuse" not in request.GET

    api.get("/a", throttle=[PolicyThrottle(Policy("month", "2/month")), Foreign()])(operation)
    serve()
    assert statuses(web, "/n/a?refuse", 3, headers=ADA) == [429] * 3
    assert statuses(web, "/n/a", 3, headers=ADA) == [200, 200, 429]


@pytest.mark.parametrize(("way", "status"), [("throttle", 429), ("decorator", 418)])
def test_the_denied_view_answers_for_the_decorator(
    configure, api, serve, web, operation, way, status
):
    configure(p={"rate": "0/h"}, DENIED_VIEW=lambda request, decision: HttpResponse(status=418))
    WAYS[way](api, operation)
    serve()
    assert statuses(web, "/n/a", 1, headers=ADA) == [status]


@pytest.mark.parametrize("handled", [False, True])
def test_rate_limited_raised_in_an_operation_is_a_429(
    settings, either_way, api, serve, web, handled
):
    settings.DEBUG = True  # ninja then answers any exception itself, with a 500

    @api.get("/a")
    def reserving(request):
        limiter.reserve(Policy("inner", "1/h"), request)

    if handled:
        api.add_exception_handler(RateLimited, lambda request, error: HttpResponse(status=402))
    serve()
    web.get("/n/a", headers=ADA)
    denied = web.get("/n/a", headers=ADA)
    assert (denied.status_code, denied["Retry-After"]) == (402 if handled else 429, "3600")


def test_a_stream_can_be_decorated(api, serve, client):
    streaming = pytest.importorskip("ninja.streaming", reason="Ninja streams from 1.6 on.")

    @api.get("/stream", response=streaming.JSONL[Order])
    @ratelimit("1/h")
    async def stream(request):
        yield {"title": "Emma"}

    serve()
    assert statuses(client, "/n/stream", 2, headers=ADA) == [200, 429]


def test_a_body_with_a_schema_can_be_decorated(api, serve, client):
    @api.post("/order")
    @ratelimit("1/h", key="post:title")
    def order(request, body: Order):
        return body.title

    serve()
    sent = {"data": {"title": "Emma"}, "content_type": "application/json", "headers": ADA}
    assert client.post("/n/order", **sent).json() == "Emma"
    assert statuses(client, "/n/order", 1, "post", **sent) == [429]


def test_it_works_under_ninjas_test_client(api):
    api.get("/a", throttle=PolicyThrottle(Policy("p", "1/h", key="user")))(lambda request: {})
    client = NinjaClient(api)
    assert [client.get("/a", headers=ADA).status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("key", ["url:room", "post:room", "get:room", ["route", "header:Room"]])
@pytest.mark.parametrize("way", ["throttle", "decorator"])
def test_keys_are_read_under_ninjas_test_client(configure, api, key, way):
    def enter(request, room: str):
        return {}

    configure(p={"rate": "1/h", "key": key})
    if way == "throttle":
        api.post("/{room}", throttle=PolicyThrottle("p"))(enter)
    else:
        api.post("/{room}")(ratelimit(policy="p")(enter))
    client = NinjaClient(api)
    answers = [
        client.post(f"/{room}?room={room}", json={"room": room}, headers={**ADA, "ROOM": room})
        for room in "aba"
    ]
    assert [answer.status_code for answer in answers] == [200, 200, 429]


def test_the_throttle_can_be_called_by_hand(rf):
    throttle = PolicyThrottle(Policy("by-hand", "1/h"))
    assert [throttle.allow_request(rf.get("/")) for _ in range(2)] == [True, False]


def test_a_rate_in_place_of_a_policy_is_refused():
    with pytest.raises(ConfigError, match="That is a rate"):
        PolicyThrottle("10/m")


def test_only_limited_operations_show_the_429_in_the_schema(configure, api, serve, client):
    configure(p={"rate": "5/min"}, routed={"rate": "5/min", "paths": "/n/routed"})
    api.get("/throttled", operation_id="a", throttle=PolicyThrottle("p"))(lambda request: {})
    api.get("/decorated", operation_id="b")(ratelimit("5/min")(lambda request: {}))
    api.get("/routed", operation_id="c")(lambda request: {})
    api.get("/free", operation_id="d")(lambda request: {})
    serve()
    paths = client.get("/n/openapi.json").json()["paths"]
    found = {url: item["get"]["responses"] for url, item in paths.items()}
    assert {url for url in found if "429" not in found[url]} == {"/n/free"}
    assert "RateLimit" in found["/n/throttled"]["200"]["headers"]


def test_the_recipe(recipe, mount, client, members):
    recipe("An API with plans", "docs/ninja.md")
    mount(path("n/", sys.modules["myapp.api"].api.urls))
    members[0].groups.add(Group.objects.create(name="pro"))
    pro, free = ({"Authorization": f"Bearer {Token.objects.create(user=m)}"} for m in members)
    assert statuses(client, "/n/books", 11, headers=free) == [200] * 10 + [429]
    assert statuses(client, "/n/books", 11, headers=pro) == [200] * 11
    assert statuses(client, "/n/exports", 3, "post", headers=pro) == [200, 200, 429]
