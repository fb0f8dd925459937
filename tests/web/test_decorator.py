import asyncio

import pytest
from asgiref.sync import async_to_sync, iscoroutinefunction
from django.contrib.auth.decorators import login_not_required, login_required
from django.core.exceptions import ImproperlyConfigured
from django.db.transaction import non_atomic_requests
from django.http import Http404, HttpResponse
from django.test import AsyncClient
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework.decorators import action, api_view, permission_classes
from rest_framework.permissions import IsAdminUser

from django_throttlekit import Policy, decision_for, ratelimit
from django_throttlekit.policies import inventory
from django_throttlekit.stores.memory import MemoryStore
from tests.project.views import aok, ok
from tests.support import left, statuses

pytestmark = pytest.mark.usefixtures("no_middleware")


class Page(View):
    def get(self, request):
        return HttpResponse()


class AsyncPage(View):
    async def get(self, request):
        return HttpResponse()


def stack(target):
    return ratelimit("9/h")(ratelimit("2/min")(target))


def by_method(cls, name):
    return method_decorator(ratelimit("9/h"), name)(method_decorator(ratelimit("2/min"), name)(cls))


def directly(cls):
    cls.get = stack(cls.get)
    return cls


WAYS = {
    "function": lambda cls: stack(aok if cls.view_is_async else ok),
    "as_view": lambda cls: stack(cls.as_view()),
    "class": lambda cls: stack(cls).as_view(),
    "dispatch": lambda cls: by_method(cls, "dispatch").as_view(),
    "handler": lambda cls: by_method(cls, "get").as_view(),
    "list": lambda cls: method_decorator([ratelimit("9/h"), ratelimit("2/min")], "get")(
        cls
    ).as_view(),
    "method": lambda cls: directly(cls).as_view(),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("base", [Page, AsyncPage])
def test_stacked_decorators_are_one_store_call_on_any_view(
    mount, web, monkeypatch, clock, base, way
):
    view = WAYS[way](type("Own", (base,), {}))
    assert iscoroutinefunction(view) == base.view_is_async
    mount(a=view)
    calls, run = [], MemoryStore.run
    monkeypatch.setattr(MemoryStore, "run", lambda *args: calls.append(len(args[2])) or run(*args))
    assert statuses(web, "/a/", 3) == [200, 200, 429]
    assert calls == [2, 2, 2]
    assert [item.split(";")[1] for item in web.get("/a/")["RateLimit"].split(",")] == ["r=7", "r=0"]
    assert len({each.name for each in inventory.bindings_at(view)}) == 2


def test_each_view_has_a_counter_of_its_own(mount, web):
    limit = ratelimit("2/h")

    @limit
    class Parent(Page):
        pass

    class Child(Parent):
        pass

    views = {
        "export": limit(ok),
        "ping": ratelimit("50/h")(ok),
        "parent": Parent.as_view(),
        "child": Child.as_view(),
    }
    mount(**views, one=limit(Page.as_view()), two=limit(Page.as_view()))
    assert statuses(web, "/ping/", 3) == [200] * 3
    assert [left(web.get(f"/{name}/")) for name in ("export", "parent", "child", "one", "two")] == [
        1
    ] * 5


def test_stacked_decorators_for_different_methods_count_apart(mount, web):
    mount(a=ratelimit("100/min", method="GET")(ratelimit("5/min", method="POST")(ok)))
    statuses(web, "/a/", 5)
    assert left(web.post("/a/")) == 4


def test_a_group_shares_a_counter_and_must_agree_on_its_limit(mount, web):
    mount(a=ratelimit("2/h", group="pair")(ok), b=ratelimit("2/h", group="pair")(aok))
    assert [web.get(url).status_code for url in ("/a/", "/b/", "/a/")] == [200, 200, 429]
    with pytest.raises(ImproperlyConfigured, match=r"E008.*another limit"):
        ratelimit("3/h", group="pair")(ok)


def test_a_policy_may_be_named_or_given_and_its_cost_changed(configure, mount, web):
    configure(api={"rate": "10/h"})
    own = Policy("own", "10/h")
    mount(
        a=ratelimit(policy="api")(ok), b=ratelimit(policy="api", cost=5)(ok), c=ratelimit(own)(ok)
    )
    assert [left(web.get(url)) for url in ("/a/", "/b/", "/c/")] == [9, 4, 9]


def test_an_unknown_policy_limits_nothing_and_is_logged(mount, client, caplog):
    mount(a=ratelimit(policy="missing")(ok))
    assert statuses(client, "/a/", 2) == [200, 200]
    assert caplog.text.count("No policy is named 'missing'") == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rate": "5/fortnight"},
        {"rate": "5/s", "kye": "ip"},
        {"rate": "5/s", "paths": "/*"},
        {"policy": "a", "rate": "5/s"},
    ],
)
def test_a_wrong_decorator_fails_where_it_stands(options):
    with pytest.raises(ImproperlyConfigured, match="@ratelimit"):
        ratelimit(**options)(ok)


def test_an_async_view_is_limited_per_user_and_stays_on_the_loop(mount, web, django_user_model):
    @ratelimit("1/h", key="user")
    async def view(request):
        return HttpResponse(asyncio.get_running_loop().is_running())

    mount(a=view)
    for name in "ada", "bob":
        web.force_login(django_user_model.objects.create(username=name))
        assert statuses(web, "/a/", 2) == [200, 429]


def test_a_decorator_between_two_limits_keeps_its_place(mount, client, admin_user):
    mount(a=ratelimit("9/h")(login_required(ratelimit("1/h")(ok))))
    assert statuses(client, "/a/", 2) == [302, 302]
    client.force_login(admin_user)
    assert statuses(client, "/a/", 2) == [200, 429]


def test_without_block_the_view_runs_and_other_limits_still_count(mount, web):
    @ratelimit("3/h")
    @ratelimit("1/h", block=False)
    def view(request):
        return HttpResponse(f"{request.limited} {request.ratelimit.allowed}")

    mount(a=view)
    responses = [web.get("/a/") for _ in range(4)]
    assert [response.content for response in responses[:3]] == [
        b"False True",
        b"True False",
        b"True False",
    ]
    assert [response.has_header("Retry-After") for response in responses] == [
        False,
        False,
        False,
        True,
    ]


def test_a_request_object_that_is_sent_again_is_counted_again(rf):
    view, request = ratelimit("1/h")(ok), rf.get("/")
    assert [view(request).status_code for _ in range(2)] == [200, 429]


def group_key(group, request):
    return group + request.META["REMOTE_ADDR"]


def group_rate(group, request):
    return (1, 60)


@pytest.mark.parametrize(
    "options",
    [
        {"key": "ip", "rate": "1/m", "method": ratelimit.ALL, "block": True},
        {"key": "user_or_ip", "rate": "1/5m", "method": ratelimit.UNSAFE},
        {"key": "user", "rate": (1, 300), "method": ["GET", "POST"], "group": "myapp.views.x"},
        {"key": "header:x-real-ip", "rate": "1/300", "method": "POST", "group": None},
        {"key": "get:q", "rate": "1/d"},
        {"key": group_key, "rate": group_rate},
        {"key": f"{__name__}.group_key", "rate": f"{__name__}.group_rate"},
    ],
)
def test_django_ratelimits_keywords_work(mount, client, options):
    mount(a=ratelimit(**options)(ok), b=ratelimit(key="ip", rate=None)(ok))
    assert "myapp" not in client.post("/a/")["RateLimit"]
    assert client.post("/a/").status_code == 429
    assert statuses(client, "/b/", 2) == [200, 200]


def own_limit(view):
    return ratelimit("2/min", key=lambda request: "all")(view)


def decorating_view(request):
    return own_limit(ratelimit("9/min")(lambda request: HttpResponse()))(request)


@pytest.mark.parametrize(
    "view",
    [method_decorator(own_limit, "get")(type("Own", (Page,), {})).as_view(), decorating_view],
)
def test_a_decorator_that_each_request_builds_anew_keeps_its_counter(mount, web, view):
    mount(a=view)
    assert statuses(web, "/a/", 6) == [200] * 2 + [429] * 4


def test_stacked_decorators_share_their_groups_penalty(mount, client, clock):
    shared = {"group": "punished", "penalty": "1h"}
    mount(a=ratelimit("100/min", **shared)(ratelimit("1/s", **shared)(ok)))
    assert statuses(client, "/a/", 2) == [200, 429]
    clock.advance(2)
    assert client.get("/a/")["Retry-After"] == "3598"


def test_a_permission_between_two_limits_is_kept(mount, client):
    @api_view()
    @ratelimit("9/h")
    @permission_classes([IsAdminUser])
    @ratelimit("5/h")
    def secret(request):
        return HttpResponse("secret")

    mount(a=secret)
    assert statuses(client, "/a/", 1) == [401]


@pytest.mark.parametrize("view", [Page.get, AsyncPage.get])
@pytest.mark.parametrize(
    ("between", "attribute"),
    [
        (login_not_required, "login_required"),
        (non_atomic_requests, "_non_atomic_requests"),
        (action(detail=True, permission_classes=[IsAdminUser]), "kwargs"),
    ],
)
def test_whatever_a_decorator_sets_between_two_limits_survives(view, between, attribute):
    marked = between(ratelimit("5/h")(view))
    outer = ratelimit("99/day")(ratelimit("9/min")(marked))
    assert getattr(outer, attribute) is getattr(marked, attribute)


@pytest.mark.parametrize("order", [1, -1])
def test_a_penalty_holds_though_a_dearer_decorator_shares_its_rate(mount, client, clock, order):
    outer, inner = [
        ratelimit("4/min", group="dear", cost=2),
        ratelimit("4/min", group="dear", penalty="1h"),
    ][::order]
    mount(a=outer(inner(ok)))
    assert statuses(client, "/a/", 3) == [200, 200, 429]
    clock.advance(61)
    assert client.get("/a/")["Retry-After"] == "3539"
    clock.advance(3539)
    assert statuses(client, "/a/", 1) == [200]


def test_a_counter_that_two_entry_points_name_is_charged_the_higher_cost(mount, client):
    cheap, dear = (ratelimit("10/h", group="costs", cost=cost) for cost in (1, 4))
    mount(a=cheap(login_not_required(passing_on(dear(ok)))))
    assert [left(client.get("/a/")) for _ in range(2)] == [6, 2]
    assert statuses(client, "/a/", 1) == [429]


def passing_on(view):
    return lambda request: view(request)


async def dawdling(request):
    await asyncio.sleep(0.02)
    return HttpResponse()


async def decorating_async_view(req):
    return await ratelimit("2/min")(dawdling)(req)


def test_a_view_decorated_during_requests_that_overlap_has_one_counter(mount):
    async def ten_at_once():
        return await asyncio.gather(*(AsyncClient().get("/a/") for _ in range(10)))

    mount(a=decorating_async_view)
    assert sorted(r.status_code for r in async_to_sync(ten_at_once)()) == [200] * 2 + [429] * 8


def test_a_view_decorated_during_a_direct_call_has_one_counter(rf):
    requests = [rf.get("/") for _ in range(3)]
    assert [decorating_view(request).status_code for request in requests] == [200, 200, 429]


def missing(request):
    raise Http404


def test_a_view_that_raises_has_headers_under_the_middleware(settings, mount, web):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django_throttlekit.middleware.RateLimitMiddleware",
    ]
    mount(a=ratelimit("5/min")(missing))
    response = web.get("/a/")
    assert (response.status_code, left(response)) == (404, 4)


def test_a_refusal_that_a_view_drops_does_not_mark_its_answer(mount, web):
    helper = ratelimit("0/h")(ok)
    mount(a=ratelimit("5/h")(lambda request: HttpResponse(helper(request).status_code)))
    response = web.get("/a/")
    assert (response.text, response.has_header("Retry-After")) == ("429", False)


def test_the_decision_can_be_read_on_any_request(mount, client):
    def view(request):
        return HttpResponse(str(decision_for(request).remaining))

    mount(a=ratelimit("5/h")(view), b=view)
    assert (client.get("/a/").text, client.get("/b/").text) == ("4", "None")
