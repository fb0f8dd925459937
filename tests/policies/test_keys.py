import json
from ipaddress import ip_network
from types import SimpleNamespace

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.files.uploadhandler import TemporaryFileUploadHandler
from django.http import HttpResponse
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart
from django.urls import re_path
from django.utils.functional import SimpleLazyObject

from django_throttlekit import ratelimit
from django_throttlekit.models import Override
from django_throttlekit.policies.subjects import opaque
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
    assert statuses(web, "/a/?rate=5/h&cost=-9", 2) == [400, 400]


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


def own_handlers(request):
    request.upload_handlers = [TemporaryFileUploadHandler(request)]
    return HttpResponse(request.FILES["file"].size)


@pytest.mark.parametrize("size", [10, 3_000_000])
@pytest.mark.parametrize("view", [own_handlers, lambda request: HttpResponse(len(request.read()))])
def test_an_upload_reaches_the_view_whole_and_is_no_way_round_the_key(
    keyed, mount, web, view, size
):
    keyed("post:username")
    mount(a=view)
    web.post("/ok/", {"username": "ada"})
    response = web.post("/a/", {"file": SimpleUploadedFile("f", b"x" * size), "username": "ada"})
    assert (size <= int(response.text) < size + 500, left(response)) == (True, 48)


@pytest.mark.parametrize(
    "options",
    [
        {"rate": lambda request: f"{int(request.GET['n'])}/h"},
        {"rate": lambda request: request.GET["n"]},
        {"key": "get:n", "plan": lambda value: f"{int(value)}/h"},
        {"tiers": {"5": "5/h"}},
    ],
)
def test_a_rate_that_cannot_be_found_is_never_no_limit(configure, web, caplog, options):
    configure(p={"paths": "/*", **options}, TIER=lambda request: int(request.GET["n"]))
    response = web.get("/ok/?n=x")
    assert (response.status_code, response["Retry-After"]) == (503, "1")
    assert "failed" in caplog.text
    configure(p={"paths": "/*", "dry_run": True, **options}, TIER=lambda request: 1 / 0)
    assert statuses(web, "/ok/?n=x", 1) == [200]


def test_a_field_may_be_nested(keyed, client):
    keyed("post:data.email")
    bodies = [
        {"data": {"email": "ada@example.com"}},
        {"data": {"email": "ADA@example.com"}, "data.email": "decoy"},
        {"data.email": "ada@example.com"},
        {"data": {"email": "ben@example.com"}},
    ]
    assert [left(client.post("/ok/", body, JSON)) for body in bodies] == [49, 48, 47, 49]


@pytest.mark.parametrize(
    ("key", "together", "apart"),
    [
        ("ip/24", ["192.0.2.1", "192.0.2.200", "::ffff:192.0.2.3"], "192.0.3.1"),
        ("ip/24", ["2001:db8::1", "2001:db8::2"], "2001:db8:0:1::1"),
        ("IP / 24 / 48", ["2001:db8::1", "2001:db8:0:1::1"], "2001:db8:1::1"),
        (
            lambda r: ip_network((r.META["REMOTE_ADDR"], 16), False),
            ["10.1.2.3", "10.1.9.9"],
            "10.2.0.1",
        ),
    ],
)
def test_a_network_is_one_counter(keyed, client, key, together, apart):
    keyed(key)
    sent = [left(client.get("/ok/", REMOTE_ADDR=ip)) for ip in [*together, apart]]
    assert sent == [*range(49, 49 - len(together), -1), 49]


@pytest.mark.parametrize("key", ["route", lambda request: request.resolver_match.view_name])
def test_each_endpoint_can_count_apart(keyed, web, key):
    keyed(["ip", key])
    assert [left(web.get(url)) for url in ("/items/1/", "/items/2/", "/ok/")] == [49, 48, 49]


@pytest.mark.parametrize("stored", ["Token k", "token k", "Token  k", "TOKEN k"])
def test_an_authorization_header_is_one_value_however_its_scheme_is_spelled(
    db, keyed, client, stored
):
    keyed("header:Authorization")
    spellings = [
        {"Authorization": value} for value in ("Token k", "token k", "Token  k", "tOken\tk")
    ]
    assert [left(client.get("/ok/", headers=headers)) for headers in spellings] == [49, 48, 47, 46]
    Override.objects.create(action="block", subject=opaque(stored))
    assert {client.get("/ok/", headers=headers).status_code for headers in spellings} == {403}
    assert left(client.get("/ok/", headers={"Authorization": "Token K"})) == 49


UUID = "0b9bd5f0-6f53-4b7c-9d5e-3f6f0f1c2a3b"


@pytest.mark.parametrize(
    "spellings", [["7", "07", "007", "+7"], [UUID, UUID.upper(), UUID.replace("-", "")]]
)
def test_an_id_is_one_value_however_a_loose_pattern_passes_it(db, keyed, mount, client, spellings):
    keyed("url:pk")
    mount(re_path(r"^things/(?P<pk>[^/.]+)/$", ok))
    sent = [left(client.get(f"/things/{pk}/")) for pk in spellings]
    assert sent == [49, 48, 47, 46][: len(spellings)]
    Override.objects.create(action="block", subject=opaque(spellings[0]))
    assert statuses(client, f"/things/{spellings[1]}/", 1) == [403]
