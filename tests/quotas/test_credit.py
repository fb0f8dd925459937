"""Credit and overage, as a project uses them."""

import random
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime, time
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.core.management import CommandError
from django.db import transaction

from django_throttlekit import Plan, Policy, RateLimited, limiter
from django_throttlekit.core.rates import MONTH, YEAR
from django_throttlekit.models import Override, QuotaGrant, QuotaUsage
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.runtime import testparts
from tests.quotas.test_operations import run
from tests.support import left
from tests.support.model import Customer, period

pytestmark = pytest.mark.django_db
DAY = 86400


def figures(subject):
    usage = limiter.usage("api", subject)[-1]
    return usage.remaining, usage.credit, usage.overage


def test_a_prepaid_account_keeps_what_it_has_not_spent_for_good(plans, org, clock):
    plans["now"] = "0/month"
    limiter.grant("api", org, 100, reference="a", lasting=True)
    assert limiter.hit("api", org, 30)
    clock.advance(900 * DAY)
    run("prune")
    assert figures(org) == (70, 70, 0)
    assert not limiter.grant("api", org, 100, reference="a", lasting=True)
    assert (bool(limiter.hit("api", org, 71)), bool(limiter.hit("api", org, 70))) == (False, True)


@pytest.mark.parametrize("rate", ["50/month", "50/year", "5/month, 50/year"])
def test_what_is_left_of_a_top_up_follows_a_new_billing_date(plans, org, rate):
    limiter.grant("api", org, 500, reference="a")
    limiter.hit("api", org, 110)
    plans["now"] = Plan(rate, renews=date(2027, 1, 15))
    assert figures(org) == (450, 400, 0)


def test_credit_moves_to_a_quota_that_becomes_the_longest(plans, org):
    plans["now"] = "10/month, 20/year"
    limiter.hit("api", org, 10)
    limiter.grant("api", org, 5)
    assert not limiter.hit("api", org)
    plans["now"] = "10/month"
    assert limiter.hit("api", org, 2).remaining == 3
    plans["now"] = "10/month, 20/year"
    assert [usage.credit for usage in limiter.usage("api", org)] == [0, 3]


def test_lapsing_credit_is_spent_before_lasting_credit(plans, org, clock):
    limiter.grant("api", org, 20, lasting=True)
    limiter.grant("api", org, 5)
    limiter.hit("api", org, 17)
    assert [status.left for status in quotas.grants(f"auth.group:{org.pk}")] == [0, 18]
    clock.advance(31 * DAY)
    assert figures(org) == (28, 18, 0)


def test_a_dry_run_spends_no_credit_and_owes_no_overage(configure, clock, org):
    policy = {"key": "user", "plan": lambda org: Plan("10/month", overage=500)}
    configure(api=policy)
    limiter.grant("api", org, 100, lasting=True)
    configure(api={**policy, "dry_run": True})
    assert all(limiter.hit("api", org, 10) for _ in range(15))
    limiter.grant("api", org, 5, lasting=True)
    configure(api=policy)
    assert figures(org) == (115, 105, 0)
    assert not QuotaUsage.objects.filter(overage__gt=0).exists()


def test_a_reset_forgives_overage_only_under_a_named_policy(plans, admin_user):
    plans["now"] = Plan("10/month", overage=50)
    limiter.hit("api", admin_user, 40)
    run("reset --user admin")
    assert figures(admin_user) == (0, 0, 30)
    run("reset --user admin --policy api")
    assert figures(admin_user) == (10, 0, 0)


def test_a_reset_leaves_the_overage_of_a_period_that_is_no_longer_in_force(plans, org):
    plans["now"] = Plan("10/month", overage=50)
    limiter.hit("api", org, 40)
    plans["now"] = Plan("100/month", renews=date(2027, 1, 15))
    limiter.hit("api", org, 5)
    quotas.reset(f"auth.group:{org.pk}", "api")
    assert figures(org) == (100, 0, 0)
    assert list(QuotaUsage.objects.order_by("pk").values_list("overage", flat=True)) == [30, 0]


def test_what_is_revoked_after_a_plan_is_cancelled_stays_gone(plans, org):
    plans["now"] = "0/month"
    limiter.grant("api", org, 100, reference="a", lasting=True)
    limiter.hit("api", org)
    plans["now"] = None
    assert limiter.revoke("api", org, "a") == 99
    plans["now"] = "0/month"
    assert not limiter.hit("api", org)


def test_revoking_without_the_tier_counts_what_is_reserved(configure, clock, org):
    configure(api={"key": "user", "rate": "5/min", "tiers": {"pro": "10/month"}})
    limiter.grant("api", org, 100, reference="a", lasting=True, tier="pro")
    with limiter.reserve("api", org, 60, tier="pro"):
        assert limiter.revoke("api", org, "a") == 50


def test_a_replaced_period_does_not_list_credit_that_was_spent_since(plans, org):
    limiter.grant("api", org, 5, lasting=True)
    plans["now"] = Plan("0/month", renews=date(2027, 1, 15))
    limiter.hit("api", org, 5)
    assert [row["granted"] for row in run("usage --json")] == [5, 0]


def test_a_downgrade_eats_no_credit_and_an_upgrade_frees_some(plans, org, notices):
    plans["now"] = "1000/month"
    limiter.grant("api", org, 500, lasting=True)
    limiter.hit("api", org, 800)
    plans["now"] = "100/month"
    assert limiter.hit("api", org, 100).remaining == 400
    assert (figures(org), notices) == ((400, 400, 0), [])
    plans["now"] = "850/month"
    assert figures(org) == (450, 450, 0)


@contextmanager
def overridden(user, rate):
    made = Override.objects.create(action="rate", subject=f"user:{user.pk}", rate=rate)
    yield
    made.delete()


@pytest.fixture(params=["memory", "redis"])
def in_overage(request, plans, admin_user):
    """A user who has spent a plan of 10 and 20 of lasting credit, and has 15 of overage."""
    if request.param == "redis":
        request.getfixturevalue("on_redis")
    plans["now"] = Plan("10/month", overage=50)
    limiter.grant("api", admin_user, 20, lasting=True)
    limiter.hit("api", admin_user, 45)
    return admin_user


@pytest.mark.parametrize("store", ["memory", "redis"])
@pytest.mark.parametrize("credit", [0, 10])
def test_a_cancelled_reservation_shows_no_overage_under_an_override(
    request, plans, admin_user, store, credit
):
    if store == "redis":
        request.getfixturevalue("on_redis")
    plans["now"] = Plan("10/month", overage=50)
    if credit:
        limiter.grant("api", admin_user, credit, lasting=True)
    with overridden(admin_user, "50/month"), limiter.reserve("api", admin_user, 45):
        limiter.reserve("api", admin_user, 20).settle(0)
        assert figures(admin_user) == (5 + credit, credit, 0)


def billed():
    row = QuotaUsage.objects.get()
    return row.used, row.lasting_spent, row.overage


@pytest.mark.parametrize("cost", [0, 1, 40])
def test_a_higher_override_covers_only_what_is_used_while_it_is_in_force(in_overage, cost):
    with overridden(in_overage, "100/month"):
        assert figures(in_overage) == (75, 0, 15)
        assert limiter.hit("api", in_overage, cost)
        assert not limiter.hit("api", in_overage, 500)
        testparts.scope.memory.counters.clear()
        assert (figures(in_overage), billed()) == ((75 - cost, 0, 15), (45 + cost, 20, 15))
        assert [(row.remaining, row.credit) for row in quotas.periods()] == [(75 - cost, 0)]
    assert figures(in_overage) == (0, 0, 15)
    assert limiter.hit("api", in_overage, 5).remaining == 30
    assert billed() == (50 + cost, 20, 20)


def test_overage_goes_on_once_an_override_is_used_up(in_overage):
    with overridden(in_overage, "100/month"):
        assert limiter.hit("api", in_overage, 90).remaining == 35
        assert billed() == (135, 20, 15)
        assert limiter.hit("api", in_overage, 35).remaining == 0
    assert (figures(in_overage), billed()) == ((0, 0, 50), (170, 20, 50))


@pytest.mark.parametrize(("reserved", "cost"), [(60, 0), (60, 3), (110, 0), (110, 3), (1, 30)])
def test_a_settlement_under_an_override_leaves_the_overage_as_it_was(in_overage, reserved, cost):
    with overridden(in_overage, "100/month"), limiter.reserve("api", in_overage, reserved) as held:
        limiter.hit("api", in_overage)
        held.settle(cost)
    assert (figures(in_overage), billed()) == ((0, 0, 15), (46 + cost, 20, 15))


def test_a_grant_an_upgrade_and_a_reset_still_lower_overage_under_an_override(plans, in_overage):
    with overridden(in_overage, "100/month"):
        limiter.hit("api", in_overage)
        limiter.grant("api", in_overage, 5)
        assert figures(in_overage)[2] == billed()[2] == 10
        plans["now"] = Plan("15/month", overage=50)
        assert figures(in_overage)[2] == billed()[2] == 6
        limiter.reset("api", in_overage)
        assert (figures(in_overage), billed()) == ((105, 5, 0), (46, 20, 0))


def test_a_permanent_override_is_billed_as_a_plan_of_its_size(plans, admin_user, clock):
    plans["now"] = Plan("10/month", overage=50)
    limiter.grant("api", admin_user, 20, lasting=True)
    with overridden(admin_user, "100/month"):
        limiter.hit("api", admin_user, 95)
        limiter.reserve("api", admin_user, 60).settle(35)
        assert (figures(admin_user), billed()) == ((0, 0, 10), (130, 20, 10))
        limiter.reset("api", admin_user)
        limiter.hit("api", admin_user, 105)
        testparts.scope.memory.counters.clear()
        assert (figures(admin_user), billed()) == ((0, 0, 5), (235, 20, 5))
        clock.advance(31 * DAY)
        assert figures(admin_user) == (100, 0, 0)


def test_an_override_frees_no_credit_for_a_revocation(configure, clock, admin_user):
    configure(api={"key": "user", "rate": "10/month"})
    limiter.grant("api", admin_user, 100, reference="a", lasting=True)
    limiter.hit("api", admin_user, 40)
    with overridden(admin_user, "1000/month"):
        limiter.hit("api", admin_user, 200)
        assert figures(admin_user) == (860, 70, 0)
        assert limiter.revoke("api", admin_user, "a") == 70


def test_overage_comes_after_credit_and_shows_in_headers_but_not_in_the_limit(
    plans, client, admin_user, notices
):
    plans["now"] = Plan("10/month", overage=5)
    limiter.grant("api", admin_user, 2)
    client.force_login(admin_user)
    response = client.get("/ok/")
    assert (response["X-RateLimit-Limit"], left(response)) == ("17", 16)
    assert limiter.hit("api", admin_user, 14).remaining == 2
    [usage] = limiter.usage("api", admin_user)
    assert (usage.limit, usage.used, usage.remaining, usage.overage) == (12, 15, 0, 3)
    assert [(n[2], n[3].limit, n[3].overage) for n in notices] == [(0.8, 12, 3), (1, 12, 3)]
    assert not limiter.hit("api", admin_user, 3)
    assert [row["overage"] for row in run("usage --json")] == [3]
    assert "3 in overage" in run("usage")


def test_overage_belongs_to_the_longest_quota(plans, org):
    plans["now"] = Plan("10/month, 15/year", overage=100)
    assert [bool(limiter.hit("api", org, cost)) for cost in (11, 10)] == [False, True]


def test_overage_that_was_served_stays_when_the_plan_drops_it_and_an_overdraft_is_none(plans, org):
    plans["now"] = Plan("10/month", overage=5)
    limiter.hit("api", org, 13)
    plans["now"] = "10/month"
    assert not limiter.hit("api", org)
    assert figures(org)[2] == QuotaUsage.objects.get().overage == 3
    with limiter.reserve("api", "other") as reservation:
        reservation.settle(99)
    assert figures("other") == (0, 0, 0)


def test_revoking_takes_only_what_is_unspent_and_unreserved(plans, org):
    limiter.grant("api", org, 100, reference="a", lasting=True)
    limiter.grant("api", org, 50, reference="b", lasting=True)
    limiter.hit("api", org, 30)
    with limiter.reserve("api", org, 15):
        assert async_to_sync(limiter.arevoke)("api", org, " a ") == 65
    assert (limiter.revoke("api", org, "a"), figures(org)) == (0, (50, 50, 0))
    assert not limiter.grant("api", org, 100, reference="a")
    plans["now"] = None
    assert limiter.revoke("api", org, "b") == 50


def test_a_revocation_is_rolled_back_with_its_transaction(plans, org):
    limiter.grant("api", org, 5, reference="a")
    with pytest.raises(KeyError), transaction.atomic():
        assert limiter.revoke("api", org, "a") == 5
        raise KeyError
    assert figures(org) == (15, 5, 0)


def test_credit_that_is_spent_twice_around_a_periods_end_is_no_debt(plans, org, clock):
    plans["now"] = "0/month"
    limiter.grant("api", org, 100, lasting=True)
    earlier = limiter.reserve("api", org, 100)
    clock.advance(31 * DAY)
    later = limiter.reserve("api", org, 100)
    earlier.close()
    later.close()
    limiter.grant("api", org, 50, lasting=True)
    assert figures(org) == (50, 50, 0)
    assert [(row.used, row.overage) for row in quotas.periods()] == [(100, 0), (100, 0)]


def test_a_late_refund_hands_credit_on_to_the_present_period(plans, org, clock):
    plans["now"] = "0/month"
    limiter.grant("api", org, 100, lasting=True)
    with limiter.reserve("api", org, 60) as reservation:
        pass
    clock.advance(31 * DAY)
    assert limiter.hit("api", org, 10).remaining == 30
    reservation.settle(20)
    assert figures(org) == (70, 70, 0)


def test_a_grant_does_not_pay_for_a_period_that_has_ended(plans, org, clock):
    plans["now"] = Plan("0/month", overage=50)
    limiter.grant("api", org, 10, lasting=True)
    with limiter.reserve("api", org, 30):
        clock.advance(31 * DAY)
        limiter.grant("api", org, 100, lasting=True)
    assert [row.overage for row in quotas.periods()] == [0, 20]
    assert figures(org) == (100, 100, 0)


def test_a_reset_gives_back_the_plan_but_no_lasting_credit(plans, org):
    limiter.grant("api", org, 100, lasting=True)
    limiter.hit("api", org, 40)
    limiter.reset("api", org)
    assert figures(org) == (80, 70, 0)


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize(("cost", "credit"), [(40, 70), (25, 85), (4, 100), (0, 100), (45, 70)])
def test_lasting_credit_that_is_reserved_at_a_reset_comes_back_only_by_a_refund(
    plans, org, is_closed, cost, credit
):
    limiter.grant("api", org, 100, lasting=True)
    reservation = limiter.reserve("api", org, 40)
    limiter.reset("api", org)
    assert figures(org) == (80, 70, 0)
    if is_closed:
        reservation.close()
    reservation.settle(cost)
    assert figures(org) == (10 + credit, credit, 0)
    assert (quotas.unspent(f"auth.group:{org.pk}"), QuotaUsage.objects.get().used) == (credit, cost)


def test_what_is_reserved_under_a_new_lower_plan_stays_spent_at_a_reset(plans, org):
    limiter.grant("api", org, 100, lasting=True)
    limiter.hit("api", org, 5)
    plans["now"] = Plan("0/month", renews=date(2020, 1, 7))
    with limiter.reserve("api", org, 100):
        limiter.reset("api", org)
        assert not limiter.hit("api", org)
    assert figures(org) == (0, 0, 0)


def test_what_an_upgrade_covers_of_a_reservation_takes_no_credit_at_a_reset(plans, org):
    limiter.grant("api", org, 100, lasting=True)
    with limiter.reserve("api", org, 40):
        plans["now"] = Plan("50/month", renews=date(2020, 1, 7))
        assert figures(org) == (110, 100, 0)
        limiter.reset("api", org)
    assert figures(org) == (150, 100, 0)


@pytest.mark.parametrize(("top_up", "cost", "credit"), [(0, 35, 0), (0, 25, 5), (100, 0, 120)])
def test_a_refund_across_a_reset_comes_off_overage_before_credit(plans, org, top_up, cost, credit):
    plans["now"] = Plan("10/month", overage=50)
    limiter.grant("api", org, 20, lasting=True)
    with limiter.reserve("api", org, 50) as reservation:
        if top_up:
            limiter.grant("api", org, top_up, lasting=True)
        limiter.reset("api", org)
        reservation.settle(cost)
    assert figures(org) == (10 + credit, credit, 0)


def test_a_refund_within_the_plan_gives_back_no_credit_from_before_a_reset(plans, org):
    limiter.grant("api", org, 100, lasting=True)
    limiter.hit("api", org, 40)
    limiter.reset("api", org)
    with limiter.reserve("api", org, 8) as reservation:
        limiter.reset("api", org)
        reservation.settle(0)
    assert figures(org) == (80, 70, 0)


def test_a_refund_across_a_reset_frees_the_credit_that_later_use_was_pushed_onto(plans, org):
    limiter.grant("api", org, 100, lasting=True)
    with limiter.reserve("api", org, 8) as reservation:
        limiter.hit("api", org, 30)
        limiter.reset("api", org)
        reservation.settle(0)
    assert figures(org) == (90, 80, 0)


def test_a_refund_of_overage_gives_back_no_credit_from_before_an_earlier_reset(in_overage):
    limiter.reset("api", in_overage)
    with limiter.reserve("api", in_overage, 30) as reservation:
        limiter.reset("api", in_overage)
        reservation.settle(0)
    assert figures(in_overage) == (10, 0, 0)


@pytest.mark.parametrize(("cost", "credit"), [(80, 70), (60, 90), (0, 100)])
def test_a_refund_across_a_reset_gives_credit_back_under_an_override(
    plans, admin_user, cost, credit
):
    limiter.grant("api", admin_user, 100, lasting=True)
    with overridden(admin_user, "50/month"), limiter.reserve("api", admin_user, 80) as reservation:
        limiter.reset("api", admin_user)
        reservation.settle(cost)
    assert figures(admin_user) == (10 + credit, credit, 0)


def test_a_refund_across_a_reset_gives_no_credit_for_what_an_override_covered(in_overage):
    with overridden(in_overage, "100/month"), limiter.reserve("api", in_overage, 60) as reservation:
        limiter.reset("api", in_overage)
        reservation.settle(0)
    assert figures(in_overage) == (10, 0, 0)


def test_what_was_cancelled_under_an_override_takes_no_credit_at_a_reset(plans, admin_user):
    limiter.grant("api", admin_user, 100, reference="a", lasting=True)
    with overridden(admin_user, "50/month"), limiter.reserve("api", admin_user, 45):
        limiter.reserve("api", admin_user, 20).settle(0)
        limiter.reset("api", admin_user)
    assert limiter.revoke("api", admin_user, "a") == 100


@pytest.mark.parametrize("zone", ["Asia/Tokyo", " Asia/Tokyo ", ZoneInfo("Asia/Tokyo")])
def test_a_plan_renews_in_its_own_zone(plans, org, zone):
    tokyo = ZoneInfo("Asia/Tokyo")
    plans["now"] = Plan(
        "9/month", renews=datetime(2024, 3, 1, tzinfo=tokyo).astimezone(UTC), zone=zone
    )
    assert limiter.usage("api", org)[0].reset_at == datetime(2027, 2, 1, tzinfo=tokyo).timestamp()


@pytest.mark.parametrize(
    "wrong",
    [
        *({"zone": zone} for zone in ("Tokyo", "Asia", "", "../x", 9)),
        *({"overage": overage} for overage in (-1, 1.5, True, "lots", None, 10**13)),
        {"overage": 5, "rate": "9/min"},
        {"overage": 5, "rate": None},
    ],
)
def test_a_wrong_zone_or_overage_names_its_field(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} = "):
        Plan(**{"rate": "1/month", **wrong})


@pytest.mark.parametrize("reference", ["", "  ", "a\nb", "x" * 201])
def test_a_wrong_reference_changes_nothing(org, reference):
    with pytest.raises(ValueError, match="A reference is"):
        limiter.grant(Policy("p", "5/month"), org, 1, reference=reference)
    with pytest.raises(ValueError, match="A reference is"):
        limiter.revoke(Policy("p", "5/month"), org, reference)
    assert not QuotaGrant.objects.exists()


def test_the_command_grants_lists_and_revokes(plans, admin_user):
    who = "--policy api --user admin"
    assert "never lapses" in run(f"grant 100 {who} --lasting --reference inv-7")
    assert "has 105 of credit" in run(f"grant 5 {who}")
    limiter.hit("api", admin_user, 45)
    assert "Took back 70 of 100" in run(f"revoke inv-7 {who}")
    assert "Nothing is left" in run(f"revoke inv-7 {who}")
    assert "lasting  api  100 granted, 70 revoked, 0 left" in run(f"usage --grants {who}")
    with pytest.raises(CommandError, match="no grant with the reference 'inv-8'"):
        run(f"revoke inv-8 {who}")


def test_the_first_refusal_announces_that_a_quota_is_used_up(plans, org, notices):
    plans["now"] = "1000/month"
    limiter.hit("api", org)
    assert not limiter.hit("api", org, 1001)
    with pytest.raises(RateLimited):
        while not notices:
            with limiter.reserve("api", org, 500) as reservation:
                reservation.settle(200)
    assert [(n[2], n[3].used) for n in notices] == [(1, 601)]


@pytest.mark.parametrize("seed", range(4))
def test_plans_grants_revocations_and_period_ends_agree_with_a_naive_model(
    request, plans, org, clock, seed
):
    if seed % 4 == 3:
        request.getfixturevalue("on_redis")
    dice, model, references = random.Random(seed), Customer(), []
    unit, day, size, ceiling = MONTH, 7, 10, 0
    for step in range(80):
        event = dice.choice(
            ["hit"] * 6
            + ["grant"] * 3
            + ["revoke", "plan", "plan", "date", "time", "reset", "flush"]
        )
        if event == "plan":
            size, ceiling = dice.choice([0, 5, 10, 30]), dice.choice([0, 0, 8])
        elif event == "date":
            unit, day = dice.choice([MONTH] * 4 + [YEAR]), dice.choice([1, 7, 20])
        elif event == "time":
            clock.advance(dice.choice([3, 12, 31]) * DAY)
        renews = datetime.combine(date(2020, 1, day), time.min)
        rate = f"{size}/{'month' if unit == MONTH else 'year'}"
        plans["now"] = Plan(rate, renews=renews, overage=ceiling)
        start, end = period(unit, "UTC", clock.ms, renews)
        model.enter((unit, start), size, ceiling)
        model.pay()
        if event == "hit":
            cost = dice.randint(1, 12)
            assert limiter.hit("api", org, cost).allowed == model.hit(cost)
        elif event == "grant":
            amount, lasting = dice.randint(1, 15), dice.random() < 0.5
            references.append(f"inv-{step}")
            assert limiter.grant("api", org, amount, reference=references[-1], lasting=lasting)
            model.grant(references[-1], amount, None if lasting else end)
        elif event == "revoke" and references:
            reference = dice.choice(references)
            assert limiter.revoke("api", org, reference) == model.revoke(reference)
        elif event == "reset":
            limiter.reset("api", org)
            model.reset((each, period(each, "UTC", clock.ms, renews)[0]) for each in (MONTH, YEAR))
        elif event == "flush":
            testparts.scope.memory.counters.clear()
        expected = model.remaining(), len(model.free()), model.period.overage
        assert figures(org) == expected, (step, event)
        assert quotas.unspent(f"auth.group:{org.pk}") == len(model.free())
    rows = [(row.used, row.overage) for row in quotas.periods() if row.used]
    assert sorted(rows) == sorted((p.billed, p.overage) for p in model.periods.values() if p.billed)


class OverriddenCustomer(Customer):
    """A naive account, whose plan an override may raise by `extra`."""

    extra = 0

    def room(self):
        return max(self.size + self.extra - self.period.covered, 0)

    def hit(self, cost):
        if cost > self.room() + len(self.free()) + self.ceiling - self.period.overage:
            return False
        self.period.covered += min(cost, self.room())
        self.period.used += cost
        self.period.billed += cost
        self.pay()
        return True


@pytest.mark.parametrize("seed", range(3))
def test_overrides_and_settlements_agree_with_a_naive_model(request, plans, admin_user, seed):
    if seed % 3 == 2:
        request.getfixturevalue("on_redis")
    dice, model, size, key = random.Random(seed), OverriddenCustomer(), 10, (MONTH, 0)
    for step in range(60):
        event = dice.choice(["hit"] * 6 + ["override"] * 3 + ["grant", "plan", "reset", "flush"])
        if event == "plan":
            size = dice.choice([0, 10, 30])
        elif event == "override":
            model.extra = dice.choice([0, 0, 15, 60])
        plans["now"] = Plan(f"{size}/month", overage=30)
        model.enter(key, size, 30)
        model.pay()
        with overridden(admin_user, f"{size + model.extra}/month" if model.extra else "999/s"):
            if event == "hit":
                cost = dice.randint(1, 15)
                with suppress(RateLimited), limiter.reserve("api", admin_user, 20) as cancelled:
                    cancelled.settle(0)
                assert limiter.hit("api", admin_user, cost).allowed == model.hit(cost)
            elif event == "grant":
                lasting = dice.random() < 0.5
                limiter.grant("api", admin_user, 8, lasting=lasting)
                model.grant(step, 8, None if lasting else 1)
            elif event == "reset":
                limiter.reset("api", admin_user)
                model.reset([key])
            elif event == "flush":
                testparts.scope.memory.counters.clear()
            expected = len(model.free()), model.period.overage
            assert figures(admin_user)[1:] == expected, (step, event)
            assert sum(row.overage for row in quotas.periods()) == model.period.overage
