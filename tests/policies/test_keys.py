import json
from types import SimpleNamespace

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.http import HttpResponse
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart
from django.utils.functional import SimpleLazyObject

from django_throttlekit import ratelimit
from tests.project.views import ok
from tests.support import left, statuses

FORM, JSON = "application/x-www-form-urlencoded", "application/json"


@pytest.fixture
def keyed(configure):
    return lambda key, **more: configure(p={"rate": "50/h", "paths": "/*", "key": key, **more})


@pytest.mark.parametrize("path", ["/ok/", "/api/"])
def test_a_typed_field_is_one_counter_however_it_is_spelled_or_sent(keyed, web, path):
    keyed("post:username")
    wide = "\N{FULLWIDTH LATIN SMALL LETTER A}da@example.com"
    responses = [
        web.post(path, {"username": "ada@example.com"}),
        web.post(path, "username=ADA%40Example.com", FORM),
        web.post(path, "username=eve&username=+ada@example.com+", FORM),
        web.post(path, {"username": "\tAda@example.com "}, JSON),
        web.post(path, {"username": wide}, JSON),
        web.post(path, '{"username": "ada@example.com"}', JSON + "; charset=utf-16"),
        web.put(path, "username=ada@example.com", FORM),
        web.put(
            path, encode_multipart(BOUNDARY, {"username": "ada@example.com"}), MULTIPART_CONTENT
        ),
    ]
    assert [left(response) for response in responses] == list(range(49, 41, -1))
    assert left(web.post(path, {"username": "bob"})) == 49


@pytest.mark.parametrize(
    ("body", "media"),
    [
        ("", FORM),
        ("username=+", FORM),
        ("a=1&" * 2000, FORM),
        ('{"username": ["a", "b"]}', JSON),
        ('{"username": null}', JSON),
        ('{"username": ', JSON),
        ("[]", JSON),
        ("[" * 100_000, JSON),
        ('{"username": ' + "9" * 10_000 + "}", JSON),
        (b"\xff\xfe\xfd", JSON),
        ('{"username": "' + "x" * 3_000_000 + '"}', JSON),
        ("junk", "multipart/form-data"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_missing_or_unreadable_field_counts_against_the_address(keyed, client, body, media):
    keyed("post:username")
    sent = [
        client.generic("POST", "/ok/", body, media, REMOTE_ADDR=f"192.0.2.{n}") for n in (1, 1, 2)
    ]
    assert [(response.status_code, left(response)) for response in sent] == [
        (200, 49),
        (200, 48),
        (200, 49),
    ]


def test_the_view_can_still_read_the_body(keyed, mount, client):
    keyed("post:username")
    mount(
        raw=lambda request: HttpResponse(len(request.body) > 20),
        upload=lambda request: HttpResponse(request.FILES["file"].size),
    )
    assert client.post("/raw/", {"username": "ada"}).content == b"True"
    response = client.post(
        "/upload/", {"username": "ada", "file": SimpleUploadedFile("f", b"x" * 4_000_000)}
    )
    assert (response.content, left(response)) == (b"4000000", 48)
    assert client.post("/api/", {"username": "ada"}, JSON).json() == {"username": "ada"}
    assert client.post("/api/", {"username": "ada"}).json() == {"username": "ada"}
    assert client.post("/api/", "{", JSON).status_code == 400


def test_odd_values_are_counted_normally_and_apart(on_redis, keyed, client):
    keyed("get:token")
    values = ["a", "A", "a\nb", "a b", "{a}", "x" * 100_000, "x" * 100_000 + "y"]
    for expected in 49, 48:
        assert {left(client.get("/ok/", {"token": value})) for value in values} == {expected}
    assert max(map(len, on_redis.stored())) < 100


@pytest.mark.parametrize("key", [" Header: x_api_key", "header:HTTP_X_API_KEY"])
def test_a_header_is_exact_and_its_absence_counts_by_address(keyed, client, key):
    keyed(key)
    assert [left(client.get("/ok/", headers={"X-Api-Key": key})) for key in ("k", "k", "K")] == [
        49,
        48,
        49,
    ]
    assert [left(client.get("/ok/", REMOTE_ADDR=f"192.0.2.{n}")) for n in (1, 1, 2)] == [49, 48, 49]


def test_a_key_value_cannot_pose_as_an_address(keyed, client):
    keyed("get:token")
    client.get("/ok/", {"token": "ip:127.0.0.1"})
    client.get("/ok/", {"token": "127.0.0.1"})
    assert left(client.get("/ok/")) == 49


def test_a_url_argument_is_counted_as_the_view_will_see_it(keyed, web):
    keyed("url:pk")
    assert [left(web.get(f"/items/{pk}/")) for pk in ("7", "007", "8")] == [49, 48, 49]


def test_a_global_key_is_one_counter_and_a_list_one_for_each_combination(keyed, client):
    keyed("global")
    assert [left(client.get("/ok/", REMOTE_ADDR=f"192.0.2.{n}")) for n in (1, 2)] == [49, 48]
    keyed(["ip", "get:a"])
    pairs = [(1, "x"), (1, "x"), (1, "y"), (2, "x")]
    assert [left(client.get("/ok/", {"a": a}, REMOTE_ADDR=f"192.0.2.{n}")) for n, a in pairs] == [
        49,
        48,
        49,
        49,
    ]


def test_users_count_apart_and_the_anonymous_by_address(keyed, web, django_user_model):
    keyed("user_or_ip")
    assert left(web.get("/async/")) == 49
    for name in "ada", "bob":
        web.force_login(django_user_model.objects.create(username=name))
        assert [left(web.get("/async/")) for _ in range(2)] == [49, 48]


def tenant(request):
    return request.headers["X-Tenant"]


async def async_tenant(group, request):
    return [group, request.headers["X-Tenant"]]


@pytest.mark.parametrize("key", [tenant, f"{__name__}.tenant", async_tenant])
def test_a_callable_gives_the_subject_and_its_failure_counts_by_address(keyed, web, caplog, key):
    keyed(key)
    assert [left(web.get("/ok/", headers={"X-Tenant": name})) for name in "aab"] == [49, 48, 49]
    assert [left(web.get("/ok/")) for _ in range(2)] == [49, 48]
    assert caplog.text.count("['key'] failed") == 1


def test_rate_and_cost_may_depend_on_the_request(mount, web):
    limit = ratelimit(
        lambda request: request.GET.get("rate"), cost=lambda request: request.GET["cost"]
    )
    mount(a=limit(ok))
    assert statuses(web, "/a/?cost=9", 3) == [200] * 3
    assert statuses(web, "/a/?rate=5/h&cost=2", 3) == [200, 200, 429]
    assert statuses(web, "/a/?rate=5/h&cost=-9", 2) == [200, 429]  # a bad cost counts as 1


def test_the_body_and_session_are_left_alone_unless_a_policy_needs_them(configure, mount, client):
    configure(site={"rate": "5/h", "paths": "/*"})
    mount(
        a=lambda request: HttpResponse(
            json.dumps([request._read_started, request.session.accessed])
        )
    )
    assert client.post("/a/", {"a": 1}).content == b"[false, false]"


@pytest.mark.parametrize(
    ("body", "media"),
    [
        ("username=ada", "*/x-www-form-urlencoded"),
        ('{"username": "ada"}', FORM),
        ('{"username": "ada"}', "text/plain"),
        (encode_multipart(BOUNDARY, {"username": "ada"}), f"multipart/*; boundary={BOUNDARY}"),
    ],
)
def test_a_field_is_found_whatever_type_the_body_claims(keyed, client, body, media):
    keyed("post:username")
    client.post("/ok/", {"username": "ada"})
    assert left(client.generic("POST", "/ok/", body, media)) == 48


def test_a_charset_that_is_slow_to_decode_counts_by_address(keyed, client):
    keyed("post:username")
    client.post("/ok/")
    assert (
        left(client.generic("POST", "/ok/", '{"username": "ada"}-', JSON + "; charset=punycode"))
        == 48
    )


def test_broken_multipart_still_gets_djangos_400(keyed, mount, client):
    keyed("post:username")
    mount(a=lambda request: HttpResponse(len(request.POST)))
    assert client.generic("POST", "/a/", "junk", "multipart/form-data").status_code == 400


@pytest.mark.parametrize(
    "user",
    [lambda: 1 / 0, lambda: SimpleNamespace(is_authenticated=True)],
    ids=["failing", "nameless"],
)
def test_a_user_that_cannot_be_told_counts_by_address(rf, user):
    view = ratelimit("1/h", key="user", tiers={"pro": None})(ok)
    requests = [rf.get("/", REMOTE_ADDR=f"192.0.2.{n}") for n in (1, 1, 2)]
    for request in requests:
        request.user = SimpleLazyObject(user)
    assert [view(request).status_code for request in requests] == [200, 429, 200]


def test_a_cost_too_large_to_count_is_denied(keyed, client):
    keyed("ip", cost=lambda request: 10**30)
    assert client.get("/ok/").status_code == 429
