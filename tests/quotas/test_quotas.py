"""Quotas as a project uses them: plans, usage, grants and thresholds."""

from datetime import UTC, date, datetime
from functools import partial
from uuid import uuid4

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import transaction
from rest_framework.authtoken.models import Token

from django_throttlekit import Plan, Policy, Usage, limiter
from django_throttlekit.models import QuotaUsage
from tests.conftest import START
from tests.support import left, statuses

pytestmark = pytest.mark.django_db


def at(*fields):
    return datetime(*fields, tzinfo=UTC).timestamp()


def test_usage_reads_each_rate_shortest_first_and_spends_nothing(clock, org):
    policy = Policy("p", "90000/year, 10000/month, 60/min")
    limiter.hit(policy, org, 7)
    expected = [
        Usage("60/min", 60, 7, 53, START + 60),
        Usage("10000/month", 10000, 7, 9993, at(2027, 2, 1)),
        Usage("90000/year", 90000, 7, 89993, at(2028, 1, 1)),
    ]
    assert limiter.usage(policy, org) == async_to_sync(limiter.ausage)(policy, org) == expected
    assert [row.used for row in QuotaUsage.objects.all()] == [7, 7]


def test_a_spent_quota_waits_for_the_billing_date(plans, clock, web, admin_user):
    clock.set(at(2027, 1, 31, 12))
    web.force_login(admin_user)
    assert statuses(web, "/ok/", 11) == [200] * 10 + [429]
    assert int(web.get("/async/")["Retry-After"]) == at(2027, 2, 7) - at(2027, 1, 31, 12)
    clock.set(at(2027, 2, 7))
    assert left(web.get("/ok/")) == 9


def test_a_top_up_outlives_an_upgrade_and_lapses_with_the_period(plans, clock, org):
    plans["now"] = "1000/month"
    limiter.hit("api", org, 1000)
    assert async_to_sync(limiter.agrant)("api", org, 1000, reference="inv-7")
    assert not limiter.grant("api", org, 1000, reference=" inv-7\n")
    plans["now"] = "5000/month"
    assert limiter.usage("api", org) == [
        Usage("5000/month", 6000, 1000, 5000, at(2027, 2, 1), credit=1000)
    ]
    assert (limiter.hit("api", org, 5000).limit, limiter.hit("api", org).allowed) == (6000, False)
    clock.set(at(2027, 2, 1))
    assert limiter.usage("api", org)[0].limit == 5000


def test_a_grant_goes_to_the_longest_quota(org):
    policy = Policy("p", "9/week, 5/day", algorithm="calendar")
    limiter.grant(policy, org, 1)
    assert [usage.limit for usage in limiter.usage(policy, org)] == [5, 10]


def test_prepaid_credit_is_a_grant_on_a_quota_of_nothing(plans, org):
    plans["now"] = "0/month"
    assert not limiter.hit("api", org)
    limiter.grant("api", org, 2)
    assert [limiter.hit("api", org).allowed for _ in range(3)] == [True, True, False]


def test_a_grant_is_rolled_back_with_its_transaction(plans, org):
    with pytest.raises(KeyError), transaction.atomic():
        limiter.grant("api", org, 5, reference="inv-7")
        raise KeyError
    assert limiter.usage("api", org)[0].limit == 10
    assert limiter.grant("api", org, 5, reference="inv-7")


def test_views_tasks_and_a_shell_share_one_count(plans, client, rf, admin_user):
    client.get("/api/", headers={"Authorization": f"Token {Token.objects.create(user=admin_user)}"})
    client.force_login(admin_user)
    request = client.get("/ok/").wsgi_request
    limiter.hit("api", admin_user)
    limiter.grant("api", request, 5)
    assert limiter.usage("api", request) == limiter.usage("api", admin_user)
    assert limiter.usage("api", admin_user)[0].remaining == 12
    assert plans["asked"] == [admin_user] * 7


def test_a_plan_is_asked_about_an_anonymous_user_who_is_counted_by_address(plans, client):
    assert left(client.get("/ok/")) == 9
    assert plans["asked"] == [AnonymousUser()]
    assert QuotaUsage.objects.get().subject == "ip:127.0.0.1"


@pytest.mark.parametrize("answer", [KeyError(), "lots", 100, False, "", [], {"rate": "1/s"}])
def test_a_plan_that_fails_never_means_no_limit(plans, web, org, answer, caplog):
    plans["now"] = answer
    assert web.get("/ok/").status_code == 503
    assert not limiter.hit("api", org)
    for call in limiter.usage, limiter.reset, lambda *whose: limiter.grant(*whose, 1):
        with pytest.raises(ValueError, match="failed"):
            call("api", org)
    assert "['plan'] failed" in caplog.text


def test_a_plan_of_none_is_no_limit(plans, org):
    plans["now"] = None
    assert limiter.hit("api", org, 10**9)
    assert limiter.usage("api", org) == []


def test_a_plan_may_be_async_or_query_under_an_event_loop(org):
    async def by_count(group):
        return f"{await type(group).objects.acount()}/month"

    for name, plan in ("a", by_count), ("b", lambda group: f"{type(group).objects.count()}/month"):
        policy = Policy(name, plan=plan)
        assert async_to_sync(limiter.ahit)(policy, org)
        assert not limiter.hit(policy, org)


def test_a_plans_concurrency_bounds_what_is_in_flight(plans, org, client, admin_user):
    plans["now"] = Plan("10/month", concurrency=1)
    client.force_login(admin_user)
    with limiter.reserve("api", admin_user):
        assert statuses(client, "/ok/", 1) == [429]
    assert left(client.get("/ok/")) == 8


@pytest.mark.parametrize("other", [{"rate": "1/s"}, {"tiers": {"pro": "1/s"}}])
def test_a_plan_does_not_go_beside_a_rate(other):
    with pytest.raises(ImproperlyConfigured, match="Keep one"):
        Policy("p", plan=str, **other)


@pytest.mark.parametrize("wrong", [{"renews": "2027-01-07"}, {"concurrency": 0}, {"rate": "lots"}])
def test_a_wrong_plan_names_its_field(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} = "):
        Plan(**{"rate": "1/s", **wrong})


@pytest.mark.parametrize(
    ("rate", "amount", "reason"),
    [
        *(("5/month", amount, "whole number") for amount in (0, -1, 1.5, True, None, 10**13)),
        ("5/day", 1, "no quota"),
    ],
)
def test_a_wrong_grant_changes_nothing(org, rate, amount, reason):
    with pytest.raises(ValueError, match=reason):
        limiter.grant(Policy("p", rate), org, amount, reference="inv-7")
    assert not QuotaUsage.objects.exists()
    assert limiter.grant(Policy("p", "5/month"), org, 1, reference="inv-7")


def test_a_users_id_or_name_is_not_taken_for_somebody_else(plans, admin_user):
    policy = Policy("p", "5/month", key="user")
    calls = [
        *(
            partial(limiter.grant, policy, x, 1)
            for x in (admin_user.pk, str(admin_user.pk), "Admin")
        ),
        partial(limiter.usage, policy, uuid4()),
        partial(limiter.reserve, policy, admin_user.pk),
        partial(limiter.hit, "api", admin_user.pk),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="Pass the user"):
            call()
    assert not QuotaUsage.objects.exists()
    assert all(limiter.grant(policy, other, 1) for other in ("s3cret", "9" * 30, "a\0b"))
    assert limiter.grant(Policy("q", "5/month"), admin_user.pk, 1)


def test_tiers_share_a_quotas_count_and_its_grants(admin_user):
    policy = Policy("p", "1/min", key="user", tiers={"free": "5/month", "pro": "50/month"})
    limiter.hit(policy, admin_user, 5, tier="free")
    with pytest.raises(ValueError, match="`tier`"):
        limiter.grant(policy, admin_user, 2)
    limiter.grant(policy, admin_user, 2, tier="free")
    assert limiter.usage(policy, admin_user, tier="pro")[0].remaining == 47


def test_an_override_keeps_the_count_the_grants_and_the_billing_date(plans, admin_user):
    limiter.hit("api", admin_user, 4)
    limiter.grant("api", admin_user, 1)
    call_command("throttlekit", "allow", "--user=admin", "--policy=api", "--rate=3/s, 99/month")
    assert limiter.usage("api", admin_user)[1] == Usage(
        "99/month", 100, 4, 96, at(2027, 2, 7), credit=1
    )


def test_a_reset_frees_the_subject_and_keeps_its_bill_and_grants(plans, org, admin_user):
    limiter.grant("api", org, 1)
    limiter.hit("api", org, 11)
    assert async_to_sync(limiter.areset)("api", org)
    assert limiter.reset("api", admin_user)
    assert limiter.hit("api", org, 11)
    assert QuotaUsage.objects.get().used == 22


def test_a_new_billing_date_starts_a_new_count(plans, org):
    limiter.hit("api", org, 10)
    plans["now"] = Plan("10/month", renews=date(2027, 1, 15))
    assert limiter.usage("api", org) == [Usage("10/month", 10, 0, 10, at(2027, 2, 15))]


def test_a_threshold_is_sent_once_for_a_period_and_a_limit(plans, notices, org, clock):
    for _ in range(12):
        limiter.hit("api", org)
    limiter.reset("api", org)
    limiter.hit("api", org, 10)
    assert notices == [
        ("api", f"auth.group:{org.pk}", share, Usage("10/month", 10, n, 10 - n, at(2027, 2, 7)))
        for share, n in [(0.8, 8), (1, 10)]
    ]
    limiter.grant("api", org, 10)
    limiter.hit("api", org, 6)
    clock.set(at(2027, 2, 7))
    limiter.hit("api", org, 10)
    assert [(n[2], n[3].limit) for n in notices[2:]] == [(0.8, 20), (0.8, 10), (1, 10)]


def test_a_threshold_goes_by_the_settled_cost(plans, notices, org):
    with limiter.reserve("api", org, 10) as reservation:
        reservation.settle(2)
    assert notices == []
    with limiter.reserve("api", org, 1) as reservation:
        reservation.settle(20)
    assert [(n[2], n[3].used, n[3].remaining) for n in notices] == [(0.8, 22, 0), (1, 22, 0)]


def test_a_downgrade_below_what_is_used_is_announced_at_the_first_refusal(
    plans, notices, web, admin_user
):
    plans["now"] = "100/month"
    limiter.hit("api", admin_user, 50)
    plans["now"] = "20/month"
    web.force_login(admin_user)
    assert statuses(web, "/ok/", 3) == [429] * 3
    assert [(n[2], n[3].limit, n[3].used) for n in notices] == [(0.8, 20, 50), (1, 20, 50)]
    assert [(row.used, row.remaining) for row in QuotaUsage.objects.all()] == [(50, 0)]


def test_a_refusal_makes_no_row(plans, org):
    assert not limiter.hit("api", org, 11)
    assert not QuotaUsage.objects.exists()
