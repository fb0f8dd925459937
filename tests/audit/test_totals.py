import random
from collections import Counter
from datetime import timedelta

import pytest
from django.db import OperationalError

from django_throttlekit import Policy, limiter, ratelimit
from django_throttlekit.audit import summaries, totals_report
from django_throttlekit.audit import totals as buffer
from django_throttlekit.audit.totals import Total
from django_throttlekit.core import clock as time
from django_throttlekit.core.background import Periodic
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import DAY, HOUR, MINUTE
from django_throttlekit.models import Denial, DenialSummary, PolicyTotal
from django_throttlekit.policies import inventory
from django_throttlekit.runtime.lifetime import current_runtime, discard_runtime
from tests.project.views import ok
from tests.support import statuses
from tests.support.servers import wait_for

pytestmark = pytest.mark.django_db


def flags():
    return totals_report.flags(inventory.in_force(current_runtime().loader.load()))


def test_a_policy_counts_what_it_allowed_denied_and_had_no_key_for(configure, web):
    configure(
        tight={"rate": "2/h", "paths": "/ok/"},
        keyed={"rate": "9/h", "paths": "/ok/", "key": "header:X-Key"},
        trial={"rate": "0/h", "paths": "/ok/", "dry_run": True},
    )
    web.get("/ok/", headers={"X-Key": "a"})
    assert statuses(web, "/ok/", 3) == [200, 429, 429]
    assert totals_report.lately() == {
        "tight": Total(requests=4, allowed=2, denied=2),
        "keyed": Total(requests=4, allowed=2, missing=3),
        "trial": Total(requests=4, allowed=2),
    }


def test_a_request_that_meets_a_policy_twice_counts_once(configure, mount, client):
    configure(site={"rate": "9/h", "paths": "/a/"})
    mount(a=ratelimit(policy="site")(ok))
    client.get("/a/")
    limiter.peek("site", "a")
    assert totals_report.lately() == {"site": Total(requests=1, allowed=1)}


def test_a_test_writes_no_totals_and_audit_off_counts_none(configure, client):
    configure(site={"rate": "1/h", "paths": "/ok/"})
    assert (statuses(client, "/ok/", 2), PolicyTotal.objects.count()) == ([200, 429], 0)
    configure(site={"rate": "1/h", "paths": "/ok/"}, AUDIT=False)
    client.get("/ok/")
    assert (totals_report.lately(), flags()) == ({}, {})


def test_totals_wait_for_their_minute_or_for_a_stop(production, monkeypatch):
    policy = Policy("jobs", "1/h")
    limiter.hit(policy, "a")
    limiter.hit(policy, "a")
    wait_for(Denial.objects.exists)
    assert not PolicyTotal.objects.exists()
    monkeypatch.setattr(buffer, "INTERVAL", 0)
    discard_runtime()
    assert totals_report.lately() == {"jobs": Total(requests=2, allowed=1, denied=1)}
    limiter.hit(policy, "b")
    wait_for(lambda: sum(PolicyTotal.objects.values_list("requests", flat=True)) == 3)


def test_totals_outlast_an_outage_and_are_pruned(monkeypatch, clock):
    held = buffer.Totals(days=1, due_now=lambda: True)
    held.add("p", 1, 1, 0, 0)
    with monkeypatch.context() as patch:

        def down(name):
            raise OperationalError

        patch.setattr(buffer, "writing", down)
        with pytest.raises(OperationalError):
            held.flush()
    held.add("p", 1, 0, 1, 1)
    held.flush()
    assert totals_report.lately() == {"p": Total(2, 1, 1, 1)}
    with monkeypatch.context() as patch:
        patch.setattr(buffer, "writing", down)
        held.flush()  # with nothing to write, it does not go to the database
    clock.advance(86_400 + 600)
    held.prune()
    assert not PolicyTotal.objects.exists()


def test_a_policy_is_flagged_if_it_matches_nothing_or_its_key_never_arrives(configure, client):
    configure(
        typo={"rate": "9/h", "paths": "/serach/"},
        lost={"rate": "9/h", "paths": "/ok/", "key": "header:X-Kye"},
        keyed={"rate": "9/h", "paths": "/ok/", "key": "header:X-Key"},
    )
    client.get("/ok/")
    client.get("/ok/", headers={"X-Key": "a"})
    found = flags()
    assert "matched no request" in found["typo"][0]
    assert "never arrives: all 2 requests" in found["lost"][0]
    assert "keyed" not in found


@pytest.mark.parametrize(
    ("key", "first", "headers", "cause"),
    [
        ("header:X-Key", {}, {}, "header's name"),
        ("header:X-Key", {"X-Key": "a"}, {}, None),
        ("user", {}, {}, None),
        ("user", {}, {"Authorization": "Bearer a"}, "after it has authenticated"),
        ("post:name", {}, {}, "field's name"),
    ],
)
def test_a_key_that_never_arrives_is_logged_once(
    configure, client, caplog, key, first, headers, cause
):
    configure(site={"rate": "99/h", "paths": "/ok/", "key": key})
    client.get("/ok/", headers=first)
    statuses(client, "/ok/", 18, headers=headers)
    assert not caplog.messages
    statuses(client, "/ok/", 25, headers=headers)
    assert [cause in line and "'site'" in line for line in caplog.messages] == [True] * bool(cause)


class TestSummaries:
    @pytest.fixture(autouse=True)
    def _a_day_of_denials(self, monkeypatch, clock):
        monkeypatch.setattr(summaries, "FEW", 50)
        clock.advance(7 * 60)
        dice = random.Random(1)
        for ago in dice.sample(range(26 * 60), 300):
            self.deny(ago, dice.choice("ab"), dice.choice(["denied", "dry_run"]), dice.randrange(5))

    def deny(self, ago, policy="a", outcome="denied", user=9):
        at = moment(time.now()) - timedelta(minutes=ago)
        Denial(
            policy=policy, outcome=outcome, subject=f"user:{user}", first_at=at, last_at=at, count=3
        ).save()

    def check(self):
        self.check_by(HOUR)
        self.check_by(MINUTE)

    def check_by(self, unit):
        start, end = time.now() - DAY, time.now() + MINUTE
        found, expected, subjects = Counter(), Counter(), Counter()
        sums = summaries.between(start, end, by_minute=unit == MINUTE)
        for count in sums.counts:
            found[count.start // unit, count.policy, count.outcome] += count.requests
        for row in Denial.objects.filter(minute__gte=moment(start)):
            expected[row.minute.timestamp() * 1000 // unit, row.policy, row.outcome] += row.count
            subjects[row.subject] += row.count * (row.outcome == "denied")
        assert (found, sums.subjects) == (expected, subjects)

    def test_they_agree_with_the_rows_as_time_passes(self, clock):
        for _ in range(4):
            self.check()
            clock.advance(17 * 60)
            self.deny(0)
        assert DenialSummary.objects.count() > 40

    def test_they_agree_after_a_late_write_a_pruning_and_an_erasure(self):
        self.check()
        self.deny(600)
        self.check()
        Denial.objects.filter(minute__lt=moment(time.now() - 1111 * MINUTE)).delete()
        self.check()
        Denial.objects.filter(subject="user:9").delete()
        summaries.forget(moment(time.now() - 600 * MINUTE))
        self.check()

    def test_a_worker_makes_them_ahead_and_drops_those_of_pruned_rows(self):
        chore = Periodic(summaries.keep_up, summaries.INTERVAL)
        for _ in range(20):
            chore()
        assert summaries.catch_up() == []
        self.check()
        Denial.objects.all().delete()
        summaries.keep_up()
        assert DenialSummary.objects.count() <= 1
