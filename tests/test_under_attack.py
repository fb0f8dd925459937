"""Runs the code of docs/under-attack.md as printed. tests/live/test_nginx.py has the crowd."""

import sys
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
from django import forms
from django.contrib.auth.models import Group
from django.test import Client
from rest_framework.authtoken.models import Token

from django_throttlekit import RateLimited, limiter
from django_throttlekit.signals import limit_reached
from tests.logins import views
from tests.logins.conftest import GUARD, MODEL, attempts
from tests.support import statuses
from tests.support.samples import run

pytestmark = pytest.mark.django_db


@pytest.fixture
def section(recipe, configure, clock):
    return partial(recipe, page="docs/under-attack.md")


def test_a_scanner_is_banned_until_the_command_lifts_it(section):
    blocks, scanner = section("A scanner"), Client(REMOTE_ADDR="203.0.113.9")
    paths = "/.env", "/.git/config", "/ok/", "/wp-login.php", "/ok/"
    assert [scanner.get(path).status_code for path in paths] == [404, 404, 200, 429, 429]
    run(blocks["sh"])
    assert scanner.get("/ok/").status_code == 200


def test_a_noisy_tenant_is_held_back_alone(section, clock):
    section("One noisy tenant")
    acme, globex = (Group.objects.create(name=name) for name in ("acme", "globex"))

    def member_of(organisation, name):
        token = Token.objects.create(user=organisation.user_set.create(username=name))
        return Client(headers={"Authorization": f"Token {token}"})

    ada, bob, stranger = member_of(acme, "ada"), member_of(acme, "bob"), member_of(globex, "eve")

    def answers():
        return [member.get("/api/").status_code for member in (ada, bob, stranger)]

    with ExitStack() as in_flight:
        for _ in range(4):
            in_flight.enter_context(limiter.reserve("tenant", acme))
        assert answers() == [429, 429, 200]
    assert limiter.hit("tenant", acme, 595)
    assert answers() == [200, 429, 200]
    clock.advance(60)
    sys.modules["myapp.tenants"].suspend(acme)
    assert (answers(), ada.get("/ok/").status_code) == ([429, 429, 200], 200)
    assert limiter.unblock(acme)
    assert answers() == [200, 200, 200]
    assert Client().get("/api/").status_code == 200


def test_a_lockout_mails_an_existing_user_once_a_day(
    section, settings, mount, django_user_model, mailoutbox, request
):
    settings.AUTHENTICATION_BACKENDS = [GUARD, MODEL]
    section("A mail on lockout")
    receiver = sys.modules["myapp.lockouts"].tell_the_owner
    request.addfinalizer(lambda: limit_reached.disconnect(receiver))
    mount(login=views.Login.as_view())
    django_user_model.objects.create_user("ada", "ada@example.com", "right")
    assert attempts(6, "nobody@example.com")[-1] == 429
    assert mailoutbox == []
    for guesser in "192.0.2.1", "192.0.2.2":
        assert attempts(10, "ada", ip=guesser)[-1] == 429
    assert [mail.to for mail in mailoutbox] == [["ada@example.com"]]


def test_a_captcha_takes_the_place_of_a_refusal(section, settings, mount, client, monkeypatch):
    sent = []

    class Plain(forms.Form):
        text = forms.CharField()

        def send(self):
            sent.append(self.cleaned_data["text"])

    class WithCaptcha(Plain):
        captcha = forms.RegexField("^solved$")

    theirs = SimpleNamespace(ContactForm=Plain, ContactFormWithCaptcha=WithCaptcha)
    monkeypatch.setitem(sys.modules, "myapp.forms", theirs)
    section("A CAPTCHA in place of a refusal")
    mount(contact=sys.modules["myapp.views"].contact)
    loader = ("django.template.loaders.locmem.Loader", {"contact.html": "{{ form }}"})
    settings.TEMPLATES = [
        {**settings.TEMPLATES[0], "APP_DIRS": False, "OPTIONS": {"loaders": [loader]}}
    ]
    assert statuses(client, "/contact/", 5) == [200] * 5
    *_, fourth = (client.post("/contact/", {"text": text}) for text in "abcd")
    assert (fourth.status_code, sent) == (200, ["a", "b", "c"])
    assert 'name="captcha"' in fourth.text and 'value="d"' in fourth.text
    client.post("/contact/", {"text": "d", "captcha": "solved"})
    assert sent[3:] == ["d"]


@pytest.fixture
def partner_calls(section, clock, monkeypatch):
    """Sends one order to a partner whose first answer is a 429. Gives the times of its calls."""

    def send_order(retry_after):
        began, calls = clock.time(), []

        def send(order_id):
            calls.append(round(clock.time() - began))
            status = 429 if len(calls) == 1 else 200
            return SimpleNamespace(status_code=status, headers={"Retry-After": retry_after})

        sys.modules["myapp"].partner = SimpleNamespace(send=send)
        section("Pausing after a partner's 429")
        assert sys.modules["myapp.orders"].send_order(7).status_code == 200
        return calls

    monkeypatch.setattr(limiter.time, "sleep", clock.advance)
    return send_order


@pytest.mark.parametrize(
    ("retry_after", "pause"), [("4", 4), ("0", 0), ("Fri, 15 Jan 2027 08:00:04 GMT", 30)]
)
def test_a_partners_429_pauses_the_next_call(partner_calls, retry_after, pause):
    assert partner_calls(retry_after) == [0, pause]


def test_a_pause_that_outlasts_the_timeout_raises(partner_calls):
    with pytest.raises(RateLimited):
        partner_calls("3600")
