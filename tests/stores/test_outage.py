"""What an outage keeps, on a store that fails when it is told to and a clock that stands still."""

import random
from contextlib import contextmanager

import pytest

from django_throttlekit.core.calendar import period_ends
from django_throttlekit.core.rates import MONTH
from django_throttlekit.core.types import Algorithm, Balance, Charge, Limit, Op
from django_throttlekit.stores.base import Late, NotApplied, StoreError
from django_throttlekit.stores.failover import breaker, last_readings, pending_writes
from django_throttlekit.stores.failover.failover import Failover
from django_throttlekit.stores.memory import MemoryStore
from django_throttlekit.stores.sharding import refunds

HOUR = 3600
WINDOWS = [a for a in Algorithm if a < Algorithm.CALENDAR]
EXACT = (Algorithm.FIXED_WINDOW, Algorithm.ANCHORED_WINDOW)
every_algorithm = pytest.mark.parametrize("algorithm", WINDOWS, ids=lambda a: a.name.lower())


def rate(amount, algorithm=Algorithm.SLIDING_WINDOW, **more):
    buckets = 10 if algorithm is Algorithm.SLIDING_COUNTER else 0
    return Limit(algorithm, amount, HOUR * 1000, amount, buckets, counter="rate", **more)


SLOT = Limit(Algorithm.SLIDING_WINDOW, 1, 60_000, 1, counter="slots", slots=True)
PENDING = Limit(Algorithm.SLIDING_WINDOW, 10**6, 60_000, 10**6, counter="pending", pending=True)
PENALTY = Limit(Algorithm.PENALTY, 0, 2 * HOUR * 1000, 0, counter="penalty")
QUOTA = Limit(Algorithm.CALENDAR, 10, MONTH, 10, counter="quota")


class Flaky(MemoryStore):
    """`fault` is None, or what becomes of each call: "refused", "lost", "dropped" or "late"."""

    fault = None

    def __init__(self):
        super().__init__()
        self.calls = []

    def run(self, op, charges):
        self.calls.append(op)
        if self.fault == "refused":
            raise NotApplied("refused")
        if self.fault == "dropped":
            raise StoreError("the request was lost")
        answer = super().run(op, charges)
        if self.fault == "lost":
            raise StoreError("the reply was lost")
        if self.fault == "late":
            raise Late("late", lambda seconds: answer)
        return answer

    def probe(self, node):
        if self.fault:
            raise NotApplied("still down")
        return super().probe(node)

    @contextmanager
    def down(self, fault="refused"):
        self.fault = fault
        yield
        self.fault = None


class Worker(Failover):
    def __init__(self, store, host, on_error="local"):
        super().__init__([store, host], on_error, threaded=False)

    def hit(self, *limits, cost=1, subject="a", **fields):
        return self.run(Op.HIT, [Charge(subject, limit, cost, **fields) for limit in limits])

    def passes(self, tries, *limits, **fields):
        return sum(admitted(self.hit(*limits, **fields)) for _ in range(tries))

    def finish(self, result, final=0):
        made = refunds(result.charges, result.readings)
        self.settle(result.source, [charge._replace(final=final) for charge in made])

    def used(self, limit, **fields):
        return self.run(Op.LOOK, [Charge("a", limit, 0, **fields)]).readings[0].used


def admitted(result):
    return not any(reading.over or reading.unknown for reading in result.readings)


@pytest.fixture
def store(clock, monkeypatch):
    monkeypatch.setattr(breaker, "COOL_DOWN", 0)
    return Flaky()


@pytest.fixture
def host():
    return MemoryStore()


@pytest.fixture
def worker(store, host):
    return Worker(store, host)


@every_algorithm
def test_hits_before_during_and_after_outages_add_up_to_the_limit(store, worker, algorithm):
    limit = rate(50, algorithm)
    assert worker.passes(30, limit) == 30
    with store.down():
        assert worker.passes(10, limit) == 10
    assert worker.passes(1, limit) == 1
    with store.down():
        assert worker.passes(4, limit) == 4
    assert worker.passes(20, limit) == 5
    with store.down():
        assert worker.passes(20, limit) == 0


@every_algorithm
def test_a_spent_client_waits_in_an_outage_exactly_as_long_as_before(
    store, worker, clock, algorithm
):
    limit = rate(5, algorithm)
    worker.passes(5, limit)
    retry_at = worker.hit(limit).readings[0].retry_at
    with store.down():
        assert worker.hit(limit).readings[0].retry_at == retry_at
        clock.ms = retry_at - 1
        assert not worker.passes(1, limit)
        clock.ms = retry_at
        assert worker.passes(1, limit)


@pytest.mark.parametrize("algorithm", [Algorithm.SLIDING_WINDOW, Algorithm.SLIDING_COUNTER])
@pytest.mark.parametrize(("amount", "cost"), [(5, 1), (100, 1), (100, 7)])
def test_steady_use_of_most_of_a_sliding_limit_passes_through_a_long_outage(
    store, host, worker, clock, algorithm, amount, cost
):
    limit, hits = rate(amount * cost, algorithm), amount * 4 // 5

    def steadily(through, count):
        return sum(
            clock.advance(HOUR / hits) or through.passes(1, limit, cost=cost) for _ in range(count)
        )

    assert steadily(Worker(store, host), 2 * hits) == 2 * hits
    assert steadily(worker, 1) == 1  # all that this worker has seen
    with store.down():
        assert steadily(worker, 2 * hits) == 2 * hits
    assert steadily(worker, hits) == hits


def test_a_refund_of_the_oldest_hit_frees_no_later_one(store, worker, clock):
    limit = rate(3)
    oldest = worker.hit(limit)
    clock.advance(HOUR / 2)
    worker.passes(2, limit)
    worker.finish(oldest)
    with store.down():
        clock.advance(HOUR / 2)
        assert worker.passes(3, limit) == 1


def test_hits_of_an_outage_leave_the_store_when_they_would_have(store, worker, clock):
    limit = rate(10)
    with store.down():
        worker.passes(6, limit)
        clock.advance(HOUR / 2)
        worker.passes(4, limit)
        clock.advance(HOUR / 4)
    assert worker.passes(10, limit) == 0
    clock.advance(HOUR / 4)
    assert worker.passes(10, limit) == 6


@every_algorithm
def test_what_several_workers_saw_is_not_added_up(store, host, algorithm):
    limit, workers = rate(50, algorithm), [Worker(store, host) for _ in range(3)]
    workers[0].passes(30, limit)
    assert [worker.used(limit) for worker in workers] == [30] * 3
    with store.down():
        assert sum(worker.passes(1, limit) for _ in range(5) for worker in workers) == 15
    assert [worker.used(limit) for worker in workers * 2][3:] == [45] * 3
    with store.down():
        assert sum(worker.passes(1, limit) for _ in range(5) for worker in workers) == 5


@every_algorithm
@pytest.mark.parametrize("final", [0, 2, 9])
@pytest.mark.parametrize("down", ["made", "settled", "both"])
def test_a_reservation_settles_on_the_other_side_of_an_outage(
    store, worker, algorithm, final, down
):
    limit = rate(20, algorithm)
    store.fault = None if down == "settled" else "refused"
    worker.hit(limit)
    reserved = worker.hit(limit, cost=5)
    worker.hit(limit)
    store.fault = None if down == "made" else "refused"
    worker.used(limit)
    worker.finish(reserved, final)
    assert worker.used(limit) == 2 + final
    store.fault = None
    assert worker.used(limit) == 2 + final


@pytest.mark.parametrize("taken", [None, "refused", "late"])
@pytest.mark.parametrize("renewed", [None, "refused", "late"])
@pytest.mark.parametrize("freed", [None, "refused", "late"])
def test_a_slot_is_held_renewed_and_freed_across_outages(
    store, worker, clock, taken, renewed, freed
):
    store.fault = taken
    held = worker.hit(SLOT)
    old = refunds(held.charges, held.readings)
    clock.advance(40)
    store.fault = renewed
    assert not worker.passes(1, SLOT)
    new = worker.renew(held.source, old)
    worker.settle(held.source, old)
    clock.advance(40)
    store.fault = freed
    assert not worker.passes(1, SLOT)
    worker.settle(held.source, new)
    following = worker.hit(SLOT)
    assert admitted(following)
    worker.finish(following)
    store.fault = None
    assert worker.used(SLOT) == 0


def test_a_penalty_goes_on_in_an_outage(store, worker, clock):
    limits = rate(1), PENALTY
    assert worker.passes(2, *limits) == 1
    with store.down():
        clock.advance(2 * HOUR - 1)
        assert worker.hit(*limits).readings[1].retry_at == clock.ms + 1000
        assert not worker.passes(1, *limits)
        clock.advance(1)
        assert worker.passes(1, *limits)


def test_a_penalty_of_an_outage_ends_on_time_in_the_store(store, worker, clock):
    limits = rate(2), PENALTY
    worker.hit(*limits)
    with store.down():
        assert worker.passes(2, *limits) == 1
        end = clock.ms + PENALTY.window
        clock.advance(HOUR + 1)
    worker.used(PENALTY)
    assert Worker(store, MemoryStore()).hit(*limits).readings[1].retry_at == end


def test_neither_requests_in_flight_nor_a_guess_start_a_penalty(store, worker, clock):
    limits = PENDING, rate(3, refundable=True), PENALTY
    in_flight = [worker.hit(*limits) for _ in range(3)]
    worker.passes(3, rate(3), subject="b")
    with store.down():
        _, crowded, penalty = worker.hit(*limits).readings
        assert (crowded.only_pending, crowded.retry_at, penalty.over) == (
            True,
            clock.ms + 1000,
            False,
        )
        worker.finish(in_flight[0])
        assert worker.passes(1, *limits)
    clock.advance(HOUR - 1)
    worker.hit(rate(6), cost=0, subject="b")
    with store.down():
        clock.advance(1)  # all three have left, but the worker knows that only of the first
        assert worker.passes(6, rate(6), PENALTY, subject="b") == 4
    assert worker.passes(1, rate(6), PENALTY, subject="b")


def test_a_reset_in_an_outage_reaches_the_store_before_later_hits(store, worker):
    limit = rate(5)
    worker.passes(4, limit)
    with store.down():
        earlier = worker.hit(limit)
        assert worker.reset([Charge("a", limit)]) is False
        assert worker.passes(2, limit) == 2
    assert worker.used(limit) == 2
    worker.finish(earlier, 3)
    assert worker.used(limit) == 2


@every_algorithm
@pytest.mark.parametrize("fault", ["lost", "dropped", "late"])
def test_a_hit_without_a_reply_is_sent_once_and_counts_once(store, worker, algorithm, fault):
    limit = rate(10, algorithm)
    worker.passes(3, limit)
    with store.down(fault):
        assert worker.passes(2, limit) == 2
    assert store.calls.count(Op.HIT) == 4
    assert worker.used(limit) == 5


@pytest.mark.parametrize("fault", ["lost", "late"])
def test_a_refund_without_a_reply_is_not_sent_again(store, worker, fault):
    limit = rate(10, Algorithm.FIXED_WINDOW)
    first, _ = worker.hit(limit), worker.hit(limit)
    with store.down(fault):
        worker.finish(first)
    assert (worker.used(limit), store.calls.count(Op.SETTLE)) == (1, 1)


def test_a_late_charge_is_undone_for_a_request_that_failed_closed(store, host):
    worker = Worker(store, host, "deny")
    with store.down("late"):
        assert worker.hit(SLOT).unavailable
    assert worker.used(SLOT) == 0


def test_a_fallback_asks_for_a_quota_in_each_outage_and_is_never_below_the_store(
    store, worker, clock
):
    ends = period_ends(MONTH, "UTC", clock.ms)
    assert worker.passes(4, QUOTA, ends=ends) == 4
    for used in 4, 7:
        with store.down():
            assert worker.hit(QUOTA, ends=ends, balance=None).readings[0].unknown
            assert worker.hit(QUOTA, ends=ends, balance=Balance(1)).readings[0].used == used + 1
            assert worker.hit(QUOTA, ends=ends, balance=None).readings[0].used == used + 2
        assert worker.used(QUOTA, ends=ends) == used  # only the ledger brings the two back
        with store.down():
            worker.restore([Charge("a", QUOTA, 0, ends=ends, balance=Balance(used + 3))])
        assert worker.used(QUOTA, ends=ends) == used + 3
        worker.reset([Charge("a", QUOTA)])
        worker.passes(7, QUOTA, ends=ends)


def test_a_quota_reserved_before_an_outage_is_refunded_on_both_sides(store, worker, clock):
    ends = period_ends(MONTH, "UTC", clock.ms)
    reserved = worker.hit(QUOTA, cost=9, ends=ends)
    with store.down():
        assert worker.passes(2, QUOTA, ends=ends) == 1
        worker.finish(reserved, 4)
        assert worker.passes(9, QUOTA, ends=ends) == 5
    assert worker.used(QUOTA, ends=ends) == 4


def test_a_refund_that_is_pending_does_not_take_a_quota_below_the_ledger(store, worker, clock):
    ends = period_ends(MONTH, "UTC", clock.ms)
    reserved = worker.hit(QUOTA, cost=9, ends=ends)
    with store.down():
        worker.finish(reserved, 4)
        worker.restore([Charge("a", QUOTA, 0, ends=ends, balance=Balance(10))])
    assert worker.used(QUOTA, ends=ends) == 10


def test_a_flood_of_subjects_or_of_hits_takes_bounded_memory(store, worker, clock, monkeypatch):
    monkeypatch.setattr(last_readings, "MAX_READINGS", 20)
    monkeypatch.setattr(pending_writes, "MAX_WRITES", 100)
    held = worker.hit(SLOT)
    with store.down():
        for _ in range(300):
            worker.hit(rate(1000))
            clock.advance(0.1)
        assert len(worker._recovery.writes.by_subject["a"]) <= 2
        for subject in range(300):
            worker.hit(rate(1), subject=str(subject))
        worker.finish(held)
        assert sum(map(len, worker._recovery.writes.by_subject.values())) <= 100
        assert len(worker._last_readings._newer) + len(worker._last_readings._older) <= 20
    assert (worker.used(rate(1000)), worker.used(SLOT)) == (300, 0)


def test_a_pending_write_that_the_store_always_refuses_is_given_up(store, worker, monkeypatch):
    with store.down():
        worker.hit(rate(5))
    healthy = store.run

    def run(op, charges):
        if op is Op.SETTLE:
            raise NotApplied("not this one")
        return healthy(op, charges)

    monkeypatch.setattr(store, "run", run)
    for _ in range(6):
        worker.used(rate(5))
    assert not worker.hit(rate(5)).source.degraded


@every_algorithm
@pytest.mark.parametrize("seed", range(3))
def test_one_worker_admits_nothing_that_a_healthy_store_would_refuse(
    store, worker, clock, algorithm, seed
):
    limit, truth, dice = rate(12, algorithm), MemoryStore(), random.Random(seed)
    clock.advance(1)
    passed = refused_wrongly = 0
    for _ in range(500):
        clock.advance(dice.choice([0, 1, 60, 600]))
        if dice.random() < 0.25:
            store.fault = dice.choice([None] * 4 + ["refused", "lost", "dropped", "late"])
        charges = [Charge("a", limit, dice.choice([1, 1, 1, 3]))]
        fits = not truth.run(Op.PEEK, charges)[1][0].over
        if admitted(worker.run(Op.HIT, charges)):
            assert fits
            truth.run(Op.HIT, charges)
            passed += 1
        elif fits and not store.fault:
            refused_wrongly += 1
    assert passed > 100
    # What a sliding window or a bucket held can be known only roughly after an outage.
    assert not refused_wrongly or algorithm not in EXACT
