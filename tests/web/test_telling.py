"""`headers`, `message` and `limit_reached`: what a client and the project are told."""

from uuid import uuid4

import pytest
from django.urls import path
from django.utils.translation import gettext_lazy
from ninja import NinjaAPI

from django_throttlekit import Policy, drf, limiter, ninja
from django_throttlekit.models import Override, StoredPolicy
from django_throttlekit.runtime.lifetime import current_runtime, discard_runtime
from django_throttlekit.signals import limit_reached
from tests.logins.conftest import GUARD, MODEL
from tests.logins.views import Login
from tests.project.views import Api
from tests.support import statuses

pytestmark = pytest.mark.django_db
TEXT = 'Check <b>your</b> "inbox" first.'


def numbers(response):
    return {name: value for name, value in response.items() if "ratelimit" in name.lower()}


@pytest.fixture
def heard():
    found = []

    def hear(sender, signal, **arguments):
        found.append(arguments)

    limit_reached.connect(hear)
    yield found
    limit_reached.disconnect(hear)


def test_a_policy_can_keep_its_numbers_out_of_the_headers(configure, web, clock):
    configure(quiet={"rate": "1/h", "paths": "/ok/", "headers": False})
    allowed, refused = web.get("/ok/"), web.get("/ok/")
    assert (numbers(allowed), numbers(refused), refused["Retry-After"]) == ({}, {}, "3600")


def test_other_policies_keep_theirs(configure, client, clock):
    configure(quiet={"rate": "1/h", "paths": "/ok/"}, site={"rate": "9/min", "paths": "/*"})
    StoredPolicy.objects.create(name="quiet", headers=False)
    for response in client.get("/ok/"), client.get("/ok/"):
        assert (response["RateLimit"], response["X-RateLimit-Limit"]) == ('"site";r=8;t=60', "9")


@pytest.mark.parametrize("text", [TEXT, gettext_lazy(TEXT)])
def test_a_message_is_text_in_every_answer(configure, mount, client, text):
    policy = Policy("reset", "0/h", message=text)
    api = NinjaAPI(throttle=ninja.PolicyThrottle(policy), urls_namespace=uuid4().hex)
    api.get("/")(lambda request: {})
    mount(
        path("ninja/", api.urls),
        drf=Api.as_view(throttle_classes=[drf.PolicyThrottle.using(policy)]),
    )
    configure(plain={"rate": "0/h", "paths": "/ok/", "message": text})
    assert [client.get(at).json()["detail"] for at in ("/ok/", "/drf/", "/ninja/")] == [TEXT] * 3
    page = client.get("/ok/", headers={"Accept": "text/html"}).text
    assert "Check &lt;b&gt;your&lt;/b&gt; &quot;inbox&quot; first." in page


def test_drf_names_the_one_of_several_limits_that_refused(configure, mount, client, clock):
    throttle = drf.PolicyThrottle.using(Policy("api", "9/min, 5/h, 1/month"))
    mount(drf=Api.as_view(throttle_classes=[throttle]))
    client.get("/drf/")
    assert client.get("/drf/").json()["detail"] == (
        'Request was throttled by the limit "api-month" (1/month). Try again in 16 days 16 hours.'
    )


@pytest.mark.parametrize(("rate", "quiet"), [("1/s", 60), ("1/h", 3600)])
def test_the_signal_is_sent_once_for_the_wait_or_a_minute(
    configure, client, heard, clock, rate, quiet
):
    configure(site={"rate": rate, "paths": "/ok/"})
    statuses(client, "/ok/", 20)
    discard_runtime()  # another worker
    clock.advance(quiet - 1)
    statuses(client, "/ok/", 20)
    [first] = heard
    assert (first["subject"], first["outcome"]) == ("ip:127.0.0.1", "denied")
    assert (first["decision"].policy, first["request"].path) == ("site", "/ok/")
    clock.advance(1)
    statuses(client, "/ok/", 3)
    assert len(heard) == 2


def test_a_repeated_denial_makes_no_store_call_for_the_signal(configure, heard, monkeypatch):
    policy, stores, calls = Policy("p", "0/h"), current_runtime().stores, []
    run = stores.run
    monkeypatch.setattr(stores, "run", lambda *given: calls.append(1) or run(*given))
    assert not any(limiter.hit(policy, "a") for _ in range(10))
    assert (len(heard), len(calls)) == (1, 11)


def test_a_block_or_a_dry_run_sends_no_signal(configure, client, heard):
    configure(site={"rate": "0/h", "paths": "/ok/", "dry_run": True})
    Override.objects.create(action="block", subject="ip:192.0.2.1")
    assert [client.get("/ok/", REMOTE_ADDR=f"192.0.2.{n}").status_code for n in (1, 2)] == [
        403,
        200,
    ]
    assert heard == []


def test_a_lockout_is_told_once_with_the_name_and_shows_no_numbers(
    settings, configure, mount, client, heard
):
    settings.AUTHENTICATION_BACKENDS = [GUARD, MODEL]
    mount(login=Login.as_view())
    answers = [client.post("/login/", {"username": "Ada", "password": "x"}) for _ in range(55)]
    assert [each["username"] for each in heard] == ["Ada"]
    assert (answers[-1].status_code, numbers(answers[-1])) == (429, {})
