"""What an operator does with quotas: the command, and what it shares with the admin."""

import csv
import io
import json
import shlex
from datetime import date
from ipaddress import ip_address

import pytest
from django.contrib.auth.models import Group
from django.core.management import CommandError, call_command

from django_throttlekit import Plan, limiter
from django_throttlekit.models import QuotaGrant, QuotaUsage
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.support.names import instances_of

pytestmark = pytest.mark.django_db
DAY = 86400


def run(line):
    out = io.StringIO(newline="")
    call_command("throttlekit", *shlex.split(line), stdout=out)
    return json.loads(out.getvalue()) if "--json" in line else out.getvalue()


def usage_of(subject, **options):
    usage = limiter.usage("api", subject, **options)[-1]
    return usage.used, usage.limit


def test_usage_shows_one_clients_periods_or_everybodys_present_one(plans, admin_user, org, clock):
    limiter.hit("api", admin_user, 3)
    clock.advance(30 * DAY)
    limiter.hit("api", admin_user, 4)
    limiter.hit("api", org)
    limiter.grant("api", admin_user, 5)
    who = f"user:{admin_user.pk}  admin"
    assert run("usage --user ADMIN").splitlines() == [
        f"2027-02-07 00:00 - 2027-03-07 00:00  api  10/month  4 used, 5 granted, 11 left  {who}",
        f"2027-01-07 00:00 - 2027-02-07 00:00  api  10/month  3 used, 0 granted, 7 left  {who}",
    ]
    assert [(r["name"], r["used"]) for r in run("usage --json")] == [("Acme", 1), ("admin", 4)]
    assert run("usage --ip 192.0.2.1") == "No use is recorded.\n"


@pytest.mark.parametrize(
    ("period", "used"),
    [("2027-01", [3]), ("' 2027/2 '", [4]), ("2027", [4, 3]), ("2027-02-07", [4]), ("2026", [])],
)
def test_a_period_belongs_to_the_month_that_it_starts_in(plans, org, clock, settings, period, used):
    settings.TIME_ZONE = "Pacific/Auckland"
    limiter.hit("api", org, 3)
    clock.advance(30 * DAY)
    limiter.hit("api", org, 4)
    assert [row["used"] for row in run(f"usage --period {period} --policy API --json")] == used


def test_a_policy_that_is_gone_can_still_be_billed(plans, org, configure):
    limiter.hit("api", org, 3)
    configure()
    assert [row["used"] for row in run("usage --policy api --json")] == [3]


def test_the_csv_opens_in_a_spreadsheet_and_text_stays_text(plans):
    formulas = ['=HYPERLINK("x")', "+1", "-1", "@x", "\t=1", "\N{FULLWIDTH EQUALS SIGN}1"]
    plain = 'Caf\xe9, "B"\nLtd'
    for name in *formulas, plain:
        limiter.hit("api", Group.objects.create(name=name), 2)
    exported = run("usage --csv").encode()
    assert exported.startswith(b"\xef\xbb\xbfstarts_at,ends_at,policy,subject,name,")
    rows = list(csv.DictReader(io.StringIO(exported.decode("utf-8-sig"), newline="")))
    assert {row["name"] for row in rows} == {*(f"'{name}" for name in formulas), plain}
    assert {(row["starts_at"], row["used"]) for row in rows} == {("2027-01-07 00:00:00", "2")}


def test_an_export_looks_names_up_together(plans, django_assert_max_num_queries):
    for group in Group.objects.bulk_create(Group(name=str(n)) for n in range(30)):
        limiter.hit("api", group)
    with django_assert_max_num_queries(2):
        assert len(list(quotas.records(quotas.periods()))) == 30


def test_a_grant_asks_the_plan_about_the_subjects_instance(plans, org):
    line = f"grant 1,000 --policy api --subject auth.group:{org.pk} --reference inv-7"
    assert "1000 extra until 2027-02-07 00:00+0000" in run(line)
    assert plans["asked"] == [org]
    assert "Nothing was added" in run(line)
    assert usage_of(org) == (0, 1010)


def test_a_grant_finds_a_keys_period_by_its_value_or_by_its_row(plans):
    run("grant 5 --policy api --key s3cret")
    run(f"grant 5 --policy api --subject {QuotaUsage.objects.get().subject}")
    limiter.hit("api", ip_address("192.0.2.1"))
    assert "ip:192.0.2.1 has used 1" in run("grant 7 --policy api --ip 192.0.2.1")
    assert (usage_of("s3cret"), usage_of(ip_address("192.0.2.1"))) == ((0, 20), (1, 17))


def test_a_key_that_needs_more_than_the_user_asks_for_the_subject(configure, admin_user, caplog):
    configure(api={"key": lambda request: request.owner, "plan": lambda owner: "10/month"})
    with pytest.raises(CommandError, match="--subject"):
        run("grant 5 --policy api --user admin")
    run(f"grant 5 --policy api --subject user:{admin_user.pk}")
    run("grant 1 --policy api --user admin")  # who has a row by now
    assert [row["granted"] for row in run("usage --user admin --json")] == [6]
    assert not caplog.text


def test_a_grant_needs_no_request_to_find_a_tiers_quota(configure, admin_user):
    configure(
        api={"key": "user", "rate": "1/min", "tiers": {"pro": "50/month"}}, TIER=lambda request: ""
    )
    run("grant 5 --policy api --user admin")
    assert usage_of(admin_user, tier="pro") == (0, 55)


@pytest.mark.parametrize("subject", ["org", "s3cret"])
def test_a_reset_works_whatever_the_billing_date_and_keeps_the_bill(plans, org, subject):
    subject = org if subject == "org" else subject
    limiter.hit("api", subject, 10)
    plans["now"] = Plan("10/month", renews=date(2020, 1, 9))
    limiter.hit("api", subject, 10)
    [text] = set(QuotaUsage.objects.values_list("subject", flat=True))
    assert (quotas.reset(text), quotas.reset(text), quotas.reset("user:0")) == (True, False, False)
    assert usage_of(subject) == (0, 10)
    assert [(row.used, row.remaining) for row in quotas.periods()] == [(10, 10)] * 2


def test_a_plan_that_counts_by_address_is_asked_about_one(configure):
    configure(api={"plan": lambda address: f"{address.version}/month"})
    run("grant 5 --policy api --ip 2001:db8::1")
    assert usage_of(ip_address("2001:db8::2")) == (0, 11)


def test_erasing_a_subject_leaves_nothing_of_it_and_all_of_others(plans, admin_user, org):
    for subject in admin_user, [admin_user, org], org:
        limiter.hit("api", subject, 2)
        limiter.grant("api", subject, 1)
    assert quotas.erase(f"user:{admin_user.pk}") == 2
    assert (QuotaUsage.objects.count(), QuotaGrant.objects.count()) == (1, 1)
    assert (usage_of(admin_user), usage_of(org)) == ((0, 10), (2, 11))


def test_an_erasure_warns_only_of_the_quotas_that_it_deletes(plans):
    limiter.hit("api", ip_address("192.0.2.1"), 3)
    assert "it forgets" not in run("erase --subject ip:192.0.2.0/24")
    assert QuotaUsage.objects.exists()
    assert "it forgets the 3 used" in run("erase --subject ip:192.0.2.1")
    assert not QuotaUsage.objects.exists()


def test_only_subjects_that_name_a_row_have_an_instance(admin_user, org):
    named = {f"user:{admin_user.pk}": admin_user, f"auth.group:{org.pk}": org}
    others = ["user:x", "user:0", f"user:{10**30}", "no.model:1", "ip:::1", "global", "a.b.c:1"]
    assert instances_of([*named, *others, f"user:{admin_user.pk}+tenant:a"]) == named


def test_prune_deletes_the_periods_whose_time_is_up(plans, org, clock):
    for subject in org, "s3cret":
        limiter.hit("api", subject)
    clock.advance(120 * DAY)
    assert "Rows of the ledger deleted" in run("prune")
    assert [row.subject for row in quotas.periods()] == [f"auth.group:{org.pk}"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("usage --period 2027-13", "such as 2027-01"),
        ("usage --period 01/02/2027", "such as 2027-01"),
        ("usage --csv --json", "not both"),
        ("usage --policy apo", "Did you mean 'api'"),
        ("grant 5 --user admin", "--policy"),
        ("grant 5 --policy api", "--ip"),
        ("grant 0 --policy api --user admin", "whole number from 1"),
        ("grant 1.000 --policy api --user admin", "whole number from 1"),
        ("grant 1,5 --policy api --user admin", "whole number from 1"),
        ("grant 5 --policy api --subject auth.group:0", "no quota"),
        (f"grant 5 --policy api --user admin --reference {'x' * 201}", "up to 200"),
    ],
)
def test_wrong_arguments_get_one_clear_line_and_change_nothing(plans, admin_user, line, reason):
    with pytest.raises(CommandError, match=reason):
        run(line)
    assert not QuotaUsage.objects.exists()


def test_a_plan_that_fails_stops_a_grant_but_not_a_reset(plans, admin_user):
    limiter.hit("api", admin_user)
    plans["now"] = KeyError()
    with pytest.raises(CommandError, match="failed"):
        run("grant 5 --policy api --user admin")
    assert quotas.reset(f"user:{admin_user.pk}")
