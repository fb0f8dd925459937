"""Overrides in the admin, judged by what requests then meet."""

from datetime import UTC, datetime
from ipaddress import ip_address

import pytest
from django.contrib.admin.models import LogEntry
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from django_throttlekit import Policy, limiter
from django_throttlekit.models import Override, StoredPolicy
from django_throttlekit.overrides.effects import state
from django_throttlekit.policies.policy import in_code
from django_throttlekit.support import targets
from tests.support.forms import ADMIN, Form, staff

pytestmark = pytest.mark.django_db
LIST, IP = f"{ADMIN}override/", "203.0.113.9"
POLICIES = {
    "site": {"rate": "2/h, 50/month", "paths": "/ok/", "key": "user"},
    "login": {"rate": "1/h", "paths": "/signin/", "key": "post:username"},
}


@pytest.fixture(autouse=True)
def _site(configure):
    configure(**POLICIES)


@pytest.fixture
def add(admin_client):
    def post(**fields):
        return Form(admin_client, f"{LIST}add/").save(**{"action": "block", "who": IP, **fields})

    return post


def request():
    return Client().get("/ok/", REMOTE_ADDR=IP)


def row(action, subject=f"ip:{IP}", **more):
    return Override.objects.create(action=action, subject=subject, **more)


def found(client, text):
    results = client.post(LIST, {"q": text}, follow=True).context["cl"].result_list
    return sorted(each.subject for each in results)


@pytest.mark.parametrize(
    ("fields", "subject"),
    [
        ({"who": " 203.0.113.9 / 24 "}, "ip:203.0.113.0/24"),
        ({"who": "2001:DB8::7"}, "ip:2001:db8::/64"),
        ({"kind": "user", "who": "ADMIN@example.com", "action": "rate", "rate": "99/min"}, "user:"),
        ({"kind": "key", "who": "hunter2"}, "key:"),
        ({"kind": "subject", "who": "shop.order:7"}, "shop.order:7"),
    ],
)
def test_an_override_is_saved_as_typed_and_keeps_no_secret(add, admin_client, fields, subject):
    assert "Saved" in add(**fields).said
    assert Override.objects.get().subject.startswith(subject)
    assert "hunter2" not in str([*Override.objects.values(), *LogEntry.objects.values()])
    assert len(found(admin_client, fields["who"])) == 1


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"who": "203.0.113"}, "not an address"),
        ({"kind": "user", "who": "nobody"}, "No user"),
        ({"kind": "user", "who": "user:4040"}, "No user"),
        ({"kind": "subject", "who": "user:4040"}, "does not exist"),
        ({"kind": "subject", "who": "auth.group:" + "9" * 30}, "does not exist"),
        ({"policy": "sitee"}, "Did you mean 'site'"),
        ({"action": "rate"}, "100/min"),
        ({"rate": "5/s"}, "goes with the action"),
        ({"expires_at_0": "2001-01-01", "expires_at_1": "00:00"}, "past"),
        ({"expires_at_0": "0001-01-01", "expires_at_1": "00:00"}, "past"),
        ({"expires_at_1": "12:00"}, "date"),
        ({"expires_at_0": "2999-01-01", "duration": "1h"}, "not both"),
    ],
)
def test_a_wrong_override_is_refused(add, fields, error):
    assert error in str(add(**fields).errors)
    assert not Override.objects.exists()


def test_all_errors_are_shown_at_once(add):
    errors = add(who="x", policy="x", action="rate", rate="x", expires_at_0="2001-01-01").errors
    assert errors.keys() == {"who", "policy", "rate", "expires_at"}


@pytest.mark.parametrize(
    ("fields", "wait"), [({"duration": "1h"}, 3600), ({"expires_at_0": "2027-01-15"}, 57_599)]
)
def test_a_block_lasts_an_hour_or_through_a_day(add, clock, fields, wait):
    add(**fields)
    assert request()["Retry-After"] == str(wait)


@pytest.mark.parametrize("aware", [True, False])
@pytest.mark.parametrize("zone", ["America/Los_Angeles", "Pacific/Kiritimati"])
def test_an_end_on_the_last_day_there_is_can_be_saved_and_shown(settings, add, zone, aware):
    settings.TIME_ZONE, settings.USE_TZ = zone, aware
    assert "9999" in add(expires_at_0="9999-12-31", expires_at_1="23:59", _continue="1").said
    assert request().status_code == 429


def test_a_row_that_ends_past_this_zones_calendar_still_opens(settings, admin_client):
    settings.TIME_ZONE = "Asia/Tokyo"
    block = row("block", expires_at=datetime(9999, 12, 31, 23, 59, tzinfo=UTC))
    assert "Nothing was changed" in Form(admin_client, f"{LIST}{block.pk}/change/").save().said


def test_blocking_twice_leaves_one_block_with_the_later_end(add, admin_client, clock):
    add(duration="1h", note="scraper")
    assert "there already" in add(duration="1d", note="again").said
    add(duration="15min")
    block = Override.objects.get()
    assert (request()["Retry-After"], block.note) == ("86400", "scraper\nagain")
    admin_client.post(f"{LIST}{block.pk}/delete/", {"post": "yes"})
    assert request().status_code == 200


def test_a_double_click_and_a_save_with_no_edit_log_nothing_more(add, admin_client):
    add(duration="1h"), add(duration="1h")
    form = Form(admin_client, f"{LIST}{Override.objects.get().pk}/change/")
    assert ("Nothing was changed" in form.save().said, LogEntry.objects.count()) == (True, 1)
    form.save(duration="1d")
    assert int(request()["Retry-After"]) > 86_000


def test_a_block_that_an_allow_overtook_wins_again(add):
    add(), add(action="allow")
    assert request().status_code == 200
    add()
    assert (request().status_code, Override.objects.filter(action="block").count()) == (403, 1)


def test_a_short_allow_does_not_revive_a_lasting_one(add, clock):
    add(action="allow"), add()
    assert "applies again: block" in add(action="allow", duration="1h").said
    clock.advance(3600)
    assert request().status_code == 403


@pytest.mark.parametrize("other", [f"ip:{IP}", "ip:203.0.113.0/24"])
def test_deleting_a_block_says_what_still_blocks(admin_client, other):
    row("block", other)
    said = Form(admin_client, f"{LIST}{row('block').pk}/delete/").save().said
    assert (f"block {other}" in said, request().status_code) == (True, 403)


@pytest.mark.parametrize(
    ("rules", "codes", "status"),
    [
        ([("block",), ("allow",)], ["shadowed", "in_force"], 200),
        ([("block",), ("rate", "", "site")], ["in_force", "shadowed"], 403),
        ([("rate",), ("block", "/24")], ["shadowed", "in_force"], 403),
        ([("allow",), ("block", "/24")], ["in_force", "in_force"], 200),
        ([("allow", "", "site"), ("block",)], ["in_force", "in_force"], 200),
        ([("rate",), ("rate",)], ["shadowed", "in_force"], 200),
        ([("block",), ("block",)], ["in_force", "in_force"], 403),
        ([("block", "", "gone")], ["idle"], 200),
    ],
)
def test_the_list_shows_the_state_that_requests_meet(admin_client, rules, codes, status):
    for action, network, policy in ((*rule, "", "")[:3] for rule in rules):
        subject = "ip:203.0.113.0/24" if network else f"ip:{IP}"
        row(action, subject, policy=policy, rate="9/h" if action == "rate" else "")
    listed = admin_client.get(LIST).context["cl"].result_list
    assert ([each.found.code for each in listed][::-1], request().status_code) == (codes, status)


def test_a_users_block_overrules_her_allow_on_one_policy(admin_client, admin_user):
    row("block", f"user:{admin_user.pk}")
    allow = row("allow", f"user:{admin_user.pk}", policy="site")
    assert (state(allow).code, admin_client.get("/ok/").status_code) == ("shadowed", 403)


@pytest.mark.parametrize(
    ("change", "note"), [({"enabled": False}, "switched off"), ({"dry_run": True}, "dry run")]
)
def test_a_block_on_a_policy_that_refuses_nobody_says_so(add, change, note):
    StoredPolicy.objects.create(name="site", **change)
    assert (note in add(policy="site").said, request().status_code) == (True, 200)


def test_a_block_on_an_exempt_address_says_so(configure, add):
    configure(**POLICIES, EXEMPT="203.0.113.0/24")
    assert ("EXEMPT" in add().said, request().status_code) == (True, 200)


def test_a_rate_says_what_it_leaves_alone(add, client, monkeypatch):
    monkeypatch.setattr(in_code, "_by_name", {})  # or the project's policies would be named too
    said = add(action="rate", rate="100/min").said
    assert "logins stay as they are: login" in said
    assert "quota still counts" in said
    assert "q=50" in request()["RateLimit-Policy"]
    assert "q=1;" in client.post("/signin/", REMOTE_ADDR=IP)["RateLimit-Policy"]
    assert "quota" not in add(action="rate", rate="9/month", policy="site").said


@pytest.mark.parametrize(
    ("text", "subjects"),
    [
        (IP, ["ip:203.0.113.0/24", f"ip:{IP}+user:1"]),
        ("203.0.113.0/25", ["ip:203.0.113.0/24", "ip:203.0.113.90"]),
        ("203.0.112.0/23", ["ip:203.0.113.0/24", "ip:203.0.113.90"]),
        ("2001:DB8:0:7::5", ["ip:2001:db8::/48"]),
        ("2001:db8::/32", ["ip:2001:db8:1::/64", "ip:2001:db8::/48"]),
        ("198.51.100.1", []),
        ("'\"%\0", []),
    ],
)
def test_a_search_finds_the_networks_around_an_address(admin_client, text, subjects):
    for subject in "203.0.113.0/24", "203.0.113.90", "2001:db8::/48", "2001:db8:1::/64":
        row("block", f"ip:{subject}")
    row("block", f"ip:{IP}+user:1")
    assert found(admin_client, text) == subjects


def test_a_search_finds_the_block_on_a_members_login(add, admin_client, client):
    add(kind="key", who="Admin@example.com")
    assert client.post("/signin/", {"username": "admin@example.com"}).status_code == 403
    assert found(admin_client, "admin") == [targets.of_key("Admin@example.com").subject]


def test_a_user_who_has_no_row_but_was_denied_can_be_blocked(add):
    member = type("TokenUser", (), {"is_authenticated": True, "pk": 4040})()
    limiter.hit(Policy("none", "0/h"), member)
    add(kind="subject", who="user:4040")
    assert (limiter.hit("site", member).allowed, limiter.hit("site", ip_address(IP)).allowed) == (
        False,
        True,
    )


def test_the_list_costs_no_more_queries_for_more_rows(admin_client):
    counts = []
    for many in 2, 40:
        for n in range(many):
            row("block", f"ip:2001:db8:{n}::/64"), row("allow", f"user:{n}")
        admin_client.get(LIST)
        with CaptureQueriesContext(connection) as queries:
            admin_client.get(LIST)
        counts.append(len(queries))
    assert 0 < counts[1] <= counts[0]


def test_a_viewer_can_open_an_override():
    page = staff("view_override").get(f"{LIST}{row('allow', 'user:77').pk}/change/").text
    assert ("user:77" in page, "In force" in page) == (True, True)


@pytest.mark.parametrize("mine", [{"note": "mine"}, {"duration": "1h"}])
def test_the_second_of_two_operators_is_told_and_undoes_nothing(admin_client, clock, mine):
    url = f"{LIST}{row('allow').pk}/change/"
    first, second = Form(admin_client, url), Form(admin_client, url)
    first.save(action="block", duration="1d")
    again = second.save(**mine)
    assert f"It is now: block ip:{IP} (all policies), for 1 day" in again.errors["__all__"]
    assert request()["Retry-After"] == "86400"
    assert "Saved" in again.save().said
    assert request()["Retry-After"] == ("3600" if "duration" in mine else "86400")


@pytest.mark.parametrize("edit", [{"note": "a\r\nb"}, {"duration": "1h"}, {"policy": "site"}])
def test_a_double_click_on_an_edit_is_no_conflict(admin_client, edit):
    form = Form(admin_client, f"{LIST}{row('block').pk}/change/")
    assert (form.save(**edit).errors, form.save(**edit).errors) == ({}, {})


def test_a_block_on_a_keys_value_names_the_policies_that_it_reaches(add):
    assert "only under policies that count by a value: login" in add(kind="key", who="abc").said
