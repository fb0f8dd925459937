import pytest
from django.http import HttpResponse
from rest_framework.decorators import api_view, throttle_classes
from rest_framework.response import Response

from django_throttlekit import limiter, ratelimit
from django_throttlekit.drf import PolicyThrottle
from tests.project.views import ok
from tests.support import left, statuses


def test_the_wait_that_is_told_is_the_wait_that_works(configure, web, clock):
    configure(site={"rate": "2/min", "paths": "/*"})
    for step in 15, 10:
        assert web.get("/ok/").status_code == 200
        clock.advance(step)
    assert web.get("/ok/")["Retry-After"] == "35"
    clock.advance(34.999)
    assert web.get("/ok/")["Retry-After"] == "1"
    clock.advance(0.001)
    assert web.get("/ok/").status_code == 200


def test_a_denied_request_spends_none_of_its_limits(configure, client, rf, clock):
    configure(minute={"rate": "60/min", "paths": "/*"}, day={"rate": "10000/day", "paths": "/*"})
    assert statuses(client, "/ok/", 100).count(200) == 60
    assert limiter.peek("day", rf.get("/"), cost=0).remaining == 10000 - 60


def test_the_wait_covers_what_the_request_used_up_on_its_way(configure, mount, web, clock):
    configure(site={"rate": "2/min", "paths": "/*"})
    mount(a=ratelimit("1/5s", group="inner")(ok))
    web.get("/a/")
    response = web.get("/a/")
    assert (response.status_code, response["Retry-After"]) == (429, "60")
    assert response["RateLimit"] == '"site";r=0;t=60, "inner";r=0;t=60'


def test_a_policy_that_all_three_entry_points_name_is_charged_once(configure, mount, web):
    @ratelimit(policy="api")
    @api_view()
    @throttle_classes([PolicyThrottle.using("api")])
    @ratelimit(policy="api")
    def view(request):
        return Response()

    configure(api={"rate": "2/min", "paths": "/*"})
    mount(a=view)
    response = web.get("/a/")
    assert (response["RateLimit-Policy"], left(response)) == ('"api";q=2;w=60', 1)
    assert statuses(web, "/a/", 2) == [200, 429]


def test_a_view_finds_the_decision_on_the_request(configure, mount, web):
    def view(request):
        return HttpResponse(
            f"{request.ratelimit.allowed} {request.ratelimit.remaining} {request.limited}"
        )

    configure(site={"rate": "5/min", "views": "a"})
    mount(a=view, b=view)
    assert (web.get("/a/").content, web.get("/b/").content) == (b"True 4 False", b"True None False")


def test_settings_take_effect_on_the_next_request_and_keep_what_was_spent(configure, web):
    configure(site={"rate": "1/h", "paths": "/*"})
    assert statuses(web, "/ok/", 2) == [200, 429]
    configure(site={"rate": "2/h", "paths": "/*"})
    assert statuses(web, "/ok/", 2) == [200, 429]
    configure(site={"rate": "2/h", "paths": "/*"}, ENABLED=False)
    assert statuses(web, "/ok/", 1) == [200]


def test_a_dry_run_never_denies_sends_no_headers_and_leaves_the_enforced_limit_alone(
    configure, web
):
    trial = {"rate": "5/min", "paths": "/*", "dry_run": True}
    configure(trial=trial)
    assert not web.get("/ok/").has_header("RateLimit")
    configure(trial=trial, site={"rate": "10/min", "paths": "/*"})
    assert "trial" not in web.get("/ok/")["RateLimit"]
    assert statuses(web, "/ok/", 10) == [200] * 9 + [429]


def test_a_preflight_is_counted_only_if_it_reaches_us(settings, configure, client):
    configure(site={"rate": "1/h", "paths": "/*"})
    preflight = {"Origin": "https://app.example", "Access-Control-Request-Method": "GET"}
    assert statuses(client, "/ok/", 2, "options", headers=preflight) == [200, 429]
    settings.MIDDLEWARE = ["corsheaders.middleware.CorsMiddleware", *settings.MIDDLEWARE]
    settings.CORS_ALLOW_ALL_ORIGINS = True
    client = type(client)()
    assert client.options("/ok/", headers=preflight).status_code == 200
    assert client.get("/ok/", headers=preflight)["Access-Control-Allow-Origin"] == "*"


@pytest.mark.parametrize(
    "environ",
    [
        {"REMOTE_ADDR": None},
        {"REMOTE_ADDR": "not an address"},
        {"REMOTE_ADDR": "fe80::1%eth0"},
        {"REQUEST_METHOD": "\0" * 99},
        {"PATH_INFO": "/\xff\0\n"},
        {"QUERY_STRING": "a=%ff&" * 2000},
        {"CONTENT_LENGTH": "many", "CONTENT_TYPE": "application/json"},
        {"CONTENT_TYPE": "application/json; charset=rot13"},
        {"HTTP_ACCEPT": "text/html;q=\xff", "HTTP_X_KEY": "\udcff"},
    ],
    ids=lambda environ: ascii(environ)[:50],
)
def test_no_malformed_request_gets_a_500(db, configure, client, environ):
    configure(site={"rate": "1/h", "paths": "/*", "key": ["ip", "get:a", "post:b", "header:X-Key"]})
    first, second = (
        client.request(**{"PATH_INFO": "/none/", **environ}).status_code for _ in range(2)
    )
    assert (first, second) == (404, 429)
