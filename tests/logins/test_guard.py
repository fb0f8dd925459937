"""What the guard counts, and how it refuses."""

import asyncio
import base64
import inspect
import logging
from functools import partialmethod
from unittest.mock import MagicMock, Mock

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth import aauthenticate, authenticate
from django.contrib.auth.backends import BaseBackend, ModelBackend
from django.contrib.auth.models import User
from django.core import checks
from django.core.exceptions import ValidationError
from django.db import InterfaceError, OperationalError
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from django.utils.deprecation import MiddlewareMixin
from django.views.debug import ExceptionReporter
from ninja import NinjaAPI
from ninja.security import HttpBasicAuth

from django_throttlekit import limiter, ratelimit
from django_throttlekit.auth import LoginGuard, tries_left
from django_throttlekit.logins import names
from django_throttlekit.models import Denial, Override, StoredPolicy
from django_throttlekit.policies import subjects
from tests.logins import views
from tests.logins.conftest import (
    ELSEWHERE,
    GUARD,
    HOME,
    MODEL,
    RIGHT,
    attempt,
    attempts,
    each,
    spread,
)

pytestmark = pytest.mark.usefixtures("guarded")
WRONG = {"username": "ada", "password": "guess"}
GOOD = {"username": "ada", "password": RIGHT}


def basic(password, **headers):
    sent = base64.b64encode(f"ada:{password}".encode()).decode()
    return Client().get("/basic/", headers={"Authorization": f"Basic {sent}", **headers})


@pytest.mark.parametrize(
    ("at", "wrong", "right"),
    [
        ("/login/", 200, 302),
        ("/admin/login/", 200, 302),
        ("/alogin/", 200, 302),
        ("/token/", 400, 200),
    ],
)
def test_five_failures_stop_one_client_at_one_account(ada, person, hashed, clock, at, wrong, right):
    person("ben", is_staff=True)
    assert attempts(5, at=at) == [wrong] * 5
    hashed.clear()
    assert (attempt(at=at), attempt(password=RIGHT, at=at), hashed) == (429, 429, [])
    assert attempt("ben", RIGHT, at=at) == attempt("ada", RIGHT, ELSEWHERE, at=at) == right
    clock.advance(15 * 60)
    assert attempt(password=RIGHT, at=at) == right


def test_a_refusal_is_the_usual_429_and_is_audited_once(web, ada):
    *_, refused = [web.post("/login/", WRONG) for _ in range(6)]
    assert (refused.status_code, refused["Retry-After"]) == (429, "900")
    assert refused.json()["violated-policies"] == ["login:client"]
    rows = Denial.objects.values_list("policy", "subject", "route", "count")
    assert list(rows) == [("login:client", f"ip:127.0.0.1+{subjects.typed('ada')}", "login/", 1)]


@pytest.mark.parametrize("accept", ["application/json", "text/html"])
@pytest.mark.parametrize("middleware", [True, False])
def test_basic_auth_is_refused_in_drfs_way(request, ada, accept, middleware):
    if not middleware:
        request.getfixturevalue("no_middleware")
    assert [basic(RIGHT).status_code for _ in range(8)] == [200] * 8
    assert [basic("guess").status_code for _ in range(5)] == [401] * 5
    refused = basic(RIGHT, Accept=accept)
    assert (refused.status_code, refused["Retry-After"]) == (429, "900")
    assert refused["Content-Type"].startswith(accept)
    assert Denial.objects.get().count == 1


def test_ninjas_basic_auth(mount, ada):
    class Passwords(HttpBasicAuth):
        def authenticate(self, request, username, password):
            return authenticate(request, username=username, password=password)

    api = NinjaAPI(auth=Passwords(), urls_namespace="logins")
    api.get("/")(lambda request: None)
    mount(path("basic/", api.urls))
    assert [basic(word).status_code for word in [RIGHT, *"abcdef"]] == [200] + [401] * 5 + [429]


@pytest.mark.parametrize("at", ["/login/", "/alogin/"])
def test_without_the_middleware_a_lockout_is_a_failed_login(no_middleware, ada, hashed, at):
    assert attempts(4, at=at) + attempts(7, password=RIGHT, at=at) == [200] * 4 + [302] * 7
    attempts(5, at=at)
    hashed.clear()
    assert (attempt(password=RIGHT, at=at), hashed) == (200, [])


def test_without_the_middleware_a_decorator_answers(no_middleware, mount):
    mount(each=ratelimit("100/h")(views.check_each))
    assert [each(WRONG) for _ in range(6)] == [401] * 5 + [429]


def basic_auth_middleware(get_response):
    return lambda request: views.check_each(request)


def test_in_another_middleware_a_lockout_is_a_failed_login(settings, ada):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.basic_auth_middleware"]
    assert [each(GOOD), each(*[WRONG] * 5), each(GOOD)] == [204, 401, 401]


class InProcessView(MiddlewareMixin):
    def process_view(self, request, *view):
        return views.check_each(request)


def test_a_lockout_in_another_middlewares_process_view_is_no_server_error(settings, ada):
    settings.MIDDLEWARE = [f"{__name__}.InProcessView", *settings.MIDDLEWARE]
    assert [each(GOOD), each(*[WRONG] * 5), each(GOOD)] == [204, 401, 400]


def test_a_projects_test_may_pass_a_mock_for_the_request(ada):
    assert authenticate(Mock(), **GOOD) == authenticate(MagicMock(), **GOOD) == ada


def test_one_address_cannot_try_many_accounts():
    assert [attempt(f"user{n}") for n in range(51)] == [200] * 50 + [429]


def test_many_addresses_cannot_try_one_account(ada):
    assert spread(32) == [200] * 30 + [429] * 2


def test_an_unknown_account_is_refused_alike_with_no_query(
    ada, django_assert_num_queries, configure
):
    configure(AUDIT=False)
    answers = []
    for name, ip in ("ada", HOME), ("nobody", ELSEWHERE):
        assert attempts(5, name, ip=ip) == [200] * 5
        with django_assert_num_queries(0):
            sent = {"username": name, "password": "guess"}
            refused = Client().post("/login/", sent, REMOTE_ADDR=ip)
        answers.append((refused.status_code, refused.content, dict(refused.headers)))
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    "spellings",
    [
        ["ada", "áda", "a\u0301da", " ADA ", "\uff41da", "a\u200dd\xada", "a\0da", "ađa"],
        ["ross", "roß", "ROẞ", "røss"],
        ["iris7", "\u0131r\u0131s7", "İRİS7", "iris\u0667"],
        ["ada", "ada" + "\u200d" * 2000, "a\u20dd\u20ddda", "ad\u0640a", "a\u0903da", "a\ufe70da"],
        ["ada7", "\u0363da7", "\U0001f150\ua77aa\u277c"],
        ["\u200d", "\u0301", "".join(map(chr, range(0x4E00, 0x7000)))],
    ],
)
def test_spellings_that_a_database_may_confuse_are_one_account(spellings):
    assert len(set(map(names.subject_of, spellings))) == 1


def test_different_names_are_different_accounts():
    different = "ada", "a da", "a.da", "राम", "रीमा", "李", "김", "기", "x" * 2000, "y" * 2000
    assert len(set(map(names.subject_of, different))) == len(different)


def test_accents_and_case_buy_no_guesses(ada):
    sent = [attempt(name) for name in ("ada", "áda", "ADA", "Àdá", "adä", "ada")]
    assert [*sent, attempt("adam")] == [200] * 5 + [429, 200]


@pytest.mark.parametrize("junk", ["email", "login", "phone", "account", "aaa", "token"])
def test_another_field_buys_no_guesses(ada, junk):
    assert [each({junk: f"junk{n}", **WRONG}) for n in range(6)] == [401] * 5 + [429]


def test_a_field_that_all_logins_share_is_not_an_account():
    assert {each({**WRONG, "username": f"u{n}", "site": "shop"}) for n in range(8)} == {401}


def test_values_that_are_not_text_count_as_the_database_reads_them():
    assert [each({**WRONG, "username": name}) for name in [7, "7"] * 3] == [401] * 5 + [429]
    for odd in ["ada"], {"a": 1}, True, 1.5, None, "":
        assert each({**WRONG, "username": odd}) == 401


def test_a_numeric_name_has_one_spelling(monkeypatch):
    monkeypatch.setattr(User, "USERNAME_FIELD", "id")
    assert [each({**WRONG, "username": "0" * n + "7"}) for n in range(6)] == [401] * 5 + [429]


def test_what_has_no_password_is_no_guess(configure, ada):
    configure(**{"login:address": {"rate": "1/h"}})
    for sent in {"token": "miss"}, {"remote_user": "ada"}, {**WRONG, "password": None}, {}:
        assert each(*[sent] * 2) == 401
    assert {each({"token": "miss"}, GOOD) for _ in range(7)} == {204}
    assert limiter.peek("login:account", "ada").remaining == 29


@pytest.mark.parametrize("secret", ["otp", "pw", "passwort"])
def test_any_secret_for_an_account_is_a_guess(secret):
    assert [each({"phone": "555", secret: n}) for n in range(6)] == [401] * 5 + [429]


def test_a_password_with_no_name_counts_by_address():
    assert [each(*[{"password": "guess"}] * 50), each({"password": "guess"})] == [401, 429]


def test_each_call_in_a_request_is_judged_by_itself(ada, person, hashed):
    person("eve")
    hashed.clear()
    own = {"username": "eve", "password": RIGHT}
    assert each(*[WRONG, own] * 20) == 429
    assert len(hashed) == 10


@pytest.mark.parametrize("at", ["/login/", "/alogin/", "/token/"])
def test_a_good_login_clears_the_clients_count(configure, ada, at):
    configure(**{"login:client": {"rate": "3/15min"}})
    sent = [
        attempt(password=word, at=at) for word in ("a", "b", RIGHT, "c", RIGHT, "d", "e", RIGHT)
    ]
    assert 429 not in sent
    assert limiter.peek("login:account", "ada").remaining == 27


class Badges(BaseBackend):
    def authenticate(self, request, badge=None, pin=None, **others):
        return None


class Raising(BaseBackend):
    def authenticate(self, request, username=None, password=None):
        raise ValidationError("Wrong password")


class ByEmail(BaseBackend):
    def authenticate(self, request, email, password):
        return authenticate(request, username=email.split("@")[0], password=password)


class SecondFactor(ModelBackend):
    def authenticate(self, request, username=None, password=None, otp=None):
        user = super().authenticate(request, username, password)
        return user if otp == "123" else None


class Static:
    @staticmethod
    def authenticate(request, token=None, **others):
        return User.objects.filter(username=token).first()


class Partial(BaseBackend):
    authenticate = partialmethod(lambda self, request, **given: User.objects.first())


class Proxy:
    def __getattr__(self, name):
        return getattr(Partial(), name)


class Waiting(BaseBackend):
    async def aauthenticate(self, request, username, password):
        await asyncio.sleep(0.01 if password != "hang" else 60)
        return User(pk=1, username=username) if password == RIGHT else None


@pytest.fixture
def backends(settings):
    def use(*classes):
        settings.AUTHENTICATION_BACKENDS = [
            GUARD,
            *(f"{c.__module__}.{c.__name__}" for c in classes),
        ]

    return use


def test_a_backend_with_its_own_name_for_the_account(backends):
    backends(Badges)
    sent = [each({"badge": "B7", "pin": n, "username": f"junk{n}"}) for n in range(6)]
    assert [*sent, each({"badge": "B8", "pin": 1})] == [401] * 5 + [429, 401]


def test_an_exception_is_a_failure_even_if_the_view_catches_it(backends):
    backends(Raising)
    assert attempts(6) == [200] * 5 + [429]


def test_a_password_that_cannot_be_hashed_clears_nothing(ada):
    attempts(4)
    with pytest.raises(UnicodeEncodeError):
        each({**WRONG, "password": "\ud800"})
    assert attempt() == 429


def test_a_backend_that_calls_authenticate_makes_one_attempt(backends, ada):
    backends(ByEmail, ModelBackend)
    sent = [each({"email": "ada@example.com", "password": word}) for word in [RIGHT, *"abcdef"]]
    assert sent == [204] + [401] * 5 + [429]
    assert limiter.peek("login:account", "ada").remaining == 29


def test_the_verdict_is_the_listed_backends_and_not_its_parents(backends, ada):
    backends(ModelBackend)
    assert each(GOOD) == 204
    backends(SecondFactor)
    assert [each({**GOOD, "otp": str(n)}) for n in range(6)] == [401] * 5 + [429]


def test_signing_in_as_another_clears_nothing_of_a_name_sent_along(backends, ada, person):
    backends(Static, ModelBackend)
    person("eve")
    assert [each(*[WRONG] * 4), each({**WRONG, "token": "eve"})] == [401, 204]
    assert [each(WRONG), each(WRONG)] == [401, 429]


@pytest.mark.parametrize("backend", [Partial, Proxy])
def test_a_login_by_a_backend_that_cannot_be_watched_is_no_failure(backends, ada, backend):
    backends(ModelBackend, backend)
    assert [each(WRONG) for _ in range(7)] == [204] * 7


def test_an_inactive_users_right_password_is_a_failure(person):
    person("ada", is_active=False)
    assert attempts(6, password=RIGHT) == [200] * 5 + [429]


def test_watched_backends_look_and_work_as_before(ada):
    attempt()
    assert "password" in inspect.signature(ModelBackend().authenticate).parameters
    assert inspect.iscoroutinefunction(ModelBackend.aauthenticate)
    assert ModelBackend().authenticate(None, "ada", RIGHT) == ada


class Failing(BaseBackend):
    error = OperationalError

    def authenticate(self, request, username=None, password=None):
        raise self.error("down")


@pytest.mark.parametrize("call", [authenticate, async_to_sync(aauthenticate)])
@pytest.mark.parametrize(
    ("listed", "error", "left"),
    [
        ([Failing], OperationalError, 29),
        ([Failing], InterfaceError, 29),
        ([Failing], ConnectionError, 26),
        ([ModelBackend, Failing], OperationalError, 26),
    ],
)
def test_only_a_database_that_checked_nothing_gives_a_guess_back(
    backends, monkeypatch, call, listed, error, left
):
    backends(*listed)
    monkeypatch.setattr(Failing, "error", error)
    for _ in range(3):
        with pytest.raises(error):
            call(**WRONG)
    assert limiter.peek("login:account", "ada").remaining == left


def test_with_no_request_given_the_one_being_served_is_used(mount, ada):
    mount(login=lambda request: HttpResponse(authenticate(**request.POST.dict())))
    assert attempts(6) == [200] * 5 + [429]
    assert attempt(ip=ELSEWHERE) == 200


def test_a_scope_serves_for_a_request(ada):
    def scope(ip):
        return {"type": "websocket", "client": (ip, 1), "headers": []}

    call, home = async_to_sync(aauthenticate), scope(HOME)
    assert [call(home, **WRONG) or tries_left(home) for _ in range(5)] == [4, 3, 2, 1, 0]
    assert [call(scope(ip), **GOOD) for ip in (HOME, ELSEWHERE)] == [None, ada]


def test_a_form_can_tell_how_many_tries_are_left(mount, ada, client, rf):
    def view(request):
        authenticate(request, **request.POST.dict())
        return HttpResponse(str(tries_left(request)))

    def left(browser, sent):
        return browser.post("/tries/", sent).text

    mount(tries=view)
    assert left(client, GOOD) == "None"
    assert [left(client, WRONG) for _ in range(3)] == ["4", "3", "2"]  # a known browser's own
    assert [left(Client(), WRONG) for _ in range(2)] == ["4", "3"]
    assert tries_left(rf.get("/")) is None
    StoredPolicy.objects.create(name="login:client", dry_run=True)
    assert left(client, WRONG) == "None"


def test_parallel_calls_wait_for_each_others_verdicts(backends, rf):
    backends(Waiting)

    @async_to_sync
    async def at_once(password):
        sent = {"username": "ada", "password": password}
        return await asyncio.gather(*(aauthenticate(rf.get("/"), **sent) for _ in range(20)))

    assert all(at_once(RIGHT))
    assert not Denial.objects.exists()
    assert not any(at_once("guess"))
    assert Denial.objects.get().count == 15


def test_hanging_up_on_a_check_does_not_take_the_guess_back(backends):
    backends(Waiting)

    @async_to_sync
    async def hang_up():
        task = asyncio.ensure_future(aauthenticate(username="ada", password="hang"))
        while (await limiter.apeek("login:account", "ada")).remaining == 29:
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.05)
        task.cancel()
        await asyncio.wait([task])

    hang_up()
    assert limiter.peek("login:account", "ada").remaining == 28


def test_with_no_request_only_the_account_is_limited(ada):
    assert not any(authenticate(**WRONG) for _ in range(29))
    assert authenticate(**GOOD) == ada
    assert authenticate(**WRONG) is authenticate(**GOOD) is None


@pytest.mark.parametrize("headers", [{"X-Forwarded-For": HOME}, {"X-Forwarded-Proto": "https"}])
def test_behind_an_undeclared_proxy_only_the_account_is_limited(configure, ada, headers):
    configure(**{"login:account": {"rate": "7/h"}, "login:address": {"rate": "7/h"}})
    proxied = {"ip": "10.0.0.1", "headers": headers}
    assert attempt(password=RIGHT, **proxied) == 302  # which must not make the proxy known
    assert attempts(8, **proxied) == [200] * 7 + [429]
    assert set(attempts(7, "ben", **proxied)) == {200}


def test_a_login_through_a_shared_proxy_does_not_make_the_proxy_known(configure, ada):
    configure(**{"login:account": {"rate": "2/h"}})
    assert attempt(password=RIGHT, ip="10.0.0.1", headers={"X-Real-IP": HOME}) == 302
    assert spread(3) == [200, 200, 429]
    for forged in "10.0.0.1", "junk":  # which this proxy passes on
        assert attempt(ip="10.0.0.1", headers={"X-Forwarded-For": forged}) == 429


def test_nothing_of_a_password_is_kept_or_logged(on_redis, ada, caplog):
    caplog.set_level(logging.DEBUG)
    secret = "hunter2-secret"
    for field in "password", "passwd", "new_password1", "pin":
        for _ in range(6):
            each({"username": "ada", field: secret})
    kept = f"{on_redis.call('KEYS', '*')} {list(Denial.objects.values())} {caplog.text}"
    assert subjects.typed("ada") in kept
    for trace in secret, subjects.typed(secret), subjects.opaque(secret):
        assert trace not in kept


@pytest.mark.parametrize("culprit", ["backend", "guard"])
def test_an_error_report_hides_the_password(backends, rf, monkeypatch, culprit):
    backends(Raising)
    if culprit == "guard":
        monkeypatch.setattr(names, "fold", Mock(side_effect=ValidationError("A fault")))
    for call in authenticate, async_to_sync(aauthenticate):
        with pytest.raises(ValidationError) as caught:
            call(rf.get("/"), **GOOD)
        report = ExceptionReporter(None, caught.type, caught.value, caught.tb).get_traceback_data()
        ours = [frame for frame in report["frames"] if "django_throttlekit" in frame["filename"]]
        assert ours
        assert RIGHT not in str([frame["vars"] for frame in ours])


def test_installing_it_signs_nobody_out(settings, ada, client):
    settings.AUTHENTICATION_BACKENDS = [MODEL]
    attempt(password=RIGHT, browser=client)
    settings.AUTHENTICATION_BACKENDS = [GUARD, MODEL]
    assert client.get("/admin/").status_code == 200
    for sign_in in lambda c: c.force_login(ada), lambda c: attempt(password=RIGHT, browser=c):
        sign_in(browser := Client())
        assert browser.session["_auth_user_backend"] == MODEL


@pytest.mark.parametrize("listed", [[MODEL], [GUARD, MODEL]])
def test_policies_that_count_failed_logins_work_with_or_without_it(
    settings, configure, ada, listed
):
    settings.AUTHENTICATION_BACKENDS = listed
    logins = {"views": ["login", "admin:login"], "method": "POST", "count_if": "login_failed"}
    configure(
        login={**logins, "rate": "5/15min", "key": ["ip", "post:username"]},
        spray={**logins, "rate": "20/h", "key": "ip"},
    )
    assert attempts(7, password=RIGHT) == [302] * 7
    assert attempts(6) == [200] * 5 + [429]
    assert attempt(password=RIGHT, ip=ELSEWHERE) == 302
    assert [attempt(f"other{n}") for n in range(16)] == [200] * 15 + [429]


def test_the_admin_lists_and_changes_its_policies(admin_client):
    page = admin_client.get("/admin/django_throttlekit/storedpolicy/").text
    assert all(f"login:{name}" in page for name in ("client", "address", "account"))
    StoredPolicy.objects.create(name="login:client", rate="2/h")
    assert attempts(3) == [200, 200, 429]


def test_a_penalty_starts_at_a_refusal_and_grows(configure, clock):
    configure(**{"login:client": {"rate": "1/min", "penalty": ["5min", "1h"]}})
    for wait in 300, 3600:
        first, second = (Client().post("/login/", WRONG) for _ in range(2))
        assert (first.status_code, second["Retry-After"]) == (200, str(wait))
        clock.advance(wait)


@pytest.mark.parametrize("off", [{"ENABLED": False}, {"EXEMPT": [HOME]}])
def test_it_can_be_switched_off(configure, off):
    configure(**off)
    assert attempts(7) == [200] * 7


def test_what_a_signed_in_user_is_granted_buys_no_guesses(ada, person, client):
    eve = person("eve")
    Override.objects.create(action="allow", subject=f"user:{eve.pk}")
    Override.objects.create(action="rate", subject=f"ip:{HOME}", rate="1000/min")
    client.force_login(eve)
    assert attempts(6, browser=client, at="/admin/login/") == [200] * 5 + [429]


def test_a_blocked_address_has_no_password_checked(no_middleware, ada, hashed):
    Override.objects.create(action="block", subject=f"ip:{HOME}")
    assert (attempt(password=RIGHT, at="/token/"), hashed) == (403, [])


@pytest.mark.parametrize("policy", ["", "login:account"])
@pytest.mark.parametrize(("at", "wrong"), [("/login/", 200), ("/alogin/", 200), ("/token/", 400)])
def test_a_blocked_user_cannot_sign_in_and_a_guesser_is_not_told(ada, person, policy, at, wrong):
    person("ben")
    Override.objects.create(action="block", subject=f"user:{ada.pk}", policy=policy)
    assert [attempt(at=at), attempt(password=RIGHT, at=at)] == [wrong, 403]
    assert attempt("ben", RIGHT) == 302


def test_an_outage_loosens_nothing_and_locks_nobody_out(on_redis, ada, person, client):
    person("ben")
    attempt(password=RIGHT, browser=client)
    assert attempts(3, ip=ELSEWHERE) == [200] * 3
    with on_redis.frozen():
        assert attempts(3, ip=ELSEWHERE) == [200, 200, 429]
        assert attempt("ben", RIGHT, ELSEWHERE) == 302
        assert attempt("ada", RIGHT, ELSEWHERE, client) == 302


@pytest.mark.parametrize(("mode", "status"), [("allow", 302), ("deny", 503)])
def test_an_outage_follows_the_projects_choice(on_redis, configure, ada, mode, status):
    configure(ON_STORE_ERROR=mode)
    with on_redis.frozen():
        assert attempt(password=RIGHT) == status


class Subclass(LoginGuard):
    pass


@pytest.mark.parametrize(
    ("listed", "policies", "found"),
    [
        ([GUARD, MODEL], {}, []),
        ([GUARD, MODEL, f"{__name__}.Badges"], {"login:client": {"rate": "9/h"}}, []),
        ([MODEL, GUARD], {}, []),
        ([GUARD], {}, ["E021"]),
        ([f"{__name__}.Subclass", MODEL], {}, ["E021"]),
        ([GUARD, MODEL], {"login:client": {"key": "ip"}}, ["E022"]),
        ([GUARD, MODEL], {"login:acount": {"rate": "9/h"}}, ["W023"]),
        ([MODEL], {"login:account": {"rate": "9/h"}}, ["W023"]),
    ],
)
def test_checks(settings, configure, listed, policies, found):
    settings.AUTHENTICATION_BACKENDS = listed
    configure(**policies)
    assert sorted(each.id[-4:] for each in checks.run_checks(tags=["throttlekit"])) == found


def test_a_check_misses_the_middleware(no_middleware):
    assert "throttlekit.W022" in [each.id for each in checks.run_checks(tags=["throttlekit"])]
