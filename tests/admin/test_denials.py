import csv
import io
import re
from ipaddress import ip_address, ip_network
from urllib.parse import urlencode

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group
from django.db import connection
from django.test.utils import CaptureQueriesContext
from rest_framework.authtoken.models import Token

from django_throttlekit import Policy, limiter, ratelimit
from django_throttlekit.admin import denials
from django_throttlekit.audit.denial_search import search
from django_throttlekit.models import Denial, Override
from django_throttlekit.support import targets
from tests.project.views import ok
from tests.support import statuses
from tests.support.forms import ADMIN, staff
from tests.support.servers import Redis

pytestmark = pytest.mark.django_db
NONE = Policy("none", "0/h")


def act(client, action, **which):
    ids = list(Denial.objects.filter(**which).values_list("pk", flat=True))
    return client.post(f"{ADMIN}denial/", {"action": action, "_selected_action": ids}, follow=True)


@pytest.mark.parametrize(
    ("query", "found"),
    [
        (" 203.0.113.9", ["ip:203.0.113.9"]),
        ("203.0.112.0/23", ["ip:203.0.113.9"]),
        ("203.0.113.0/29", []),
        ("2001:DB8::1", ["ip:2001:db8::/64"]),
        ("2001:db8::/48", ["ip:2001:db8::/64"]),
        ("Admin", ["user:"]),
        ("admin@example.com", ["user:"]),
        ("hunter2", ["key:"]),
        ("ADA", ["ip:192.0.2.1+field:"]),
        ("'\"%\0", []),
    ],
)
@pytest.mark.parametrize("method", ["get", "post"])
def test_one_search_finds_an_address_a_user_or_a_keys_value(
    admin_client, admin_user, method, query, found
):
    for subject in ip_address("203.0.113.9"), ip_address("2001:db8::7"), admin_user, "hunter2":
        limiter.hit(NONE, subject)
    limiter.hit(Policy("login", "0/h", key=["ip", "post:name"]), [ip_address("192.0.2.1"), "ada"])
    response = getattr(admin_client, method)(f"{ADMIN}denial/", {"q": query}, follow=True)
    subjects = (
        [row.subject for row in response.context["cl"].result_list] if "\0" not in query else []
    )
    assert response.status_code == 200
    assert len(subjects) == len(found)
    assert all(map(str.startswith, subjects, found))


@pytest.mark.parametrize("page", ["denial", "override"])
@pytest.mark.parametrize(
    ("secret", "found"), [(" hunter2 ", 1), ("hunter3", 0), ("sk.live:hunter", 0)]
)
def test_a_search_keeps_a_keys_value_out_of_the_url(admin_client, page, secret, found):
    limiter.hit(NONE, "hunter2")
    Override.objects.create(action="block", subject=targets.of_key("hunter2").subject)
    response = admin_client.post(f"{ADMIN}{page}/", {"q": secret}, follow=True)
    assert "hunter" not in f"{response.redirect_chain} {response.text}"
    assert response.context["cl"].result_count == found
    again = admin_client.post(f"{ADMIN}{page}/", {"q": response.context["cl"].query}, follow=True)
    assert again.redirect_chain == response.redirect_chain


@pytest.mark.parametrize(
    ("page", "text"),
    [
        *(("denial", text) for text in ("192.0.2.77", "Admin", "auth.group:7", "none", "")),
        ("override", "scraper"),
    ],
)
def test_other_searches_stay_readable_and_keep_the_filters(admin_client, page, text):
    limiter.hit(NONE, "a")
    Override.objects.create(action="block", subject="ip:203.0.113.9", note="A scraper")
    response = admin_client.post(f"{ADMIN}{page}/?o=2&p=3&q=old", {"q": text})
    assert response.url == "?" + urlencode({"o": 2, "q": text})


def test_a_reset_frees_one_customer_who_can_then_be_limited_again(mount, admin_client, client):
    mount(a=ratelimit(lambda request: "1/h", penalty="1d")(ok))
    ada, bob = {"REMOTE_ADDR": "192.0.2.1"}, {"REMOTE_ADDR": "192.0.2.2"}
    assert statuses(client, "/a/", 2, **ada) == statuses(client, "/a/", 2, **bob) == [200, 429]
    assert "Reset 1 subject" in act(admin_client, "reset_subjects", ip="192.0.2.1").text
    assert (statuses(client, "/a/", 2, **ada), statuses(client, "/a/", 1, **bob)) == (
        [200, 429],
        [429],
    )
    assert "Reset" in LogEntry.objects.get().change_message


def test_a_subject_can_be_blocked_from_its_denial(admin_client, client):
    for address in "192.0.2.1", "127.0.0.1":
        limiter.hit(NONE, ip_address(address))
    assert "Blocked 1 subject" in act(admin_client, "block_subjects", ip="192.0.2.1").text
    assert client.get("/ok/", REMOTE_ADDR="192.0.2.1").status_code == 429
    assert {e.object_repr for e in LogEntry.objects.all()} == {"block ip:192.0.2.1", "ip:192.0.2.1"}


def test_text_stays_text_in_the_csv(admin_client):
    names = ['=HYPERLINK("x")', "+1", "-1", "@x", 'caf\xe9, "b"']
    for name in names:
        limiter.hit(Policy(name, "0/h"), "a")
    exported = act(admin_client, "export_csv").getvalue().decode("utf-8-sig")
    assert {row["policy"] for row in csv.DictReader(io.StringIO(exported))} == {
        *(f"'{n}" for n in names[:4]),
        names[4],
    }


def test_denials_are_read_only(admin_client):
    limiter.hit(NONE, "a")
    row = f"{ADMIN}denial/{Denial.objects.get().pk}/"
    assert admin_client.get(row + "change/").status_code == 200
    assert {
        admin_client.post(url).status_code
        for url in (row + "change/", row + "delete/", f"{ADMIN}denial/add/")
    } == {403}


@pytest.mark.parametrize(
    ("permission", "action"),
    [
        ("reset_subject", "reset_subjects"),
        ("grant_quota", "reset_quotas"),
        ("add_override", "block_subjects"),
        ("export_denial", "export_csv"),
    ],
)
def test_each_action_has_its_permission(permission, action):
    limiter.hit(NONE, "a")
    client = staff("view_denial", permission)
    choices = client.get(f"{ADMIN}denial/").context["action_form"].fields["action"].choices
    assert [name for name, _ in choices if name] == [action]


ADDRESSES = [
    *("2001:db8::5", "2001:db8::1:0:0:1", "2001:db8:0:1::5", "2001:db8:0:100::5", "2001:db8:1::5"),
    *("2001:db8:10::5", "2a00:0:0:1::5", "2a00::5", "2001:db8:a:b:c:d:e:f", "2001:db8:a:b0::1"),
    *("10.1.2.3", "10.1.20.3", "10.10.2.3", "10.1.2.130", "101.1.2.3"),
]


def test_a_search_for_a_network_finds_its_addresses_and_no_others(admin_client):
    for address in ADDRESSES:
        limiter.hit(NONE, ip_address(address))
    for address in map(ip_address, ADDRESSES):
        for length in (0, 8, 16, 20, 24, 25) if address.version == 4 else (3, 32, 44, 48, 56, 64):
            network = ip_network((address, length), strict=False)
            found = Denial.objects.filter(search(str(network))).values_list("ip", flat=True)
            expected = {a for a in ADDRESSES if ip_address(a) in network}
            assert set(found) == expected, network
    rows = admin_client.get(f"{ADMIN}denial/", {"q": "2001:db8::5"}).context["cl"].result_list
    assert {row.subject for row in rows} == {"ip:2001:db8::/64"}


@pytest.mark.parametrize(
    ("span", "found"),
    [
        ({"since": "2027-01-15T17:01"}, 2),
        ({"since": " 2027-01-15 17:01:40", "until": "2027-01-15T17:02"}, 1),
        ({"since": "", "until": "2027-01-15T08:01:00+00:00"}, 1),
        ({"since": "2027-01-15"}, 3),
        ({"since": "soon"}, "Enter a valid date"),
        ({"since": "0001-01-01"}, "Enter a valid date"),
        ({"since": "2027-01-16", "until": "2027-01-15"}, "must end after"),
    ],
)
def test_the_list_filters_by_any_span_in_local_time(settings, admin_client, clock, span, found):
    settings.TIME_ZONE = "Asia/Tokyo"
    for _ in range(3):
        limiter.hit(NONE, "a")
        clock.advance(60)
    response = admin_client.get(f"{ADMIN}denial/", span)
    if isinstance(found, int):
        assert response.context["cl"].result_count == found
    else:
        assert (found in response.text, response.context["cl"].result_count) == (True, 0)


def test_a_list_past_what_is_counted_says_more_than(admin_client, monkeypatch):
    monkeypatch.setattr(denials, "MAX_COUNTED", 4)
    monkeypatch.setattr(denials.DenialAdmin, "list_per_page", 2)
    for subject in "aabcd":
        limiter.hit(NONE, subject)
    assert "<strong>5</strong>. Rows: 4." in admin_client.get(f"{ADMIN}denial/").text
    limiter.hit(NONE, "e")
    text = admin_client.get(f"{ADMIN}denial/?policy=none").text
    assert "More than 4 rows" in text
    assert "?policy=none&amp;p=2" in text
    assert not re.search(r"(?<!more than )4 denials", text)
    shown = admin_client.get(f"{ADMIN}denial/").context["cl"]
    assert shown.full_result_count == shown.result_count  # else django-unfold says "4 results"


def test_the_export_has_dates_and_names_that_a_spreadsheet_reads(
    admin_client, django_user_model, clock
):
    limiter.hit(NONE, django_user_model.objects.create(username="j\xfcrgen"))
    exported = act(admin_client, "export_csv").getvalue()
    [row] = csv.DictReader(io.StringIO(exported.decode("utf-8-sig")))
    assert exported.startswith(b"\xef\xbb\xbf")
    assert (row["user"], row["name"]) == ("j\xfcrgen", "j\xfcrgen")
    assert row["last_at"] == "2027-01-15 08:00:00"


def test_subjects_are_named_and_linked_at_no_query_for_each(admin_client, django_user_model):
    def queries():
        with CaptureQueriesContext(connection) as made:
            return admin_client.get(f"{ADMIN}denial/").text, len(made)

    counts = []
    for names in ["<b>ada"], "bcdefgh":
        for name in names:
            limiter.hit(NONE, user := django_user_model.objects.create(username=name))
            limiter.hit(NONE, Group.objects.create(name=f"team {name}"))
        text, count = queries()
        counts.append(count)
    assert counts[0] == counts[1]
    assert f'client/?subject=user%3A{user.pk}" title="user:{user.pk}">h</a>' in text
    assert ("team h</a>" in text, "<b>ada" in text) == (True, False)


def test_after_a_reset_the_list_says_what_still_holds_them(admin_client):
    limiter.hit(NONE, ip_address("192.0.2.1"))
    Override.objects.create(action="block", subject="ip:192.0.2.0/24")
    assert "refused now by a block on 192.0.2.0/24" in act(admin_client, "reset_subjects").text


def test_blocking_twice_makes_one_block(admin_client):
    limiter.hit(NONE, "a")
    for _ in range(2):
        assert "Blocked 1 subject" in act(admin_client, "block_subjects").text
    assert Override.objects.count() == 1


def test_the_quotas_of_many_subjects_are_reset_by_an_action_of_their_own(admin_client):
    monthly, subjects = Policy("monthly", "1/month"), list(map(str, range(25)))
    assert sum(bool(limiter.hit(monthly, subject)) for subject in subjects * 2) == 25
    text = act(admin_client, "reset_subjects").text
    assert ("is a quota" in text, "Reset 25" in text, bool(limiter.peek(monthly, "0"))) == (
        True,
        False,
        False,
    )
    assert "Reset 25 subjects" in act(admin_client, "reset_quotas").text
    assert all(limiter.hit(monthly, subject) for subject in subjects)


def test_everybody_is_not_blocked_from_a_denial(admin_client):
    limiter.hit(Policy("all", "0/h", key="global"))
    assert "stands for many clients" in act(admin_client, "block_subjects").text
    assert not Override.objects.exists()


@pytest.mark.parametrize(
    ("rate", "action", "is_done"),
    [("1/h", "reset_subjects", False), ("1/month", "reset_quotas", True)],  # the ledger has a quota
)
def test_a_reset_says_whether_it_got_through_with_the_store_down(
    admin_client, settings, rate, action, is_done
):
    with Redis() as server:
        settings.CACHES = {"default": server.cache()}
        policy = Policy("spent", rate)
        assert [bool(limiter.hit(policy, "a")) for _ in range(2)] == [True, False]
    text = act(admin_client, action).text
    assert ("The store is down, so" in text, "Reset 1" in text) == (not is_done, is_done)
    assert limiter.peek(policy, "a")  # on this host, either way


def test_deleting_several_blocks_tells_of_one_that_still_holds(admin_client):
    for subject in "ip:192.0.2.0/24", "ip:192.0.2.1", "ip:192.0.2.2":
        Override.objects.create(action="block", subject=subject)
    chosen = list(Override.objects.exclude(subject__contains="/").values_list("pk", flat=True))
    form = {"action": "delete_selected", "_selected_action": chosen, "post": "yes"}
    text = admin_client.post(f"{ADMIN}override/", form, follow=True).text
    assert ("inside a blocked network" in text, Override.objects.count()) == (True, 1)


def test_a_block_that_refuses_nobody_is_not_called_done(configure, admin_client):
    limiter.hit(NONE, ip_address("192.0.2.1"))
    configure(EXEMPT="192.0.2.0/24")
    text = act(admin_client, "block_subjects").text
    assert ("Blocked 1" in text, "refuses nobody. The address is in" in text) == (False, True)


def test_a_search_for_a_token_finds_its_users_denials(admin_client, admin_user):
    limiter.hit(NONE, admin_user)
    token = Token.objects.create(user=admin_user).key
    response = admin_client.post(f"{ADMIN}denial/", {"q": token}, follow=True)
    assert (response.context["cl"].result_count, token in response.text) == (1, False)


@pytest.mark.parametrize("by", ["rate", "plan"])
def test_a_reset_gives_back_only_what_refused_her(configure, admin_client, ada, by):
    rates = "2/min, 5/day, 9/month"
    configure(api={"key": "user", by: rates if by == "rate" else lambda user: rates})
    assert [bool(limiter.hit("api", ada)) for _ in range(3)] == [True, True, False]
    assert "Reset 1 subject" in act(admin_client, "reset_subjects").text
    assert [usage.used for usage in limiter.usage("api", ada)] == [0, 2, 2]


@pytest.mark.parametrize("text", ["ADA", "ada@example.com", "Ada Lovelace"])
def test_a_login_denial_has_the_name_that_was_searched_for(guard, admin_client, client, ada, text):
    statuses(client, "/signin/", 6, "post", data={"username": "Ada", "password": "wrong"})
    assert "typed value" in admin_client.get(f"{ADMIN}denial/").text
    found = admin_client.post(f"{ADMIN}denial/", {"q": text}, follow=True).text
    row = admin_client.get(re.search(r'href="([^"]*/change/[^"]*)"', found)[1]).text
    for page in found, row:
        assert ("127.0.0.1 + ada as typed" in page, "typed value" in page) == (True, False)


@pytest.mark.parametrize("options", [{"dry_run": True}, {}, {"key": "global"}])
def test_a_block_for_all_policies_is_recorded_under_none_of_them(
    configure, admin_client, client, options
):
    configure(site={"rate": "9/h", "paths": "/ok/", **options})
    Override.objects.create(action="block", subject="ip:192.0.2.1")
    assert statuses(client, "/ok/", 1, REMOTE_ADDR="192.0.2.1") == [403]
    denial = Denial.objects.get()
    assert (denial.policy, denial.subject, denial.outcome) == ("*", "ip:192.0.2.1", "blocked")
    assert "<div>All policies<" in admin_client.get(f"{ADMIN}denial/").text
    assert "<td>All policies</td>" in admin_client.get(f"{ADMIN}dashboard/").text
    assert "came from no counter" in act(admin_client, "reset_subjects").text
