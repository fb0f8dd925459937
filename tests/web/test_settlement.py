"""count_if, tiers, penalty and concurrency, at every entry point."""

import asyncio

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth import authenticate
from django.contrib.auth.views import LoginView
from django.http import Http404, HttpResponse, StreamingHttpResponse
from django.template import engines
from django.template.response import SimpleTemplateResponse
from rest_framework.authtoken.views import obtain_auth_token
from rest_framework.decorators import api_view, throttle_classes

from django_throttlekit import ratelimit
from django_throttlekit.drf import PolicyThrottle
from django_throttlekit.runtime.lifetime import current_runtime
from tests.project.views import aok, ok
from tests.support import left, statuses


@pytest.fixture(params=["middleware", "decorator", "async decorator", "drf"])
def limit(request, configure, mount, settings):
    """limit(view, **options) puts the view at /a/ under that policy."""

    def apply(view, **options):
        others = {name: options.pop(name) for name in list(options) if name.isupper()}
        configure(p={**options, "views": "a" if request.param == "middleware" else None}, **others)
        if request.param == "drf":
            inner = view
            view = api_view(["GET", "POST"])(
                throttle_classes([PolicyThrottle.using("p")])(lambda r: inner(r))
            )
        elif request.param != "middleware":
            view = ratelimit(policy="p")(
                as_async(view) if request.param == "async decorator" else view
            )
        mount(a=view)

    if request.param != "middleware":
        settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
    return apply


def as_async(view):
    async def wrapper(request):
        return await sync_to_async(view)(request)

    return wrapper


def failing(request):
    raise Http404 if "missing" in request.GET else RuntimeError


@pytest.mark.parametrize(
    "count_if", [[401, 403], "4XX", "401, 5xx", lambda response: response.status_code == 401]
)
def test_only_outcomes_that_count_stay_charged(limit, web, count_if):
    limit(ok, rate="2/h", count_if=count_if)
    assert statuses(web, "/a/", 5) == [200] * 5
    assert statuses(web, "/a/?status=401", 3) == [401, 401, 429]
    assert statuses(web, "/a/", 1) == [429]


@pytest.mark.parametrize(
    ("count_if", "expected"),
    [("2xx", [500] * 3), ([401], [500] * 3), ("5xx", [500, 500, 429])],
)
def test_a_crash_is_judged_as_a_500_and_a_404_as_an_answer(limit, client, count_if, expected):
    limit(failing, rate="2/h", count_if=count_if)
    client.raise_request_exception = False
    assert statuses(client, "/a/?missing", 3) == [404] * 3
    assert statuses(client, "/a/", 3) == expected


def test_requests_in_flight_are_not_failures(limit, client):
    waits = []

    def nesting(request):
        inner = client.get("/a/")
        waits.append(inner.get("Retry-After"))
        return HttpResponse()

    limit(nesting, rate="3/min", count_if=[404], penalty="1h")
    assert statuses(client, "/a/", 2) == [200, 200]
    assert waits == ["1", None, None] * 2


def test_true_failures_start_the_penalty(limit, client, clock):
    limit(ok, rate="2/min", count_if=[404], penalty="1h")
    assert statuses(client, "/a/?status=404", 2) == [404, 404]
    assert client.get("/a/")["Retry-After"] == "3600"


def test_the_headers_report_a_limit_that_the_request_spent(configure, web):
    configure(
        plan={"rate": "600/min", "paths": "/*"},
        tokens={"rate": "50/h", "paths": "/*", "count_if": [401]},
    )
    assert [left(web.get("/ok/")) for _ in range(2)] == [599, 598]
    assert left(web.get("/ok/?status=401")) == 49


def test_a_counter_stays_spent_if_any_policy_that_names_it_counts_the_request(mount, web):
    failures = ratelimit("2/h", group="both", count_if=[401])
    mount(a=failures(ratelimit("2/h", group="both")(ok)))
    assert statuses(web, "/a/", 3) == [200, 200, 429]


def test_a_slot_is_held_while_a_template_renders(limit, client):
    page = engines["django"].from_string("{{ meanwhile }}")
    context = {"meanwhile": lambda: client.get("/a/").status_code}
    limit(lambda request: SimpleTemplateResponse(page, context), concurrency=1)
    assert [client.get("/a/").text for _ in range(2)] == ["429", "429"]


def test_a_slot_is_released_when_a_template_fails_to_render(limit, client):
    page = engines["django"].from_string("{{ broken }}")
    limit(lambda request: SimpleTemplateResponse(page, {"broken": lambda: 1 / 0}), concurrency=1)
    client.raise_request_exception = False
    assert statuses(client, "/a/", 2) == [500, 500]


def test_a_view_that_a_test_calls_directly_keeps_no_slot(rf):
    view = ratelimit(concurrency=1)(lambda request: SimpleTemplateResponse("never rendered"))
    assert [view(rf.get("/")).status_code for _ in range(2)] == [200, 200]


def test_a_failed_login_counts_even_if_the_view_does_not_pass_the_request(db, limit, web):
    limit(
        lambda request: HttpResponse(authenticate(username="x", password="y")),
        rate="1/h",
        count_if="login_failed",
    )
    assert statuses(web, "/a/", 2) == [200, 429]


@pytest.mark.parametrize("path", ["/login/", "/admin/login/", "/token/"])
def test_a_good_login_refunds_its_own_charge_and_clears_nothing(
    configure, mount, web, admin_user, path
):
    mount(login=LoginView.as_view(template_name="admin/login.html"), token=obtain_auth_token)
    configure(
        p={
            "rate": "3/15min",
            "paths": "/*",
            "key": ["ip", "post:username"],
            "count_if": "login_failed",
        }
    )
    tries = ["wrong", "password", "password", "wrong", "password", "wrong", "password"]
    sent = [web.post(path, {"username": "admin", "password": password}) for password in tries]
    assert [left(response) for response in sent] == [2, 1, 1, 1, 0, 0, 0]
    assert [response.status_code == 429 for response in sent] == [False] * 6 + [True]


def test_a_tier_replaces_the_base_rates_and_keeps_what_was_spent(limit, web):
    tiers = {"Pro": "5/h", "staff": None}
    limit(ok, rate="2/h, 3/day", tiers=tiers, TIER=lambda request: request.GET.get("tier"))
    assert statuses(web, "/a/?tier=unheard-of", 3) == [200, 200, 429]
    assert statuses(web, "/a/?tier=pro", 4) == [200, 200, 200, 429]
    assert statuses(web, "/a/?tier=staff", 9) == [200] * 9


def test_by_default_the_tiers_are_anonymous_and_user(configure, web, admin_user):
    configure(p={"paths": "/*", "key": "user", "tiers": {"anonymous": "1/h", "user": "9/h"}})
    assert left(web.get("/async/")) == 0
    web.force_login(admin_user)
    assert left(web.get("/async/")) == 8


def test_a_penalty_runs_from_its_start_whatever_the_retries(limit, web, clock):
    limit(ok, rate="1/min, 99/day", penalty="30min")
    web.get("/a/")
    assert web.get("/a/")["Retry-After"] == "1800"
    clock.advance(25 * 60)
    response = web.get("/a/")
    assert (response["Retry-After"], left(response)) == ("300", 0)
    assert response["RateLimit"].startswith('"p-min";r=0;t=300, "p-day";r=98')
    clock.advance(6 * 60)
    assert web.get("/a/").status_code == 200


def test_a_monthly_quota_is_denied_with_the_true_wait_until_the_month_ends(limit, web, clock):
    limit(ok, rate="1/month")
    clock.set(1_798_761_600)  # 1 January 2027
    assert statuses(web, "/a/", 1) == [200]
    clock.advance(30 * 86400)
    assert web.get("/a/")["Retry-After"] == "86400"
    clock.advance(86400)
    assert statuses(web, "/a/", 1) == [200]


def test_a_slot_is_held_while_the_view_runs(limit, client):
    limit(
        lambda request: HttpResponse(client.get("/a/")["Retry-After"]),
        concurrency=1,
        rate="9/h",
        penalty="1h",
    )
    for remaining in 8, 7:
        response = client.get("/a/")
        assert (response.text, left(response)) == ("1", remaining)


def test_a_slot_is_released_on_an_exception(limit, client):
    limit(failing, concurrency=1)
    client.raise_request_exception = False
    assert statuses(client, "/a/", 3) == [500] * 3


@pytest.mark.parametrize("end", [list, lambda content: None], ids=["read", "abandoned"])
def test_a_slot_is_held_until_a_streamed_response_ends(db, limit, client, end):
    limit(lambda request: StreamingHttpResponse(iter([b"a", b"b"])), concurrency=1)
    first = client.get("/a/")
    next(first.streaming_content)
    assert client.get("/a/").status_code == 429
    end(first.streaming_content)
    if end is not list:
        first._iterator.close()  # as a server does when its client has gone
    assert client.get("/a/").status_code == 200


@pytest.mark.parametrize("steps", range(1, 12))
def test_a_slot_is_released_wherever_the_request_is_cancelled(on_redis, rf, steps):
    limit = ratelimit(concurrency=1, group="cancelled")
    slow, quick = limit(as_forever), limit(aok)

    async def scenario():
        await quick(rf.get("/"))
        task = asyncio.ensure_future(slow(rf.get("/")))
        for _ in range(steps):
            await asyncio.sleep(0.0002 * (steps // 2))
        task.cancel()
        await asyncio.wait([task])
        return (await quick(rf.get("/"))).status_code

    assert async_to_sync(scenario)() == 200


async def as_forever(request):
    await asyncio.Event().wait()


def test_a_live_worker_renews_its_slots_and_a_dead_ones_lapse(production, rf, clock):
    view = ratelimit(concurrency=1)(lambda request: StreamingHttpResponse(iter([b"a"])))
    held = view(rf.get("/"))
    for _ in range(3):
        clock.advance(40)
        current_runtime().renewer.renew(older_than=0)
        assert view(rf.get("/")).status_code == 429
    held.close()
    assert view(rf.get("/")).status_code == 200  # and this one is never renewed
    clock.advance(59)
    assert view(rf.get("/")).status_code == 429
    clock.advance(1)
    assert view(rf.get("/")).status_code == 200


def test_a_callable_can_read_a_response_that_is_rendered_late(limit, web):
    page = engines["django"].from_string("{{ text }}")
    limit(
        lambda request: SimpleTemplateResponse(page, {"text": request.GET["text"]}),
        rate="1/h",
        count_if=lambda response: response.content == b"wrong",
    )
    assert statuses(web, "/a/?text=right", 2) == [200, 200]
    assert statuses(web, "/a/?text=wrong", 2) == [200, 429]
