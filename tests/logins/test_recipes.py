"""Runs the code in the README, docs/logins.md and docs/moving.md as it is printed."""

import sys

import pytest
from django.contrib.auth.views import LoginView, PasswordChangeView, PasswordResetView
from django.core import checks
from django.http import HttpResponse
from django.urls import include, path
from graphene_django.views import GraphQLView
from ninja import NinjaAPI

from django_throttlekit import Policy, RateLimited
from django_throttlekit.ninja import PolicyThrottle
from tests.logins.conftest import ELSEWHERE, RIGHT, attempt, attempts, spread
from tests.support import statuses
from tests.support.samples import load, samples

pytestmark = pytest.mark.django_db
PAGE = "docs/logins.md"


@pytest.fixture
def after_the_readme(settings, mount):
    """after_the_readme(code) applies the README's settings, with the code pasted below them."""

    def apply(code=""):
        before = "INSTALLED_APPS, MIDDLEWARE = [], []\n"
        pasted = load(before + samples("README.md")["settings.py"] + code)
        settings.THROTTLEKIT = pasted.THROTTLEKIT
        settings.AUTHENTICATION_BACKENDS = pasted.AUTHENTICATION_BACKENDS
        assert [m for m in checks.run_checks(tags=["throttlekit"]) if m.level > checks.INFO] == []

    mount(login=LoginView.as_view(template_name="admin/login.html"))
    return apply


def test_strangers_can_neither_guess_nor_lock_the_owner_out(recipe, ada, client):
    recipe("Protect logins", PAGE)
    assert attempt(password=RIGHT, ip=ELSEWHERE, browser=client) == 302
    assert attempts(6) == [200] * 5 + [429]
    assert spread(26) == [200] * 25 + [429]
    assert attempt(password=RIGHT, browser=client) == 302


def test_changed_limits(after_the_readme, client, clock):
    after_the_readme(samples(PAGE, "Change the limits")["settings.py"])
    *passed, refused = (client.post("/login/", {"username": "a", "password": "b"}) for _ in "1234")
    assert ([each.status_code for each in passed], refused["Retry-After"]) == ([200] * 3, "900")


def test_tries_left(recipe, mount, client):
    recipe("Protect logins", PAGE)
    recipe("Tell how many tries are left", PAGE)
    mount(login=sys.modules["myapp.views"].LoginView.as_view(template_name="admin/login.html"))
    assert "Tries left: 4." in client.post("/login/", {"username": "a", "password": "b"}).text


@pytest.mark.parametrize("prefix", ["", "accounts/"])
def test_the_readme_limits_reset_mails_and_old_passwords(
    after_the_readme, mount, client, ada, mailoutbox, prefix
):
    mount(path(prefix, include("django.contrib.auth.urls")))
    after_the_readme()
    ada.email = "ada@example.com"
    ada.save()
    for n in range(5):
        client.post(f"/{prefix}password_reset/", {"email": ada.email}, REMOTE_ADDR=f"192.0.2.{n}")
    assert len(mailoutbox) == 3
    client.force_login(ada)
    assert statuses(client, f"/{prefix}password_change/", 11, "post") == [200] * 10 + [429]
    assert client.post("/admin/password_change/").status_code == 429


def test_password_reset_and_change_at_other_paths(after_the_readme, mount, client, ada):
    reset, change = PasswordResetView.as_view(success_url="/"), PasswordChangeView.as_view()
    mount(
        path("forgot/", reset, name="password_reset"), path("new/", change, name="password_change")
    )
    after_the_readme(samples(PAGE, "Password reset and change")["settings.py"])

    def ask(email, ip):
        return client.post("/forgot/", {"email": email}, REMOTE_ADDR=ip).status_code

    assert [ask("a@example.com", f"192.0.2.{n}") for n in range(4)] == [302] * 3 + [429]
    assert [ask(f"{n}@example.com", ELSEWHERE) for n in range(11)] == [302] * 10 + [429]
    client.force_login(ada)
    assert statuses(client, "/new/", 10, "post") == [200] * 10
    assert client.post("/admin/password_change/").status_code == 429


def test_sign_up_and_codes(recipe, mount, client, ada):
    mount(signup=lambda request: HttpResponse())
    recipe("Sign-up and one-time codes")
    assert statuses(client, "/signup/", 11, "post") == [200] * 10 + [429]
    code_is_right = sys.modules["myapp.codes"].code_is_right
    assert all(code_is_right(ada, "123", "123") for _ in range(7))
    assert not any(code_is_right(ada, "000", "123") for _ in range(5))
    with pytest.raises(RateLimited):
        code_is_right(ada, "123", "123")


def test_each_of_a_batch_of_mutations_counts(
    recipe, mount, client, ada, person, hashed, mailoutbox
):
    recipe("Protect logins", PAGE)
    recipe("A GraphQL mutation")
    mount(graphql=GraphQLView.as_view(schema=sys.modules["myapp.schema"].schema))
    person("eve")

    def send(fields):
        query = " ".join(f"m{n}: {field}" for n, field in enumerate(fields))
        answer = client.post("/graphql/", {"query": f"mutation {{ {query} }}"}).json()
        assert "Retry in" in answer["errors"][0]["message"]
        return list(answer["data"].values())

    hashed.clear()
    pair = [
        'signIn(username: "ada", password: "x")',
        f'signIn(username: "eve", password: "{RIGHT}")',
    ]
    assert send(pair * 7) == [False, True] * 5 + [None, True] * 2
    assert len(hashed) == 12
    assert send(['invite(email: "ben@example.com")'] * 5) == [True] * 3 + [None] * 2
    assert len(mailoutbox) == 3


def test_a_helper_that_was_decorated(recipe, mount, client, mailoutbox):
    recipe("A decorated helper", "docs/moving.md")
    mount(invite=sys.modules["myapp.views"].invite)
    said = [client.post("/invite/", {"email": "ben@example.com"}).text for _ in range(4)]
    assert (said, len(mailoutbox)) == (["Sent."] * 3 + ["No more invitations for now."], 3)


def test_the_policy_for_ninjas_anonymous_throttle(mount, client, ada):
    throttle = PolicyThrottle(Policy("anonymous", "10/min", tiers={"user": None}))
    api = NinjaAPI(throttle=throttle, urls_namespace="moving")
    api.get("/open")(lambda request: None)
    api.get("/own", auth=lambda request: ada)(lambda request: None)
    mount(path("ninja/", api.urls))
    assert statuses(client, "/ninja/open", 11) == [200] * 10 + [429]
    assert statuses(client, "/ninja/own", 11) == [200] * 11
