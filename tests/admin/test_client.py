import io
from datetime import UTC, date, datetime
from ipaddress import ip_address
from types import SimpleNamespace
from uuid import uuid4

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group, Permission
from django.core.management import call_command
from django.test import Client
from rest_framework.authtoken.models import Token

from django_throttlekit import Plan, Policy, limiter, ratelimit
from django_throttlekit.models import Denial, Override, QuotaGrant, QuotaUsage
from django_throttlekit.support import erasure, targets
from tests.project.views import ok
from tests.support import statuses
from tests.support.forms import ADMIN, Form, staff
from tests.support.servers import Redis

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("clock", "configure")]
PAGE = "/admin/django_throttlekit/client/"
HOME = {"REMOTE_ADDR": "192.0.2.1"}


@pytest.fixture
def as_ada(ada):
    browser = Client(**HOME)
    browser.force_login(ada)
    return browser


class Desk:
    """An operator who has looked somebody up."""

    def __init__(self, browser, text):
        self.browser = browser
        self._show(browser.post(PAGE, {"q": text}, follow=True))
        self.url = self.page.redirect_chain[-1][0]

    def _show(self, page):
        assert page.status_code == 200
        self.page, self.says = page, " ".join(page.context["sentences"])
        self.message = " ".join(map(str, page.context["messages"]))
        return self

    def do(self, do, **fields):
        return self._show(self.browser.post(PAGE + self.url, {"do": do, **fields}, follow=True))

    @property
    def usage(self):
        return [(m.policy.name, m.used, m.limit) for m in self.page.context["status"].usage]


@pytest.fixture
def look(admin_client):
    return lambda text: Desk(admin_client, text)


def log_in(password, name="ada", **where):
    response = Client(**(where or HOME)).post("/signin/", {"username": name, "password": password})
    return response.text if response.status_code == 200 else response.status_code


def test_one_box_finds_a_name_an_email_an_address_a_key_or_an_instance(look, ada):
    team, token = Group.objects.create(name="Acme"), Token.objects.create(user=ada).key
    for text, name in {
        " ADA ": "ada",
        "Ada@Example.com": "ada",
        f"user:{ada.pk}": "ada",
        token: "ada",
        "2001:DB8::5": "2001:db8::/64",
        "192.0.2.9 / 24": "192.0.2.0/24",
        f"auth.group:{team.pk}": "Acme",
    }.items():
        assert look(text).says == f"{name} is not refused now."


@pytest.mark.parametrize("secret", ["hunter2", "sk.live:hunter2", "user:hunter2", "'\"\0hunter2"])
def test_text_that_fits_nobody_is_no_match_and_reaches_no_url_or_page(admin_client, secret):
    page = admin_client.post(PAGE, {"q": secret})
    assert ("No match" in page.text, "not refused" in page.text) == (True, False)
    as_key = admin_client.get(PAGE + page.context["unknown_key"])
    assert as_key.context["client"].subject.startswith("key:")
    assert "hunter2" not in page.text + as_key.text


@pytest.mark.parametrize("text", ["Ada Lovelace", " ada  LOVELACE", "Lovelace, Ada", "lovelace"])
def test_a_member_is_found_by_her_personal_name(look, ada, text):
    assert look(text).says == "ada is not refused now."


def test_text_that_fits_several_clients_offers_each(admin_client, ada, django_user_model):
    django_user_model.objects.create(username="twin", email=ada.email)
    choices = admin_client.post(PAGE, {"q": ada.email}).context["choices"]
    assert [name for _, name, _ in choices] == ["ada", "twin"]


@pytest.mark.parametrize(
    "subject",
    ["user:4040", "user:" + "9" * 30, "ip:unknown", "ip:x/9", "a.b:1", "global", "user:1+tenant:a"],
)
def test_a_subject_that_stands_for_nobody_known_has_a_page(admin_client, configure, subject):
    configure(site={"rate": "5/h", "key": "ip/24"}, all={"rate": "5/month", "key": "global"})
    assert "is not refused now" in admin_client.get(PAGE, {"subject": subject}).text
    assert "not the subject of one" in admin_client.get(PAGE, {"subject": f"\0 {subject}"}).text


def test_it_says_who_refuses_them_until_when_and_a_reset_frees_them(configure, look, as_ada):
    configure(api={"rate": "2/2h, 9/month", "key": "user", "paths": "/ok/"})
    assert look("ada").usage == [("api", 0, 2), ("api", 0, 9)]
    assert not QuotaUsage.objects.exists()
    assert statuses(as_ada, "/ok/", 3) == [200, 200, 429]
    desk = look("ada")
    assert desk.says == (
        "ada is refused now by the policy “api”, for 2 hours (until Jan. 15, 2027, 10 a.m. UTC)."
    )
    assert desk.usage == [("api", 2, 2), ("api", 2, 9)]
    assert desk.do("reset").says == "ada is not refused now."
    assert desk.usage == [("api", 0, 2), ("api", 2, 9)]
    assert statuses(as_ada, "/ok/", 3) == [200, 200, 429]
    assert [entry.change_message for entry in desk.page.context["history"]] == [desk.message]


def test_a_reset_beside_a_limit_leaves_longer_ones_and_a_quota_has_its_own(
    configure, look, as_ada, ada
):
    configure(api={"rate": "2/min, 5/day, 9/month", "key": "user", "paths": "/ok/"})
    statuses(as_ada, "/ok/", 3)
    desk, hers = look("ada"), {"subject": f"user:{ada.pk}", "policy": "api"}
    assert 'name="rate" value="2/min"' in desk.page.text
    assert [used for _, used, _ in desk.do("reset", rate="2/min", **hers).usage] == [0, 2, 2]
    assert "Nothing was found" in desk.do("reset", rate="9/month", **hers).message
    statuses(as_ada, "/ok/", 1)
    assert [used for _, used, _ in desk.do("reset_quota", **hers).usage] == [1, 3, 0]


def test_a_reset_of_a_login_lockout_leaves_her_quota(guard, configure, look, ada):
    configure(api={"rate": "9/month", "key": "user"})
    limiter.hit("api", ada, 7)
    assert [log_in("wrong") for _ in range(6)][-1] == 429
    assert ("api", 7, 9) in look("ada").do("reset").usage
    assert log_in("right") == "welcome"


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({"rate": "1/min", "penalty": "1h"}, True),
        ({"rate": "1/h", "dry_run": True}, False),
        ({"rate": "1/h", "key": "global"}, True),
        ({"rate": "1/h", "key": "ip/24"}, True),
        ({"rate": "1/h", "key": ["ip", "user"]}, True),
        ({"rate": "1/h", "key": lambda request: request.user}, True),
        ({"rate": "1/h", "tiers": {"user": "5/h"}}, False),
        ({"rate": "9/h", "tiers": {"user": "1/h"}}, True),
        ({"rate": lambda request: "1/h" if request.user.username == "ada" else "9/h"}, True),
        ({"rate": lambda request: request.headers["X-Rate"]}, True),
        ({"plan": lambda user: Plan("1/month", renews=date(2026, 3, 20))}, True),
        ({"rate": "1/h", "algorithm": "token_bucket"}, True),
    ],
)
def test_it_agrees_with_her_next_request(configure, look, as_ada, clock, options, refused):
    configure(
        api={"key": "user", "paths": "/ok/", **options},
        me={"rate": "9/h", "key": "user", "paths": "/ok/"},
    )
    statuses(as_ada, "/ok/", 2, headers={"X-Rate": "1/h"})
    clock.advance(90)
    assert look("ada").says.startswith("ada is refused now") == refused
    assert statuses(as_ada, "/ok/", 1, headers={"X-Rate": "1/h"}) == [429 if refused else 200]


def test_a_limit_that_only_flags_or_that_she_never_met_does_not_refuse_her(
    configure, mount, look, as_ada
):
    configure(closed={"rate": "0/h", "paths": "/ok/", "key": "user"})
    mount(a=ratelimit("1/h", key="user", block=False)(ok))
    assert statuses(as_ada, "/a/", 2) == [200, 200]
    assert look("ada").says == "ada is not refused now."
    assert statuses(as_ada, "/ok/", 1) == [429]
    assert look("ada").says == "ada is refused now by the policy “closed”, with no end."


def test_a_key_whose_tier_only_a_request_can_tell_is_not_guessed_at(configure, look, client):
    configure(
        api={"rate": "1/h", "tiers": {"pro": "3/h"}, "key": "header:X-Key", "paths": "/ok/"},
        TIER=lambda request: request.headers.get("X-Key"),
    )
    statuses(client, "/ok/", 2, headers={"X-Key": "pro"})
    assert ("not refused" in look("pro").says, look("pro").usage) == (True, [("api", 2, None)])
    assert statuses(client, "/ok/", 2, headers={"X-Key": "pro"}) == [200, 429]
    assert ("refused now by" in look("pro").says, look("pro").usage) == (True, [("api", 3, 3)])
    look("pro").do("reset")
    assert statuses(client, "/ok/", 1, headers={"X-Key": "pro"}) == [200]


def test_a_member_whom_the_login_guard_has_locked_out_gets_in(guard, look, ada):
    for _ in range(2):
        assert [log_in("wrong") for _ in range(5)] + [log_in("right")] == ["wrong password"] * 5 + [
            429
        ]
        desk = look("ada")
        assert "ada is refused now at 192.0.2.1 by the policy “login:client”" in desk.says
        assert "192.0.2.1 + ada as typed" in desk.page.text
        assert desk.do("reset").says == "ada is not refused now."
    assert log_in("right") == "welcome"
    assert [log_in("wrong", REMOTE_ADDR="192.0.2.2") for _ in range(6)][-1] == 429
    ada.set_password("new")
    ada.save()
    assert look("ada").says == "ada is not refused now."


@pytest.mark.parametrize("options", [{"count_if": "login_failed"}, {}])
def test_a_reset_says_that_a_limit_on_an_address_may_still_hold_her(
    settings, configure, look, ada, options
):
    settings.LOGIN_URL = "signin"
    configure(door={"rate": "1/h", "views": "signin", **options})
    assert [log_in("wrong"), log_in("right")] == ["wrong password", 429]
    desk = look("ada").do("reset")
    first = "ada is refused now if they sign in from 192.0.2.1, by the policy “door”, for 1 hour"
    assert (desk.says.startswith(first), first in desk.message) == (True, True)
    assert desk.do("reset", subject="ip:192.0.2.1", policy="door").says == "ada is not refused now."
    assert log_in("right") == "welcome"


def test_a_block_on_a_network_that_she_has_used_is_found_and_lifted(configure, look, as_ada):
    configure(api={"rate": "1/h", "key": "user", "paths": "/ok/"})
    statuses(as_ada, "/ok/", 2)
    block = Override.objects.create(action="block", subject="ip:192.0.2.0/25", note="A scraper")
    desk = look("ada").do("reset")
    assert "refused now at 192.0.2.1 by a block on 192.0.2.0/25, with no end" in desk.message
    assert "A scraper" in look("192.0.2.77").says
    assert "by a block" not in look("192.0.2.0/24").says
    assert [row for row, *_ in look("192.0.2.0/24").page.context["overrides"]] == [block]
    assert desk.do("lift", override=block.pk).says == "ada is not refused now."
    assert statuses(as_ada, "/ok/", 1) == [200]
    assert "gone already" in desk.do("lift", override=block.pk).message


def test_it_blocks_allows_and_gives_another_rate(configure, look, as_ada, clock):
    configure(api={"rate": "1/h", "key": "user", "paths": "/ok/"})
    desk = look("ada")
    assert (
        "by a block on ada, for 30 minutes"
        in desk.do("override", action="block", lasts="30 Min").says
    )
    assert statuses(as_ada, "/async/", 1) == [429]
    clock.advance(1800)
    assert desk.do("override", action="rate", policy="api", rate="2/h").usage == [("api", 0, 2)]
    assert statuses(as_ada, "/ok/", 3) == [200, 200, 429]
    assert desk.do("override", action="allow", policy="api").says == "ada is not refused now."
    assert statuses(as_ada, "/ok/", 1) == [200]
    for wrong, error in [
        ({"rate": "fast"}, "100/min"),
        ({"rate": "1/s", "lasts": "a bit"}, "30min"),
    ]:
        assert error in str(
            desk.do("override", action="rate", **wrong).page.context["forms"]["override"].errors
        )
    assert len(desk.page.context["history"]) == Override.objects.count() == 3


def test_a_grant_counts_once_and_past_periods_are_shown(configure, look, as_ada, ada, clock):
    configure(api={"rate": "2/month", "key": "user", "paths": "/ok/"})
    limiter.hit("api", ada)
    clock.advance(31 * 86400)
    assert statuses(as_ada, "/ok/", 3) == [200, 200, 429]
    desk = look("ada")
    form = {
        "policy": "api",
        "amount": 1,
        "reference": desk.page.context["forms"]["grant"]["reference"].value(),
    }
    assert desk.do("grant", **form).usage == [("api", 2, 3)]
    assert "made already" in desk.do("grant", **form).message
    assert statuses(as_ada, "/ok/", 2) == [200, 429]
    assert [row.used for row in look("ada").page.context["periods"]] == [3, 1]


def test_a_grant_lasts_as_chosen_and_what_is_left_of_it_can_be_revoked(configure, look, ada, clock):
    configure(api={"rate": "2/month", "key": "user"})
    desk = look("ada").do("grant", policy="api", amount=10, lasting="yes", reference=uuid4())
    assert "never lapses" in desk.message
    desk.do("grant", policy="api", amount=5, reference=uuid4())
    assert limiter.hit("api", ada, 10)
    assert [left for _, left, _ in look("ada").page.context["grants"]] == [7, 0]
    clock.advance(31 * 86400)
    desk = look("ada")
    assert (desk.usage, "Credit left: 7." in desk.page.text) == ([("api", 0, 9)], True)
    lasting = QuotaGrant.objects.get(lasting=True).pk
    assert "Nothing is left" in look("192.0.2.1").do("revoke", grant=lasting).message
    assert "Took back 7 of a grant of 10" in desk.do("revoke", grant=lasting).message
    assert (desk.usage, 'value="revoke"' in desk.page.text) == ([("api", 0, 2)], False)
    assert "Nothing is left" in desk.do("revoke", grant=lasting).message
    assert not limiter.hit("api", ada, 3)


def test_overage_is_shown_apart_and_refuses_only_at_its_ceiling(configure, look, ada):
    configure(api={"key": "user", "plan": lambda user: Plan("10/month", overage=5)})
    limiter.hit("api", ada, 13)
    desk = look("ada")
    assert (desk.says, desk.usage) == ("ada is not refused now.", [("api", 13, 10)])
    assert "Overage: 3 of 5." in desk.page.text
    assert [row.overage for row in desk.page.context["periods"]] == [3]
    limiter.hit("api", ada, 2)
    assert look("ada").says.startswith("ada is refused now by the policy “api”")


def test_an_empty_prepaid_account_is_refused_and_can_be_topped_up(configure, look, ada):
    configure(api={"key": "user", "plan": lambda user: "0/month"})
    desk = look("ada")
    assert (desk.says.startswith("ada is refused"), "Prepaid" in desk.page.text) == (True, True)
    assert "grant" in desk.page.context["forms"]
    desk.do("grant", policy="api", amount=3, lasting="yes", reference=uuid4())
    assert (desk.says, bool(limiter.hit("api", ada, 3))) == ("ada is not refused now.", True)


def test_erasing_unspent_credit_says_how_much_and_needs_the_right_to_grant(configure, look, ada):
    configure(api={"rate": "2/month", "key": "user"})
    limiter.grant("api", ada, 500, lasting=True)
    desk = Desk(staff("view_client", "erase_client"), "ada").do("erase", sure="on")
    assert ("500 of unspent credit" in desk.page.text, QuotaGrant.objects.count()) == (True, 1)
    call_command("throttlekit", "erase", "--user", "ada", stdout=(out := io.StringIO()))
    assert out.getvalue().startswith("It takes away 500 of unspent credit.")
    assert look("ada").usage == [("api", 0, 2)]


@pytest.mark.parametrize("by", ["page", "command", "command, once she is deleted"])
def test_erasing_removes_her_rows_and_nobody_elses(configure, look, ada, admin_user, by):
    login = Policy("login", "0/h", key=["ip", "post:username"])
    for user in ada, admin_user:
        limiter.hit(Policy("api", "1/month"), user)
        limiter.hit(Policy("api", "1/month"), user)
        Override.objects.create(action="allow", subject=f"ip:192.0.2.1+user:{user.pk}")
        Override.objects.create(action="block", subject=f"user:{user.pk}", policy="other")
        if "deleted" not in by:
            limiter.hit(login, [ip_address("192.0.2.1"), user.username])
    Override.objects.create(action="allow", subject=f"user:{ada.pk}0")
    before = Denial.objects.count()
    if by == "page":
        assert not look("ada").do("erase").message
        assert "Overrides: 2." in look("ada").do("erase", sure="on").message
        assert "ada" not in str(list(LogEntry.objects.values()))
    elif by == "command":
        call_command("throttlekit", "erase", "--user", "ADA", stdout=io.StringIO())
    else:
        subject = f"user:{ada.pk}"
        ada.delete()
        call_command("throttlekit", "erase", "--subject", subject, stdout=io.StringIO())
    assert (Denial.objects.count(), Override.objects.count()) == (before / 2, 3)
    assert QuotaUsage.objects.get().subject == f"user:{admin_user.pk}"


def test_erasing_removes_every_entry_of_the_history_that_names_her(
    guard, configure, look, admin_client, ada, django_user_model
):
    configure(api={"rate": "9/month", "key": "user"})
    django_user_model.objects.create(pk=ada.pk * 10, username="bob")
    look("bob").do("override", action="block")
    his = set(LogEntry.objects.all())
    assert [log_in("wrong") for _ in range(6)][-1] == 429
    at_home = {"subject": Denial.objects.get().subject, "policy": "login:client"}
    selected = {"action": "block_subjects", "_selected_action": Denial.objects.get().pk}
    admin_client.post(PAGE.replace("client", "denial"), selected)
    look("192.0.2.1").do("reset", **at_home)
    desk = look("ada").do("grant", policy="api", amount=5, reference=uuid4())
    desk.do("override", action="allow").do("lift", override=Override.objects.latest("pk").pk)
    assert "lapse by themselves" in desk.do("erase", sure="on").message
    [left] = set(LogEntry.objects.all()) - his
    assert left.change_message.startswith("Erased.")
    assert LogEntry.objects.count() == len(his) + 1


def test_erasing_comes_back_for_a_denial_that_was_in_flight(
    look, ada, monkeypatch, django_capture_on_commit_callbacks
):
    waits = []

    def meanwhile(seconds):
        waits.append(seconds)
        limiter.hit(Policy("none", "0/h"), ada)
        assert Denial.objects.exists()

    monkeypatch.setattr(erasure, "time", SimpleNamespace(sleep=meanwhile))
    with django_capture_on_commit_callbacks(execute=True):
        look("ada").do("erase", sure="on")
    assert (waits, Denial.objects.exists()) == ([3], False)


def test_erasing_a_present_quota_says_how_much_and_needs_the_right_to_grant(configure, ada, clock):
    configure(api={"rate": "9/month", "key": "user"})
    limiter.hit("api", ada, 7)
    desk = Desk(staff("view_client", "erase_client"), "ada")
    assert ("the 7 used" in desk.page.text, 'value="erase"' in desk.page.text) == (True, False)
    assert "Nothing was erased" in desk.do("erase", sure="on").page.text
    assert QuotaUsage.objects.exists()
    clock.advance(31 * 86400)
    assert "Periods of quotas: 1." in desk.do("erase", sure="on").message


def test_erasing_two_parts_of_a_longer_subject_needs_the_right_to_grant_too(configure, ada):
    configure(api={"rate": "9/month", "key": ["ip", "user", "header:x-app"]})
    whole = [ip_address("192.0.2.1"), ada, "app"]
    limiter.hit("api", whole, 7)
    limiter.grant("api", whole, 5)
    desk = Desk(staff("view_client", "erase_client"), f"ip:192.0.2.1+user:{ada.pk}")
    assert "the 7 used" in desk.page.text
    assert "5 of unspent credit" in desk.page.text
    assert "Nothing was erased" in desk.do("erase", sure="on").page.text
    assert (QuotaUsage.objects.count(), QuotaGrant.objects.count()) == (1, 1)


def test_with_the_store_down_it_claims_neither_a_state_nor_a_reset(settings, configure, look, ada):
    configure(api={"rate": "2/h", "key": "user"})
    with Redis() as server:
        settings.CACHES = {"default": server.cache()}
    desk = look("ada")
    assert desk.says.startswith("The store is down")
    assert "Do it again later" in desk.do("reset").message
    configure(api={"rate": "2/h", "key": "user", "on_store_error": "deny"})
    assert "“api” refuses everybody" in look("ada").says


@pytest.mark.parametrize(
    ("action", "permission"),
    [
        ("reset", "reset_subject"),
        ("override", "add_override"),
        ("lift", "delete_override"),
        ("grant", "grant_quota"),
        ("reset_quota", "grant_quota"),
        ("revoke", "grant_quota"),
        ("erase", "erase_client"),
    ],
)
def test_each_action_has_its_permission(configure, client, ada, action, permission):
    configure(api={"rate": "2/month", "key": "user"})
    ada.is_staff = True
    ada.save()
    client.force_login(ada)
    ours = Permission.objects.filter(content_type__app_label="django_throttlekit")
    ada.user_permissions.set(ours.exclude(codename=permission))
    desk = Desk(client, "ada")
    assert action not in desk.page.context["forms"]
    assert client.post(PAGE + desk.url, {"do": action}).status_code == 403
    ada.user_permissions.set(ours.filter(codename__in=["view_client", permission]))
    offered = desk.do(action).page.context["forms"]
    assert (action in offered, {form.permission for form in offered.values()}) == (
        True,
        {permission},
    )


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ({"action": "allow"}, "logins stay as they are"),
        ({"action": "rate", "policy": "login:client", "rate": "99/h"}, "before its user is known"),
    ],
)
def test_an_override_on_a_user_does_not_claim_to_free_her_login(guard, look, ada, fields, note):
    assert [log_in("wrong") for _ in range(6)][-1] == 429
    desk = look("ada").do("override", **fields)
    assert (note in desk.message, "lifts" in desk.message, log_in("right")) == (True, False, 429)
    assert desk.says.startswith("ada is refused now at 192.0.2.1")


@pytest.mark.parametrize("holder", ["limit", "block", "block on her"])
def test_an_allow_that_does_not_reach_what_holds_her_says_so(configure, look, as_ada, ada, holder):
    configure(
        api={"rate": "0/h", "key": "user", "paths": "/async/"},
        site={"rate": "1/h", "paths": "/ok/"},
    )
    statuses(as_ada, "/async/", 1)
    allowed = targets.Target(f"user:{ada.pk}")
    if holder == "limit":
        statuses(as_ada, "/ok/", 1)
    elif holder == "block":
        Override.objects.create(action="block", subject="ip:192.0.2.0/24")
    else:
        Override.objects.create(action="block", subject=allowed.subject)
        allowed = targets.of_key("ada")
    Override.objects.create(action="allow", **allowed._asdict())
    assert look(f"user:{ada.pk}").says.startswith("ada is refused now")
    assert statuses(as_ada, "/ok/", 1) == [429 if holder == "limit" else 403]


def test_a_member_is_held_by_her_teams_plan_which_is_never_asked_about_her(
    configure, look, as_ada, ada
):
    team, asked = Group.objects.create(name="Acme"), set()

    def plan(value):
        asked.add(value)
        return Plan("1/month", renews=date(2026, 3, 20))

    configure(api={"key": lambda request: team, "plan": plan, "paths": "/ok/"})
    assert statuses(as_ada, "/ok/", 1) == [200]
    assert look("ada").says.startswith("ada is refused now by the policy “api”")
    assert statuses(as_ada, "/ok/", 1) == [429]
    assert "in each month of their plan" in look(f"auth.group:{team.pk}").page.text
    assert asked == {team}


def test_a_block_that_ends_past_this_zones_calendar_is_shown(settings, look, ada):
    settings.TIME_ZONE, end = "Asia/Tokyo", datetime(9999, 12, 31, 23, 59, tzinfo=UTC)
    Override.objects.create(action="block", subject=f"user:{ada.pk}", expires_at=end)
    assert "Until Dec. 31, 9999" in look("ada").page.text


def test_an_allow_on_her_reaches_a_limit_by_address_beside_one_by_user(configure, look, as_ada):
    configure(
        site={"rate": "1/h", "paths": "/ok/"}, api={"rate": "9/h", "key": "user", "paths": "/ok/"}
    )
    assert statuses(as_ada, "/ok/", 2) == [200, 429]
    assert look("ada").do("override", action="allow").says == "ada is not refused now."
    assert statuses(as_ada, "/ok/", 1) == [200]


@pytest.mark.parametrize(
    ("policy", "says", "status"),
    [("", "refused now at 192.0.2.1", 429), ("site", "not refused", 200)],
)
def test_the_page_knows_which_allow_reaches_a_limit_that_does_not_load_her(
    configure, look, as_ada, ada, policy, says, status
):
    configure(
        site={"rate": "1/h", "paths": "/ok/"},
        api={"rate": "0/h", "key": "user", "paths": "/async/"},
    )
    assert statuses(as_ada, "/async/", 1) + statuses(as_ada, "/ok/", 2) == [429, 200, 429]
    for name in {"api", policy}:
        Override.objects.create(action="allow", subject=f"user:{ada.pk}", policy=name)
    assert says in look("ada").says
    assert statuses(as_ada, "/ok/", 1) == [status]


def test_a_lockout_that_no_denial_has_shown_yet_is_not_called_none(guard, look, ada):
    assert [log_in("wrong") for _ in range(4)] == ["wrong password"] * 4
    assert look("ada").says == "ada is not refused now."
    log_in("wrong")
    desk = look("ada")
    assert desk.says.startswith("ada may be refused where 5 logins")
    assert (desk.do("reset").says, log_in("right")) == ("ada is not refused now.", "welcome")


def test_a_members_page_offers_a_grant_to_her_teams_quota(configure, look, as_ada):
    team = Group.objects.create(name="Acme")
    configure(api={"key": lambda request: team, "rate": "1/month", "paths": "/ok/"})
    assert statuses(as_ada, "/ok/", 1) == [200]
    desk = look("ada")
    assert desk.page.context["forms"]["grant"].fields["policy"].widget.choices == [("api", "api")]
    desk.do("grant", policy="api", amount=1, reference=uuid4())
    assert QuotaUsage.objects.get(subject=f"auth.group:{team.pk}").granted == 1
    [(made, _left, link)] = desk.page.context["grants"]
    assert ("Acme" in link, "Took back 1" in desk.do("revoke", grant=made.pk).message) == (
        True,
        True,
    )


def test_a_member_with_a_rate_of_her_own_is_shown_and_reset(configure, look, as_ada, ada):
    configure(site={"rate": "9/h", "paths": "/ok/"})
    Override.objects.create(action="rate", subject=f"user:{ada.pk}", policy="site", rate="1/h")
    assert statuses(as_ada, "/ok/", 2) == [200, 429]
    desk = look("ada")
    assert desk.says.count("refused") == 1
    assert desk.do("reset").says == "ada is not refused now."
    assert statuses(as_ada, "/ok/", 1) == [200]


@pytest.mark.parametrize("subject", ["auth.user:%d", "user:0%d", "AUTH.User:00%d"])
def test_another_spelling_of_a_users_subject_is_that_user(as_ada, ada, subject):
    call_command("throttlekit", "block", "--subject", subject % ada.pk)
    assert statuses(as_ada, "/ok/", 1) == [403]


def test_what_she_spent_under_a_rate_of_her_own_holds_nobody_once_it_is_lifted(
    configure, look, as_ada, ada
):
    configure(site={"rate": "2/h", "paths": "/ok/"})
    own = Override.objects.create(
        action="rate", subject=f"user:{ada.pk}", policy="site", rate="3/h"
    )
    assert statuses(as_ada, "/ok/", 4) == [200, 200, 200, 429]
    assert look("ada").do("lift", override=own.pk).says == "ada is not refused now."
    assert look("192.0.2.1").says == "192.0.2.1 is not refused now."
    assert statuses(as_ada, "/ok/", 1) == [200]


def test_a_block_on_an_address_and_a_name_together_outlasts_a_reset(guard, look, ada):
    assert [log_in("wrong") for _ in range(6)][-1] == 429
    Override.objects.create(action="block", subject=Denial.objects.get().subject)
    desk = look("ada")
    assert desk.says.startswith("ada is refused now at 192.0.2.1 by a block")
    assert desk.do("reset").says.startswith("ada is refused now at 192.0.2.1 by a block")
    assert "by a block on 192.0.2.1 + ada as typed" in desk.says
    assert log_in("right") == 403


def test_a_member_in_a_blocked_network_is_not_called_free_without_a_hint(look, as_ada):
    Override.objects.create(action="block", subject="ip:192.0.2.0/24")
    assert statuses(as_ada, "/ok/", 1) == [403]
    assert "ask for their address" in look("ada").says
    assert look("203.0.113.9").says == "203.0.113.9 is not refused now."


def test_a_ban_reads_as_one_and_lifting_it_frees_the_client(configure, look, admin_client):
    configure(probes={"rate": "1/h", "paths": "/.env", "ban": "1d"})
    scanner = Client(**HOME)
    assert statuses(scanner, "/.env", 1) == [404]
    assert "brings a ban from the whole site, for 1 day" in look("192.0.2.1").page.text
    assert statuses(scanner, "/.env", 1) + statuses(scanner, "/ok/", 1) == [429, 429]
    desk = look("192.0.2.1")
    assert "refused now by a ban on 192.0.2.1 for going over “probes”, for 1 day" in desk.says
    assert (">Ban</a>" in desk.page.text, "All policies <span" in desk.page.text) == (True, True)
    assert "by a ban" in desk.do("reset", subject="ip:192.0.2.9", policy="probes").message
    assert "Lifted the ban" in desk.do("lift", override=Override.objects.get().pk).message
    assert desk.says == "192.0.2.1 is not refused now."
    assert statuses(scanner, "/.env", 1) + statuses(scanner, "/ok/", 1) == [404, 200]


def test_a_block_beside_a_ban_stays_a_block_and_so_does_an_edited_ban(look, admin_client):
    end = datetime(2027, 1, 15, 9, tzinfo=UTC)
    ban = Override.objects.create(
        action="block", subject="ip:192.0.2.1", expires_at=end, banned_by="probes"
    )
    look("192.0.2.1").do("override", action="block", lasts="")
    for shown, words in ("only", "Ban"), ("none", "Block"):
        page = admin_client.get(f"{ADMIN}override/", {"bans": shown})
        assert (page.context["cl"].result_count, f">{words}</a></th>" in page.text) == (1, True)
    Form(admin_client, f"{ADMIN}override/{ban.pk}/change/").save(action="allow")
    assert not Override.objects.exclude(banned_by="").exists()


@pytest.mark.parametrize(("outcome", "words"), [("shed", "shed their"), ("invalid", "them 400")])
def test_a_refusal_that_no_counter_shows_is_told_while_it_is_recent(
    configure, look, clock, outcome, words
):
    configure(search={"max_wait": "200ms", "paths": "/ok/"})
    now = datetime.fromtimestamp(clock.time(), UTC)
    fields = {"subject": "ip:192.0.2.1", "ip": "192.0.2.1", "first_at": now, "last_at": now}
    Denial.objects.create(policy="search", outcome=outcome, **fields)
    assert words in look("192.0.2.1").says
    clock.advance(600)
    assert look("192.0.2.1").says == "192.0.2.1 is not refused now."
