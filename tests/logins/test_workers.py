"""The guard under real workers, with the real packages."""

import base64
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from urllib.parse import urlencode

import pytest

from django_throttlekit.logins.browsers import COOKIE
from tests.logins.conftest import GUARD, RIGHT
from tests.project import settings as project
from tests.support import servers
from tests.support.site import Site

ADAPTER = "tests.logins.people.adapters.AccountAdapter"
NAMES = [f"user{n}" for n in range(30)]
PREPARE = f"""
from allauth.account.forms import default_token_generator as tokens
from allauth.account.models import EmailAddress
from allauth.account.utils import user_pk_to_url_str as uid
from django.core.management import call_command
from oauth2_provider.models import Application
from tests.logins.people.models import Person
call_command("migrate", verbosity=0)
for name in {[*NAMES, "forgetful"]}:
    person = Person(username=name, email=name + "@example.com")
    person.set_password({RIGHT!r})
    person.save()
    EmailAddress.objects.create(user=person, email=name + "@work.example", verified=True)
Application(client_id="app", client_type="public", authorization_grant_type="password").save()
print(f"/accounts/password/reset/key/{{uid(person)}}-{{tokens.make_token(person)}}/")
"""
_names, _addresses = iter(NAMES), (f"203.0.{n >> 8}.{n & 255}" for n in count(256))


def people(server, **more):
    apps = [app for app in project.INSTALLED_APPS if app != "django.contrib.admin"]
    ours = ["allauth", "allauth.account", "allauth.mfa", "oauth2_provider", "tests.logins.people"]
    allauths = "allauth.account.auth_backends.AuthenticationBackend"
    return Site(
        server,
        INSTALLED_APPS=[*apps, *ours],
        MIDDLEWARE=["allauth.account.middleware.AccountMiddleware", *project.MIDDLEWARE],
        AUTHENTICATION_BACKENDS=[GUARD, allauths],
        AUTH_USER_MODEL="people.Person",
        ROOT_URLCONF="tests.logins.people.urls",
        PASSWORD_HASHERS=["tests.logins.people.hashers.Slow"],
        SECRET_KEY="long enough to sign a web token with",
        ACCOUNT_LOGIN_METHODS=["email", "username"],
        ACCOUNT_EMAIL_VERIFICATION="none",
        ALLAUTH_TRUSTED_PROXY_COUNT=1,
        migrate=False,
        **more,
    )


@pytest.fixture(scope="module")
def site():
    with servers.Redis() as redis:
        more = {"CACHES": {"default": redis.cache()}, "THROTTLEKIT": {"STORE_TIMEOUT": 10}}
        made = people("gunicorn", workers=2, ACCOUNT_ADAPTER=ADAPTER, **more)
        made.reset_link = made.shell(PREPARE)
        with made as running:
            yield running


@pytest.fixture(scope="module")
def asgi_site(site):
    """The same users, counted in the embedded store, and with allauth's limits as they come."""
    more = {"DATABASES": site.settings["DATABASES"], "THROTTLEKIT": {"STORE_TIMEOUT": 10}}
    with people("uvicorn", workers=2, **more) as running:
        yield running


def post(site, path, ip, cookie="", **fields):
    headers = {
        "Content-Type": "application/x-www-form-urlencoded",
        "Cookie": f"csrftoken={'x' * 32}; {cookie}",
        "X-CSRFToken": "x" * 32,
    }
    return site.request(path, ip, "POST", urlencode(fields), headers)


def cookie(response, name):
    sent = [text.split(";")[0] for text in response.headers.get_all("Set-Cookie")]
    return next(text for text in sent if text.startswith(name))


def at_once(send, items):
    with ThreadPoolExecutor(40) as pool:
        return Counter(response.status for response in pool.map(send, items))


@pytest.mark.parametrize(("server", "path"), [("site", "/jwt/"), ("asgi_site", "/alogin/")])
def test_parallel_guesses_reach_the_password_check_exactly_as_allowed(request, server, path):
    site = request.getfixturevalue(server)

    def send(name, ip, password="guess", sent=""):
        return post(site, path, ip, sent, email=f"{name}@example.com", password=password)

    def checks_for(name, addresses):
        before = site.log().count("password checked")
        answers = at_once(lambda ip: send(name, ip), addresses)
        return site.log().count("password checked") - before, answers[429]

    assert checks_for(next(_names), [next(_addresses)] * 100) == (5, 95)
    name = next(_names)
    known = cookie(send(name, next(_addresses), RIGHT), COOKIE)
    assert checks_for(name, [next(_addresses) for _ in range(200)]) == (30, 170)
    assert send(name, next(_addresses), RIGHT).status == 429
    assert send(name, next(_addresses), RIGHT, known).status in (200, 302)
    stolen = at_once(lambda ip: send(name, ip, sent=known), [next(_addresses) for _ in range(20)])
    assert stolen[429] == 15


@pytest.mark.parametrize("server", ["site", "asgi_site"])
def test_parallel_right_passwords_all_pass(request, server):
    site, ip = request.getfixturevalue(server), next(_addresses)
    sent = base64.b64encode(f"{next(_names)}@example.com:{RIGHT}".encode()).decode()
    headers = {"Authorization": f"Basic {sent}"}
    assert site.flood("/basic/", 20, 20, ip=ip, headers=headers) == {200: 20}


@pytest.mark.parametrize(
    ("path", "field", "suffix", "wrong", "right"),
    [
        ("/login/", "username", "@example.com", 200, 302),
        ("/accounts/login/", "login", "", 200, 302),
        ("/accounts/login/", "login", "@example.com", 200, 302),
        ("/accounts/login/", "login", "@work.example", 200, 302),
        ("/jwt/", "email", "@example.com", 401, 200),
        ("/oauth/", "username", "@example.com", 400, 200),
    ],
)
def test_each_package_limits_only_the_account_that_is_guessed(
    site, path, field, suffix, wrong, right
):
    ada, ben, ip = next(_names), next(_names), next(_addresses)
    junk = (f"junk{n}" for n in count())

    def send(name, password, ip=ip, sent=""):
        fields = {"username": next(junk), field: name + suffix, "password": password}
        return post(site, path, ip, sent, grant_type="password", client_id="app", **fields)

    assert [send(ada, "guess").status for _ in range(2)] == [wrong] * 2
    known = cookie(send(ada, RIGHT), COOKIE)
    assert [send(ada, "guess").status for _ in range(5)] == [wrong] * 5
    refused = send(ada, RIGHT)
    assert (refused.status, int(refused.headers["Retry-After"]) > 600) == (429, True)
    assert send(ben, RIGHT).status == send(ada, RIGHT, sent=known).status == right


def test_allauths_reset_and_commands_end_a_lockout(site):
    name, ip = "forgetful", next(_addresses)

    def send(password):
        return post(site, "/accounts/login/", ip, login=f"{name}@work.example", password=password)

    def reset_by_link():
        opened = site.request(site.reset_link)
        session = cookie(opened, "sessionid")
        post(site, opened.headers["Location"], None, session, password1=RIGHT, password2=RIGHT)

    def change_in_a_shell():
        find = (
            f"from tests.logins.people.models import *; p = Person.objects.get(username={name!r})"
        )
        site.shell(f"{find}; p.set_password({RIGHT!r}); p.save()")

    def command():
        site.manage("throttlekit", "reset", "--user", name)

    for end in reset_by_link, change_in_a_shell, command:
        assert [send("guess").status for _ in range(6)] == [200] * 5 + [429]
        end()
        assert send(RIGHT).status == 302


def test_with_allauths_own_limit_on_the_guard_counts_and_a_check_says_what_to_set(site, asgi_site):
    ada, ben, ip = f"{next(_names)}@example.com", f"{next(_names)}@example.com", next(_addresses)

    def allauth(name, password):
        return post(asgi_site, "/accounts/login/", ip, login=name, password=password)

    def plain(name, password, sent=""):
        return post(asgi_site, "/alogin/", ip, sent, username=name, password=password).status

    known = cookie(allauth(ada, RIGHT), COOKIE)
    assert [allauth(ada, "guess").status for _ in range(5)] == [200] * 5
    assert (plain(ada, RIGHT), plain(ada, RIGHT, known)) == (429, 302)
    assert [plain(ben, "guess") for _ in range(5)] == [200] * 5
    assert allauth(ben, RIGHT).status == 429
    assert "AllauthAdapterMixin" in asgi_site.manage("check").stderr
    assert "W024" not in site.manage("check").stderr


def test_allauth_still_limits_second_factors(site):
    name, ip = next(_names), next(_addresses)
    code = site.shell(
        "from tests.logins.people.models import Person\n"
        "from allauth.mfa.recovery_codes.internal.auth import RecoveryCodes\n"
        "from allauth.mfa.totp.internal.auth import TOTP, generate_totp_secret\n"
        f"person = Person.objects.get(username={name!r})\n"
        "TOTP.activate(person, generate_totp_secret())\n"
        "print(RecoveryCodes.activate(person).get_unused_codes()[0])"
    )
    first = post(site, "/accounts/login/", ip, login=name, password=RIGHT)
    session, page = cookie(first, "sessionid"), first.headers["Location"]
    answers = [post(site, page, ip, session, code=each) for each in [*["0"] * 50, code]]
    assert [b"Incorrect code" in answer.body for answer in answers] == [True] * 5 + [False] * 46
    assert answers[-1].status == 200


@pytest.mark.parametrize("limits", [False, {"login_failed": None}, {"login_failed": "10/m/ip"}])
def test_a_check_tells_those_whose_second_factor_has_no_limit(request, limits):
    site = people("gunicorn", ACCOUNT_ADAPTER=ADAPTER, ACCOUNT_RATE_LIMITS=limits)  # never started
    request.addfinalizer(lambda: shutil.rmtree(site.dir))
    assert "guess second-factor codes" in site.manage("check").stderr
