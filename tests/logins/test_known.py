"""Known browsers and addresses, and the ways to end a lockout."""

import io
import random
import re
import threading

import pytest
from django.contrib.auth import authenticate, login, logout
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.core.management import call_command
from django.core.signing import Signer
from django.db import IntegrityError, connection, transaction
from django.db.models.signals import post_save
from django.http import HttpResponse
from django.test import Client
from django.test.utils import CaptureQueriesContext

from django_throttlekit import limiter
from django_throttlekit.core.types import Algorithm, Charge, Limit, Op
from django_throttlekit.logins import accounts
from django_throttlekit.logins import operations as logins
from django_throttlekit.logins.browsers import COOKIE, MAX_PASSES
from django_throttlekit.models import Denial, Override, StoredPolicy
from django_throttlekit.policies import subjects
from django_throttlekit.policies.limits import fingerprint
from django_throttlekit.runtime.lifetime import current_runtime
from tests.logins import views
from tests.logins.conftest import ELSEWHERE, GUARD, HOME, RIGHT, attempt, attempts, spread

pytestmark = pytest.mark.usefixtures("guarded")
DAY = 86400
HIS = "the stranger's own"


@pytest.fixture(autouse=True)
def _tight(guarded, configure):
    configure(**{"login:account": {"rate": "6/h"}})


def lock(name="ada"):
    assert spread(7, name)[-1] == 429


def change_password(user, clock):
    clock.advance(1)
    user.set_password(RIGHT)
    user.save()


def holding(cookie):
    browser = Client()
    browser.cookies[COOKIE] = cookie
    return browser


def cookie_of(name, browser=None):
    browser = browser or Client()
    assert attempt(name, RIGHT, browser=browser) == 302
    return browser.cookies[COOKIE].value


def is_spared(cookie, name="ada"):
    return attempt(name, RIGHT, ELSEWHERE, holding(cookie)) == 302


def test_the_owner_gets_in_from_her_browser_or_her_address(ada):
    cookie = cookie_of("ada")
    lock()
    assert attempt(password=RIGHT, ip=ELSEWHERE) == 429
    assert attempt(password=RIGHT, ip=HOME) == 302
    assert is_spared(cookie)


def test_a_neighbour_cannot_lock_a_known_browser_out(configure, ada):
    configure(**{"login:address": {"rate": "7/h"}})
    browser = holding(cookie_of("ada"))
    assert attempts(6)[-1] == [attempt(f"user{n}") for n in range(3)][-1] == 429
    assert attempt(password=RIGHT, browser=browser) == 302


def test_a_known_browser_or_address_has_a_limit_of_its_own(ada):
    stolen, other = cookie_of("ada"), cookie_of("ada")
    lock()
    assert spread(7, browser=holding(stolen)) == [200] * 5 + [429] * 2
    assert attempts(6) == [200] * 5 + [429]
    assert is_spared(other)


@pytest.mark.parametrize("change", [{"enabled": False}, {"dry_run": True}])
def test_with_no_limit_of_its_own_nobody_is_spared(ada, change):
    cookie = cookie_of("ada")
    StoredPolicy.objects.create(name="login:client", **change)
    lock()
    assert not is_spared(cookie)


def test_a_forged_or_borrowed_cookie_gains_nothing(ada, person):
    person("eve")
    real, eves = cookie_of("ada"), cookie_of("eve")
    issued, rest = real.split("-", 1)
    lock()
    forged = f"{int(issued) + 1}-{rest}", f"{issued}-{'0' * 16}{rest[16:]}", real[:-1], "é" * 5000
    assert not any(map(is_spared, [eves, "", "." * 99, *forged]))


def test_what_is_known_expires(ada, clock):
    cookie = cookie_of("ada")
    clock.advance(30 * DAY + 1)
    lock()
    assert attempt(password=RIGHT) == 429
    assert is_spared(cookie)
    clock.advance(60 * DAY)
    lock()
    assert not is_spared(cookie)


def test_each_login_keeps_a_browser_and_an_address_known(ada, client, clock):
    for _ in range(5):
        cookie = cookie_of("ada", client)
        clock.advance(25 * DAY)
    lock()
    assert "." not in cookie
    assert is_spared(cookie)
    assert attempt(password=RIGHT) == 302


def test_a_cookie_outlives_a_rotation_of_the_secret_key(ada, settings):
    cookie = cookie_of("ada")
    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "new", [settings.SECRET_KEY]
    lock()
    assert is_spared(cookie)


def test_a_browser_remembers_its_last_few_accounts(person, client):
    users = [person(f"user{n}").username for n in range(MAX_PASSES + 1)]
    *_, cookie = [cookie_of(name, client) for name in users]
    assert len(cookie) < 800
    for name, spared in (users[0], False), (users[1], True), (users[-1], True):
        lock(name)
        assert is_spared(cookie, name) is spared


@pytest.mark.parametrize("secure", [True, False])
def test_the_cookies_flags(ada, client, secure):
    attempt(password=RIGHT, browser=client, at="/alogin/", secure=secure)
    cookie = client.cookies[COOKIE]
    assert (cookie["httponly"], cookie["samesite"], cookie["max-age"]) == (True, "Lax", 90 * DAY)
    assert bool(cookie["secure"]) is secure


@pytest.mark.parametrize(
    ("method", "control", "sent"),
    [
        ("POST", "", True),
        ("POST", "public", False),
        ("POST", "max-age=60", False),
        ("POST", "s-maxage=60", False),
        ("GET", "", False),
        ("GET", "private, max-age=60", True),
    ],
)
def test_no_cookie_goes_on_what_a_cache_may_share(ada, mount, client, method, control, sent):
    def view(request):
        response = views.check_each(request)
        response["Cache-Control"] = control
        return response

    mount(view=view)
    response = client.generic(method, "/view/", f'[{{"username": "ada", "password": "{RIGHT}"}}]')
    assert (response.status_code, COOKIE in response.cookies) == (204, sent)
    assert response["Cache-Control"] == control


@pytest.mark.parametrize(
    ("owner", "stranger", "his_email"),
    [
        ("eve", "évé", ""),
        ("ross", "roß", ""),
        ("roß", "ross", ""),
        ("Ádá", "ada", ""),
        ("Ёлка", "елка", ""),
        ("ada@example.com", "Ada@example.com", "his@example.com"),
    ],
)
def test_a_namesake_neither_gains_nor_spoils_the_owners_trust(
    person, clock, owner, stranger, his_email
):
    person(owner)
    hers = cookie_of(owner)
    namesake, his = person(stranger, his_email), Client()
    assert attempt(stranger, RIGHT, ELSEWHERE, his) == 302
    lock(owner)
    change_password(namesake, clock)
    assert attempt(owner, ip=ELSEWHERE, browser=his) == 429
    assert is_spared(hers, owner)
    assert attempt(owner, RIGHT) == 302


@pytest.mark.parametrize("seed", range(4))
def test_a_stranger_gets_thirty_guesses_an_hour_whatever_he_registers(
    settings, configure, mount, person, clock, seed
):
    def set_password(request):
        request.user.set_password(HIS)
        request.user.save()
        return HttpResponse()

    def register(name):
        return User.objects.create_user(name, f"his{len(unused)}@example.com", HIS).username

    configure()
    settings.AUTHENTICATION_BACKENDS = [GUARD, f"{views.__name__}.ByNameOrEmail"]
    mount(login=views.Login.as_view(), password=set_password)
    rng, name = random.Random(seed), ["eve", "eve@example.com"][seed % 2]
    person("eve", "eve@example.com")
    hers, his, checked = cookie_of(name), [Client() for _ in range(3)], []
    unused = ["évé", "ève", "e\u200dve", "eve\xad", "eve@example.com", "évé@example.com"]
    own = [register(unused.pop(rng.randrange(6)))]
    for _ in range(400):
        clock.advance(rng.randrange(30))
        browser, ip, act = rng.choice(his), f"192.0.2.{rng.randrange(5)}", rng.random()
        if act < 0.02 and unused:
            own.append(register(unused.pop()))
        elif act < 0.2:
            if attempt(rng.choice(own), HIS, ip, browser) == 302 and rng.random() < 0.5:
                browser.post("/password/", REMOTE_ADDR=ip)
        elif act < 0.25:
            assert is_spared(hers, name)
            assert attempt(name, RIGHT, HOME) == 302
        elif attempt(rng.choice([name, name.upper(), f" {name}"]), "guess", ip, browser) == 200:
            checked.append(clock.ms)
    assert len(checked) > 30
    assert all(
        later - first >= 3_600_000 for first, later in zip(checked, checked[30:], strict=False)
    )


def test_a_namesake_who_comes_later_leaves_the_owners_browser_known(ada, person, clock):
    cookie = cookie_of("ada")
    clock.advance(1)
    person("áda")
    lock()
    assert is_spared(cookie)


def test_whoever_had_a_name_before_is_a_stranger_to_its_next_owner(person, clock):
    eve = person("ada")
    for days in 29, 89:
        cookie = cookie_of("ada")
        clock.advance(days * DAY)
    eve.delete()
    person("ada")
    lock()
    assert not is_spared(cookie)


def test_whoever_had_a_name_is_a_stranger_once_another_user_takes_it(person, clock):
    eve, ada = person("ada"), person("other")
    cookie = cookie_of("ada")
    clock.advance(1)
    for user, name in (eve, "eve"), (ada, "ada"):
        user.username = name
        user.save(update_fields=["username"])
    lock()
    assert not is_spared(cookie)


def test_a_sign_up_that_fails_changes_nothing(ada, person, clock):
    cookie = cookie_of("ada")
    clock.advance(1)
    with pytest.raises(IntegrityError), transaction.atomic():
        person("ada")
    lock()
    assert is_spared(cookie)


def test_known_browsers_share_one_count_and_known_addresses_another(ada):
    cookies = [cookie_of("ada") for _ in range(7)]
    assert [attempt(browser=holding(cookie)) for cookie in cookies] == [200] * 6 + [429]
    assert attempt(password=RIGHT) == 302
    call_command("throttlekit", "reset", "--user", "ada", stdout=io.StringIO())
    assert is_spared(cookies[0])


def test_a_first_login_makes_only_the_backends_query(ada, rf):
    with CaptureQueriesContext(connection) as queries:
        assert authenticate(rf.get("/"), username="ada", password=RIGHT) == ada
    assert len(queries) == 1


def test_two_first_logins_at_once_leave_the_address_known(ada):
    runtime, client = current_runtime(), current_runtime().addressing.client({"REMOTE_ADDR": HOME})
    for account in [accounts.look_up(runtime, "ada", client, "") for _ in range(2)]:
        accounts.trust(runtime, account, client, None)
    ada.save()
    lock()
    assert attempt(password=RIGHT) == 302


def test_in_an_outage_a_worker_knows_the_addresses_that_it_has_seen(on_redis, ada):
    cookie_of("ada")
    with on_redis.frozen():
        lock()
        assert attempt(password=RIGHT) == 302


def test_what_the_last_release_stored_still_holds(ada, on_redis, clock):
    """Its marks were anchored windows, whose counts stood for a user or were random."""
    subject, stores = subjects.typed("ada"), current_runtime().stores
    for name, days, value in (("freed",), 90, 77), (("signed in", f"ip:{HOME}", False), 30, 12345):
        counter = fingerprint("login", *name)
        kind = Limit(Algorithm.ANCHORED_WINDOW, 2**42, days * DAY * 1000, 2**42, counter=counter)
        stores.run(Op.FORCE, [Charge(subject, kind, value)])
    signer = Signer(salt=f"django_throttlekit.device {subject}", algorithm="sha256")
    limiter.hit("login:account", "ada", 6)
    assert attempt(ip=ELSEWHERE) == 429
    assert attempt(password=RIGHT) == 302
    assert is_spared(signer.sign(f"{clock.ms}-{'a' * 16}"))
    attempts(6)
    assert Denial.objects.latest("pk").subject == f"ip:{HOME}+{subject}+{subjects.opaque('77')}"


def test_repeated_logins_add_no_query(ada, rf, django_assert_num_queries):
    authenticate(rf.get("/"), username="ada", password=RIGHT)
    with django_assert_num_queries(1):
        assert authenticate(rf.get("/"), username="ada", password=RIGHT) == ada


def lock_everywhere():
    """With no refusal, so that the audit knows of no address."""
    assert attempts(5) + attempts(1, ip=ELSEWHERE) == [200] * 6


def is_free(password=RIGHT):
    return attempt(password=password, ip="192.0.2.200") == attempt(password=password) == 302


def test_djangos_password_reset_ends_a_lockout_for_good(ada, client, mailoutbox):
    lock_everywhere()
    client.post("/accounts/password_reset/", {"email": ada.email})
    link = re.search(r"/accounts/reset/\S+", mailoutbox[0].body)[0]
    client.post(client.get(link).url, {"new_password1": "n3w-word", "new_password2": "n3w-word"})
    assert attempt("ada", "n3w-word", "127.0.0.1") == 302
    assert attempt("ada", "n3w-word", HOME, client) == 302
    assert attempt(ip="192.0.2.200") == 429


@pytest.mark.parametrize("fields", [None, ["password"]])
def test_any_saved_password_clears_the_clients_counts_and_forgets_them(ada, clock, fields):
    cookie = cookie_of("ada")
    for set_password in (
        ada.set_password,
        lambda word: setattr(ada, "password", make_password(word)),
    ):
        assert attempts(6)[-1] == 429
        clock.advance(1)
        set_password(RIGHT)
        ada.save(update_fields=fields)
        assert attempt(password=RIGHT) == 302
        call_command("throttlekit", "reset", "--user", "ada", stdout=io.StringIO())
    lock()
    assert not is_spared(cookie)


def test_a_new_password_gives_strangers_no_more_guesses(ada, clock):
    lock()
    change_password(ada, clock)
    assert attempt(ip=ELSEWHERE) == 429


def test_a_first_password_clears_the_clients_counts(person):
    assert attempts(6)[-1] == 429
    person("ada")
    assert attempt(password=RIGHT) == 302


@pytest.mark.parametrize("policy", ["", "login:client"])
def test_a_block_on_a_denials_subject_outlasts_new_passwords(configure, ada, clock, policy):
    configure()
    for ip in HOME, ELSEWHERE:  # before the account has been freed, and after
        attempts(6, ip=ip)
        subject = Denial.objects.latest("pk").subject
        Override.objects.create(action="block", subject=subject, policy=policy)
        change_password(ada, clock)
        assert attempt(password=RIGHT, ip=ip) == 403
    assert (attempt(password=RIGHT, ip="192.0.2.1"), attempt("ben")) == (302, 200)


def test_a_stronger_hash_outside_a_login_forgets_nobody(ada, settings, clock):
    cookie = cookie_of("ada")
    clock.advance(1)
    scrypt = "django.contrib.auth.hashers.ScryptPasswordHasher"
    settings.PASSWORD_HASHERS = [scrypt, *settings.PASSWORD_HASHERS]
    assert ada.check_password(RIGHT)
    assert User.objects.get().password.startswith("scrypt")
    lock()
    assert is_spared(cookie)


def test_other_saves_and_a_stronger_hash_end_nothing(ada, settings):
    cookie = cookie_of("ada")
    lock()
    ada.first_name = "Ada"
    ada.save()
    scrypt = "django.contrib.auth.hashers.ScryptPasswordHasher"
    settings.PASSWORD_HASHERS = [scrypt, *settings.PASSWORD_HASHERS]
    assert is_spared(cookie)
    ada.refresh_from_db()
    assert ada.password.startswith("scrypt")
    assert attempt(ip="192.0.2.200") == 429


def test_an_operator_who_sets_a_password_does_not_become_known(ada, admin_client):
    attempts(5)
    sent = {"password1": RIGHT, "password2": RIGHT, "usable_password": "true"}
    assert admin_client.post(f"/admin/auth/user/{ada.pk}/password/", sent).status_code == 302
    assert COOKIE not in admin_client.cookies
    assert is_free()


@pytest.mark.parametrize("name", ["ada", "Zoë"])
def test_the_command_ends_a_lockout_at_every_address(person, name):
    person(name)
    assert attempts(5, name) + attempts(1, name, ip=ELSEWHERE) == [200] * 6
    call_command("throttlekit", "reset", "--user", name, stdout=(said := io.StringIO()))
    assert said.getvalue().startswith("Reset")
    assert attempt(name, RIGHT, "192.0.2.200") == attempt(name, RIGHT) == 302


def test_the_admins_reset_of_one_denial_ends_the_whole_lockout(ada, admin_client):
    lock_everywhere()
    assert attempt(ip=ELSEWHERE) == 429
    sent = {"action": "reset_subjects", "_selected_action": [Denial.objects.get().pk]}
    admin_client.post("/admin/django_throttlekit/denial/", sent)
    assert is_free()


def test_a_count_from_before_a_reset_is_known_to_be_abandoned(ada):
    for _ in range(2):
        assert attempts(6)[-1] == 429
        subject = Denial.objects.latest("pk").subject
        assert not logins.is_abandoned("login:client", subject)
        assert logins.free(logins.subjects_of(ada))
        assert logins.is_abandoned("login:client", subject)


tenant = threading.local()


def tenant_key(key, prefix, version):
    return f"{getattr(tenant, 'name', 'public')}:{key}"


def test_tenants_share_no_count_no_cookie_and_no_reset(settings, ada, monkeypatch):
    cache = {**settings.CACHES["default"], "KEY_FUNCTION": f"{__name__}.tenant_key"}
    settings.CACHES = {"default": cache}
    monkeypatch.setattr(tenant, "name", "acme", raising=False)
    cookie = cookie_of("ada")
    lock()
    tenant.name = "globex"
    assert spread(7) == [200] * 6 + [429]
    assert not is_spared(cookie)
    assert attempt(password=RIGHT) == 429
    assert logins.free(f"{subject}+tenant:globex" for subject in logins.subjects_of(ada))
    ada.set_password(RIGHT)
    ada.save()
    assert is_free()
    tenant.name = "acme"
    assert attempt(password=RIGHT, ip=ELSEWHERE) == 429
    assert is_spared(cookie)


@pytest.mark.parametrize("by_password", [True, False])
@pytest.mark.parametrize("proxy", [{}, {"X-Real-IP": HOME}])
def test_the_browser_that_signs_up_is_known_at_once(mount, person, by_password, proxy):
    def sign_up(request):
        user = person("ada")
        login(
            request, authenticate(request, username="ada", password=RIGHT) if by_password else user
        )
        return HttpResponse()

    mount(sign_up=sign_up, login=views.Login.as_view())
    lock()
    assert is_spared(Client().post("/sign_up/", headers=proxy).cookies[COOKIE].value)


def test_a_login_with_no_password_is_trusted(mount, ada):
    mount(link=lambda request: login(request, ada) or HttpResponse(), login=views.Login.as_view())
    cookie = Client().post("/link/").cookies[COOKIE].value
    lock()
    assert is_spared(cookie)


@pytest.mark.parametrize("first", [lambda request: None, lambda request: str(request.user), logout])
def test_an_operator_who_signs_in_as_a_member_earns_no_trust(mount, ada, admin_client, first):
    def impersonate(request):
        first(request)
        login(request, ada)
        return HttpResponse()

    mount(impersonate=impersonate, login=views.Login.as_view())
    assert COOKIE not in admin_client.post("/impersonate/", REMOTE_ADDR=HOME).cookies
    lock()
    assert attempt(password=RIGHT) == 429


def test_signing_in_under_her_email_with_a_guess_for_a_password_is_counted(settings, person):
    settings.AUTHENTICATION_BACKENDS = [GUARD, f"{views.__name__}.ByNameOrEmail"]
    person("eve", "eve@example.com")
    his, answers = User(username="eve@example.com", email="his@example.com"), []
    for number in range(8):
        his.set_password(f"guess {number}")
        his.save()
        answers.append(attempt("eve@example.com", f"guess {number}", ELSEWHERE))
    assert answers == [302] * 5 + [429] * 3


def test_giving_her_username_as_his_email_neither_gains_nor_spoils_trust(mount, person, clock):
    def sign_up(request):
        login(request, person("mallory", "eve@example.com"))
        return HttpResponse()

    mount(sign_up=sign_up, login=views.Login.as_view())
    person("eve@example.com")
    hers, his = cookie_of("eve@example.com"), Client()
    clock.advance(1)
    his.post("/sign_up/", REMOTE_ADDR=ELSEWHERE)
    lock("eve@example.com")
    assert attempt("eve@example.com", ip=ELSEWHERE, browser=his) == 429
    assert is_spared(hers, "eve@example.com")


def test_a_save_inside_a_save_hides_no_first_password(person, request):
    def save_again(instance, created, **kwargs):
        if created:
            instance.save()

    post_save.connect(save_again, User)
    request.addfinalizer(lambda: post_save.disconnect(save_again, User))
    post_save.receivers.insert(0, post_save.receivers.pop())  # as if its app came before ours
    post_save.sender_receivers_cache.clear()
    assert attempts(6)[-1] == 429
    person("ada")
    assert attempt(password=RIGHT) == 302


def test_a_rename_that_failed_is_not_taken_up_by_a_later_save(ada, person, clock):
    cookie, eve = cookie_of("ada"), person("eve")
    clock.advance(1)
    eve.username = "ada"
    with pytest.raises(IntegrityError), transaction.atomic():
        eve.save()
    eve.save(update_fields=["last_login"])
    lock()
    assert is_spared(cookie)
