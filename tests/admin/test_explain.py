import io

import pytest
from django.core.management import call_command
from rest_framework.authtoken.models import Token
from rest_framework.permissions import IsAuthenticated

from django_throttlekit import limiter, ratelimit
from django_throttlekit.models import Denial, Override
from django_throttlekit.support.explain import explain
from tests.project.views import Api, ok
from tests.support import statuses
from tests.support.forms import ADMIN
from tests.support.servers import Redis

pytestmark = pytest.mark.django_db


def test_explain_shows_what_applies_and_spends_nothing(configure, mount, admin_client, admin_user):
    configure(
        site={"rate": "5/h", "paths": "/a/", "key": "user"},
        keyed={"rate": "1/h", "paths": "/a/", "key": "header:X-Key"},
    )
    mount(a=ratelimit("3/h", method="POST", group="view")(ok))
    limiter.hit("site", admin_user, 2)
    limiter.hit("keyed", "hunter2")
    Override.objects.create(action="rate", subject="ip:192.0.2.0/24", policy="view", rate="7/h")
    asked = {
        "method": "POST",
        "path": "https://example.com/a/?x=1",
        "ip": "192.0.2.1",
        "user": "admin",
        "value": "hunter2",
    }
    for _ in range(2):
        response = admin_client.post(f"{ADMIN}explanation/", asked)
        found = response.context["found"]
        assert [(p.policy, p.limits[0].remaining, bool(p.override)) for p in found.policies] == [
            ("site", 3, False),
            ("keyed", 0, False),
            ("view", 7, True),
        ]
    assert ("would be denied" in response.text, Denial.objects.exists()) == (True, False)
    assert "not an address" in admin_client.post(f"{ADMIN}explanation/", {**asked, "ip": "x"}).text


def test_with_the_store_down_it_says_so_first_and_gives_no_figures(settings, configure):
    configure(
        site={"rate": "1000/h", "paths": "/ok/"},
        strict={"rate": "5/h", "paths": "/async/", "on_store_error": "deny"},
    )
    with Redis() as server:
        settings.CACHES = {"default": server.cache()}
        assert explain("GET", "/ok/", "192.0.2.1").policies[0].limits[0].remaining == 1000
    out = io.StringIO()
    call_command("throttlekit", "explain", "/ok/", stdout=out)
    assert out.getvalue().splitlines()[1].startswith("The store is down")
    assert "1000 left" not in out.getvalue()
    assert "“strict” answers this request with a 503" in explain("GET", "/async/", "::1").reason


def test_a_path_without_its_slash_is_explained_where_it_leads(configure):
    configure(site={"rate": "0/h", "paths": "/ok/"})
    found = explain("GET", "/ok", "192.0.2.1")
    assert (found.outcome, "this is about /ok/" in found.notes[0]) == ("denied", True)
    assert "404" in explain("GET", "/nowhere/", "192.0.2.1").notes[0]


@pytest.mark.parametrize("key", ["user", "header:Authorization", lambda request: request.auth])
@pytest.mark.parametrize("typed", ["{}", " token {} "])
def test_a_token_stands_for_the_requests_that_carry_it(configure, client, admin_user, key, typed):
    configure(api={"rate": "1/h", "paths": "/api/", "key": key})
    token = Token.objects.create(user=admin_user).key
    assert explain("GET", "/api/", "192.0.2.1", value=typed.format(token)).outcome == "allowed"
    assert statuses(client, "/api/", 2, headers={"Authorization": f"Token {token}"}) == [200, 429]
    found = explain("GET", "/api/", "192.0.2.1", value=typed.format(token))
    assert (found.outcome, found.notes) == ("denied", ["The token is that of admin."])


def test_a_bare_token_is_found_under_its_scheme_or_said_to_be_unused(configure, client):
    configure(
        keyed={"rate": "1/h", "paths": "/ok/", "key": "header:Authorization"},
        members={"rate": "1/h", "paths": "/async/", "key": "user"},
    )
    client.get("/ok/", headers={"Authorization": "Bearer abc"})
    assert explain("GET", "/ok/", "192.0.2.1", value="abc").outcome == "denied"
    assert "no policy here counts by" in explain("GET", "/async/", "::1", value="abc").notes[0]


def test_a_block_is_explained_with_its_end_and_its_note(admin_client, clock):
    end = "2027-01-15T10:00Z"
    Override.objects.create(action="block", subject="ip:192.0.2.0/24", expires_at=end, note="<b>x")
    asked = {"method": "GET", "path": "/ok/", "ip": "192.0.2.1"}
    assert (
        "blocked by a block on 192.0.2.0/24, for 2 hours (until Jan. 15, 2027, 10 a.m. UTC). "
        "Its note says: &lt;b&gt;x"
    ) in admin_client.post(f"{ADMIN}explanation/", asked).text


@pytest.mark.parametrize("asked", [{"value": " Admin"}, {"user": True}])
def test_a_login_that_the_guard_refuses_is_told(guard, client, admin_user, asked):
    def found(path="/signin/", ip="127.0.0.1"):
        return explain("POST", path, ip, asked.get("user") and admin_user, asked.get("value", ""))

    wrong = {"data": {"username": "admin", "password": "wrong"}}
    assert statuses(client, "/signin/", 5, "post", **wrong) == [200] * 5
    assert "if its view checks a password: This request would be denied" in found().notes[0]
    assert found("/admin/login/").outcome == "denied"
    assert statuses(client, "/signin/", 1, "post", **wrong) == [429]
    assert "denied by the policy “login:client”, for 15 minutes" in found().reason
    assert (found(ip="192.0.2.1").outcome, found("/ok/").outcome) == ("allowed", "allowed")


@pytest.mark.parametrize("asked", [{"value": "Ada"}, {"user": "ada@example.com"}])
def test_a_login_is_explained_by_name_and_for_an_unknown_browser(guard, admin_client, ada, asked):
    login = {"method": "POST", "path": "/admin/login/", "ip": "192.0.2.1"}
    text = admin_client.post(f"{ADMIN}explanation/", {**login, **asked}).text
    assert ("192.0.2.1 + ada as typed" in text.lower(), "typed value" in text) == (True, False)
    assert "One that has is counted apart" in text
    call_command(
        "throttlekit",
        "explain",
        "POST",
        "/admin/login/",
        "--key",
        "ada",
        stdout=(out := io.StringIO()),
    )
    assert "login:account (ada as typed)" in out.getvalue()


@pytest.mark.parametrize("key", ["user", "ip", "header:Authorization"])
@pytest.mark.parametrize("typed", ["wrong", "Token wrong"])
def test_a_wrong_token_gets_the_views_answer(mount, configure, client, key, typed):
    configure(api={"rate": "0/h", "key": key})
    mount(a=type("Scoped", (Api,), {"throttle_scope": "api"}).as_view())
    assert statuses(client, "/a/", 1, headers={"Authorization": "Token wrong"}) == [401]
    found = explain("GET", "/a/", "192.0.2.1", value=typed)
    assert (found.outcome, "answers 401" in found.reason, found.notes) == (
        "unauthenticated",
        True,
        [],
    )
    assert explain("GET", "/a/", "192.0.2.1").outcome == "denied"


def test_the_middleware_comes_before_a_wrong_token_and_a_headers_value_is_no_token(configure):
    configure(site={"rate": "0/h", "paths": "/api/"})
    assert explain("GET", "/api/", "192.0.2.1", value="wrong").outcome == "denied"
    configure(keyed={"rate": "1/h", "paths": "/api/", "key": "header:X-Key"})
    assert explain("GET", "/api/", "192.0.2.1", value="abc").outcome == "allowed"


def test_a_view_that_needs_a_user_answers_a_stranger_first(mount, admin_user):
    mount(a=Api.as_view(permission_classes=[IsAuthenticated]))
    assert explain("GET", "/a/", "::1").outcome == "unauthenticated"
    assert explain("GET", "/a/", "::1", admin_user).outcome == "allowed"


def test_shedding_is_told_to_those_whom_it_can_reach(configure, admin_user):
    configure(search={"paths": "/ok/", "max_wait": "200ms", "tiers": {"user": None}})
    found = explain("GET", "/ok/", "::1")
    assert found.outcome == "allowed"
    assert found.notes == ["“search” sheds it with a 503 if it waits over 200ms for a worker."]
    assert explain("GET", "/ok/", "::1", admin_user).notes == []


def test_a_ban_is_told_before_and_after(configure, client):
    configure(probes={"rate": "0/h", "paths": "/ok/", "ban": "1d"})
    assert "brings a ban from the whole site" in explain("GET", "/ok/", "192.0.2.1").notes[0]
    client.get("/ok/", REMOTE_ADDR="192.0.2.1")
    assert "by a ban on 192.0.2.1 for going over" in explain("GET", "/async/", "192.0.2.1").reason


def test_a_cost_that_cannot_be_read_is_shown_as_a_refusal(configure, admin_client):
    configure(site={"rate": "9/h", "paths": "/ok/", "cost": lambda r: int(r.GET["n"])})
    page = admin_client.post(f"{ADMIN}explanation/", {"method": "GET", "path": "/ok/", "ip": "::1"})
    assert [words in page.text for words in ("tk-refused", "a 400", "no body")] == [True] * 3
    assert explain("GET", "/ok/?n=2", "::1").outcome == "allowed"
