"""Settlement, pending cost, penalties and quotas, by the step in Python and by its twin in Lua."""

import random
import struct
from dataclasses import replace
from datetime import datetime

import fakeredis
import pytest
import redis

from django_throttlekit.core.calendar import period_ends
from django_throttlekit.core.rates import DAY, HOUR, MAX_QUOTA, MINUTE, MONTH, YEAR
from django_throttlekit.core.step import step
from django_throttlekit.core.types import NEVER, Algorithm, Balance, Charge, Limit, Op
from django_throttlekit.stores.redis import protocol
from tests.stores.conftest import TWINS, on
from tests.support.model import period

RATES = [algorithm for algorithm in Algorithm if algorithm < Algorithm.PENALTY]
every_algorithm = pytest.mark.parametrize("algorithm", RATES, ids=lambda a: a.name)
PENDING = Limit(Algorithm.SLIDING_WINDOW, MAX_QUOTA, MINUTE, MAX_QUOTA, counter="w", pending=True)


def rate(algorithm, quota=10, window=DAY):
    return Limit(algorithm, quota, window, quota, 10, algorithm.name)


def penalty(*steps):
    return Limit(Algorithm.PENALTY, 1, steps[0], 1, counter="x", steps=steps if steps[1:] else ())


class Twins:
    """Runs each call on both, and insists that they agree."""

    def __init__(self, clock, call):
        self.clock, self.call, self.values = clock, call, {}

    def charge(self, limit, cost=1, renews=None, **fields):
        if limit.is_quota:
            fields["ends"] = period_ends(limit.window, "UTC", self.clock.ms, renews)
        return Charge("a", limit, cost, **{"balance": Balance(), **fields})

    def run(self, op, *charges):
        keys = [charge.key for charge in charges]
        readings, writes = step(op, charges, [*map(self.values.get, keys)], self.clock.ms)
        self.values.update({keys[index]: value for index, _, value in writes})
        reply = self.call(
            "EVAL", protocol.SCRIPT, len(keys), *keys, protocol.arguments(op, charges)
        )
        assert protocol.answer(reply)[1] == readings
        return readings

    def one(self, op, limit, cost=1, **fields):
        return self.run(op, self.charge(limit, cost, **fields))[0]

    def reserve(self, limit, cost):
        charge = self.charge(limit, cost)
        return charge._replace(receipt=self.run(Op.HIT, charge)[0].receipt)

    def settle(self, charge, final):
        self.run(Op.SETTLE, charge._replace(final=final))

    def put(self, limit, expires, body):
        key = Charge("a", limit).key
        self.values[key] = struct.pack("<BQ", 1, expires) + body
        self.call("SET", key, self.values[key])


@pytest.fixture
def twins(clock, redis_server):
    redis_server.call("FLUSHALL")
    with redis.Redis("127.0.0.1", redis_server.port, protocol=2) as client:
        yield Twins(clock, client.execute_command)


@every_algorithm
@pytest.mark.parametrize("cost", [0, 1, 4])
def test_an_overdraft_refuses_even_a_free_hit_until_it_has_left(twins, clock, algorithm, cost):
    limit = rate(algorithm)
    twins.settle(twins.reserve(limit, cost), 25)
    refused = twins.one(Op.HIT, limit, 0)
    assert (refused.over, refused.used, refused.remaining, refused.receipt) == (1, 25, 0, 0)
    clock.ms = refused.retry_at - 1
    assert twins.one(Op.HIT, limit, 0).over
    clock.ms += 1
    assert twins.one(Op.HIT, limit, 0).receipt


@every_algorithm
def test_a_settlement_never_moves_into_a_later_window(twins, clock, algorithm):
    limit = rate(algorithm)
    charge = twins.reserve(limit, 1)
    clock.ms += 2 * DAY
    twins.settle(charge, 9)
    assert twins.one(Op.HIT, limit).remaining == 9


def test_late_settlements_share_a_buckets_refill(twins, clock):
    limit = rate(Algorithm.TOKEN_BUCKET)
    charges = [twins.reserve(limit, 0) for _ in range(3)]
    clock.ms += DAY
    for charge in charges:
        twins.settle(charge, 8)
    assert twins.one(Op.LOOK, limit).used == 3 * 8 - 10


@every_algorithm
def test_the_greatest_overdraft_stays_exact(twins, algorithm):
    limit = rate(algorithm, 7)
    for charge in [twins.reserve(limit, 1) for _ in range(7)]:
        twins.settle(charge, MAX_QUOTA)
    twins.one(Op.FORCE, limit, MAX_QUOTA)
    reading = twins.one(Op.HIT, limit)
    assert reading.over
    assert reading.retry_at < NEVER


@every_algorithm
def test_one_call_forces_and_settles_several_charges_of_one_counter(twins, algorithm):
    charge = twins.charge(rate(algorithm), 6)
    readings = twins.run(Op.FORCE, charge, charge, charge)
    assert [(reading.over, reading.used) for reading in readings] == [(0, 6), (0, 12), (0, 18)]
    twins.run(Op.SETTLE, *(charge._replace(receipt=reading.receipt) for reading in readings[1:]))
    assert twins.run(Op.LOOK, charge)[0].used == 6


def test_a_bucket_tells_when_its_next_token_comes(twins, clock):
    reading = twins.one(Op.HIT, rate(Algorithm.TOKEN_BUCKET, 10, HOUR), 10)
    assert (reading.refill_at - clock.ms, reading.reset - clock.ms) == (360_000, HOUR)


@every_algorithm
def test_pending_cost_crowds_a_rate_and_starts_no_penalty(twins, clock, algorithm):
    charges = [twins.charge(limit) for limit in (PENDING, rate(algorithm, 2), penalty(HOUR))]
    leases = [twins.run(Op.HIT, *charges)[0].receipt for _ in range(2)]
    _, crowded, spared = twins.run(Op.HIT, *charges)
    assert (crowded.over, crowded.only_pending, crowded.retry_at) == (1, True, clock.ms + 1000)
    assert not spared.over
    twins.run(Op.SETTLE, *(charges[0]._replace(receipt=receipt) for receipt in leases))
    _, spent, punished = twins.run(Op.HIT, *charges)
    assert (spent.over, spent.only_pending, punished.retry_at) == (1, False, clock.ms + HOUR)


def offend(twins, limit):
    charges = twins.charge(rate(Algorithm.FIXED_WINDOW, 0)), twins.charge(limit)
    return twins.run(Op.HIT, *charges)[1].retry_at - twins.clock.ms


def test_a_penalty_escalates_and_starts_over_after_a_quiet_day(twins, clock):
    limit = penalty(MINUTE, HOUR, 2 * DAY)
    for length, quiet in (MINUTE, 0), (HOUR, DAY - 1), (2 * DAY, 0), (2 * DAY, DAY), (MINUTE, 0):
        assert offend(twins, limit) == length
        clock.ms += length - 1
        assert offend(twins, limit) == 1
        clock.ms += 1
        assert not twins.one(Op.HIT, limit).over
        clock.ms += quiet


def test_a_penalty_being_served_shrinks_with_the_policy_and_never_grows(twins, clock):
    offend(twins, penalty(HOUR))
    clock.ms += MINUTE
    assert offend(twins, penalty(DAY)) == 59 * MINUTE
    assert offend(twins, penalty(5 * MINUTE)) == 4 * MINUTE
    assert not twins.one(Op.HIT, penalty(MINUTE)).over


def test_a_penalty_of_format_1_is_served_and_can_be_shortened(twins, clock):
    twins.put(penalty(HOUR), clock.ms + HOUR, b"\0")
    assert twins.one(Op.HIT, penalty(HOUR)).retry_at == clock.ms + HOUR
    assert twins.one(Op.HIT, penalty(MINUTE)).retry_at == clock.ms + MINUTE
    clock.ms += MINUTE
    assert not twins.one(Op.HIT, penalty(MINUTE)).over


QUOTA = rate(Algorithm.CALENDAR, 10, MONTH)


@pytest.mark.parametrize("op", [Op.HIT, Op.REFUSE, Op.FORCE])
def test_a_call_with_an_unknown_quota_changes_nothing(twins, op):
    limits = rate(Algorithm.SLIDING_WINDOW), rate(Algorithm.FIXED_WINDOW, 0), penalty(HOUR), QUOTA
    readings = twins.run(op, *(twins.charge(limit, balance=None) for limit in limits))
    assert [(r.receipt, r.unknown) for r in readings] == [(0, False)] * 3 + [(0, True)]
    assert not twins.values
    assert not twins.call("DBSIZE")


def test_a_quota_of_format_1_is_unknown_with_its_count_until_a_request_brings_a_balance(twins):
    twins.put(QUOTA, twins.charge(QUOTA).ends.end, struct.pack("<Q", 7))
    for op, balance in (Op.HIT, None), (Op.RESTORE, Balance(1)):
        reading = twins.one(op, QUOTA, balance=balance)
        assert (reading.unknown, reading.balance) == (True, Balance(7))
    assert twins.one(Op.HIT, QUOTA, balance=Balance(2)).balance == Balance(8)


def test_a_balance_is_kept_by_a_denial_and_by_a_refund_to_nothing(twins):
    assert twins.one(Op.HIT, QUOTA, 11).over
    twins.settle(twins.reserve(QUOTA, 1), 0)
    assert not twins.one(Op.LOOK, QUOTA, balance=None).unknown


def test_a_grant_covers_a_cost_above_the_limit_for_its_own_period_only(twins):
    assert not twins.one(Op.HIT, QUOTA, 15, balance=Balance(granted=10)).over
    assert twins.one(Op.HIT, QUOTA, 15).retry_at == NEVER


def test_a_settlement_from_before_a_reset_leaves_the_new_generation_alone(twins):
    charge = twins.reserve(QUOTA, 5)
    twins.one(Op.RESTORE, QUOTA, balance=Balance(3, 0, 1))
    twins.settle(charge, 0)
    assert twins.one(Op.LOOK, QUOTA, balance=Balance(9, 9, 0)).balance == Balance(3, 0, 1)


def test_a_new_billing_date_starts_a_new_count_which_a_late_restore_leaves_alone(twins):
    renews = datetime(2020, 1, 7)
    twins.one(Op.HIT, QUOTA, 5)
    assert twins.one(Op.HIT, QUOTA, renews=renews, balance=None).unknown
    assert twins.one(Op.HIT, QUOTA, renews=renews).used == 1
    twins.one(Op.RESTORE, QUOTA, balance=Balance(5))
    assert twins.one(Op.HIT, QUOTA, renews=renews, balance=None).used == 2


def test_a_balance_never_enters_the_next_period(twins, clock):
    charge = twins.charge(QUOTA, balance=Balance(10))
    clock.ms = charge.ends.end
    assert twins.run(Op.RESTORE, charge)[0].unknown
    [reading] = twins.run(Op.HIT, charge)
    assert reading.used == 1
    assert charge.ends.period_at(reading.receipt) == (clock.ms, reading.reset)


@pytest.mark.parametrize("server", ["redis", "fakeredis"])
@pytest.mark.parametrize("seed", range(2))
def test_the_twins_agree_on_anything(twins, clock, server, seed):
    if server == "fakeredis":
        twins.call = fakeredis.FakeRedis().execute_command
    dice, made = random.Random(seed), []
    for _ in range(500 if server == "redis" else 100):
        clock.ms += dice.choice([0, 0, 1, MINUTE, 3 * HOUR, -MINUTE if seed else 9 * HOUR])
        cost, charges = dice.choice([0, 1, 1, 2, 12]), []
        some = Balance(*dice.choices(range(4), k=5))
        balance = dice.choice(
            [None, Balance(), some._replace(past_plan=dice.randint(0, some.used))]
        )
        for algorithm in dice.sample(RATES, 2):
            limit = rate(algorithm, dice.choice([0, 5, 9, 9, 9]))
            limit = (
                replace(limit, overage=dice.choice([0, 0, 4]), takes_credit=dice.random() < 0.8)
                if limit.is_quota
                else limit
            )
            if limit.is_quota and dice.random() < 0.3:
                limit = replace(limit, raised_by=dice.randint(0, limit.capacity))
            charges.append(twins.charge(limit, cost, balance=balance))
        charges = [twins.charge(PENDING, cost), *charges, twins.charge(penalty(1, MINUTE))]
        op = dice.choice([*[Op.HIT] * 9, Op.PEEK, Op.LOOK, Op.REFUSE, Op.RESTORE, *[Op.FORCE] * 2])
        readings = twins.run(op, *charges)
        made += [
            c._replace(receipt=r.receipt)
            for c, r in zip(charges, readings, strict=True)
            if r.receipt
        ]
        while made and dice.random() < 0.5:
            twins.settle(made.pop(dice.randrange(len(made))), dice.choice([0, 0, 1, 3, 11]))


@pytest.mark.parametrize(
    ("unit", "renews"),
    [
        (MONTH, datetime(2026, 1, 31)),
        (YEAR, datetime(2024, 2, 29)),
        (DAY, datetime(2026, 1, 1, 2, 30)),
    ],
)
@on(*TWINS, "embedded", "pymemcache", "database")
def test_every_store_follows_grants_resets_and_anniversaries(store, clock, unit, renews):
    dice, zone, limit = random.Random(unit), "Europe/Berlin", rate(Algorithm.CALENDAR, 5, unit)
    clock.set(datetime.fromisoformat("2028-03-22T00:00Z" if unit == DAY else "2028-01-20T00:00Z"))
    books, made = {}, []
    for _ in range(60):
        start, end = period(unit, zone, clock.ms, renews)
        clock.ms = dice.choice([clock.ms] * 3 + [(clock.ms + end) // 2] * 3 + [end - 1, end])
        start, end = period(unit, zone, clock.ms, renews)
        ends, cost = period_ends(unit, zone, clock.ms, renews), dice.randrange(4)
        charge = Charge("a", limit, cost, ends=ends, balance=None)
        if start not in books:
            assert store.run(Op.HIT, [charge])[1][0].unknown
        used, granted, generation, *_ = books.get(start, Balance())
        event = dice.choice(["grant", "reset", "settle", "settle", "", "", ""])
        if event == "grant":
            granted += 3
        elif event == "reset":
            used, generation = 0, generation + 1
        elif event == "settle" and made:
            earlier, when = made.pop()
            store.run(Op.SETTLE, [earlier := earlier._replace(final=dice.randrange(9))])
            used += earlier.final - earlier.cost if when == (start, generation) else 0
        store.run(Op.RESTORE, [charge._replace(balance=Balance(0, granted, generation))])
        _, [reading] = store.run(Op.HIT, [charge])
        assert reading.over == (used + cost > 5 + granted)
        if not reading.over:
            used += cost
            made.append((charge._replace(receipt=reading.receipt), (start, generation)))
        books[start] = Balance(used, granted, generation)
        books[start] = books[start]._replace(past_plan=max(used - 5, 0))
        assert (reading.balance, reading.reset) == (books[start], end)


def test_a_mark_tells_how_often_and_when_it_was_last_set(twins, clock):
    mark = rate(Algorithm.MARK)
    first = twins.reserve(mark, 1)
    clock.ms += HOUR
    twins.one(Op.FORCE, mark)
    twins.settle(first._replace(cost=0), 1)  # one that an outage held up
    clock.ms += HOUR
    seen = twins.one(Op.LOOK, mark, 0)
    assert (seen.used, seen.reset) == (3, clock.ms - HOUR + DAY)
    twins.settle(first._replace(cost=0, receipt=clock.ms + DAY), 1)
    assert twins.one(Op.LOOK, mark, 0).reset == clock.ms + DAY
