"""What a subject has used of a policy's limits, read with no request of theirs to go by."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.clock import ms_of
from django_throttlekit.core.rates import longest, parse_rates
from django_throttlekit.core.types import NEVER, Algorithm, Charge, Limit, Op
from django_throttlekit.engine.caller import Identity
from django_throttlekit.engine.judge import shown
from django_throttlekit.engine.outcome import Applied, LimitStatus
from django_throttlekit.engine.pipeline import store
from django_throttlekit.engine.plan import charge, plan
from django_throttlekit.models import Denial, QuotaUsage
from django_throttlekit.overrides import precedence
from django_throttlekit.overrides.editing import network_in
from django_throttlekit.overrides.index import ALLOW, RATE, Rule
from django_throttlekit.policies import addresses, subjects
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.editing.listing import limit_words
from django_throttlekit.policies.hooks import Hook
from django_throttlekit.policies.limits import Limits
from django_throttlekit.policies.policy import Policy
from django_throttlekit.quotas import rows
from django_throttlekit.runtime import Runtime
from django_throttlekit.support.clients import Client
from django_throttlekit.support.synthetic_request import DescribedCaller, request_for

_AT_ONCE = 100  # the counters of one store call


class Meter(NamedTuple):
    """One limit of one subject."""

    policy: Policy
    subject: str
    words: str
    is_quota: bool
    used: int
    limit: int | None  # None if each request decides it, and none has shown it lately
    over: bool
    ends: int | None  # when it stops being over, if a wait would help


class Question(NamedTuple):
    """A policy and a subject to look at, with what the database says of them."""

    policy: Policy
    subject: str
    denial: Denial | None = None  # the latest
    periods: Sequence[QuotaUsage] = ()  # the present ones

    @property
    def knows_user(self) -> bool:
        """Whether requests load the user. Only then does their override for all policies apply."""
        return self.policy.needs_user or bool(self.denial and self.denial.user)


class _Counter(NamedTuple):
    charge: Charge
    words: str
    certain: bool = True  # whether this is the subject's own limit, and not just the usual one


class _Known(DescribedCaller):
    identity: Identity

    def identify(self, policy: Policy) -> Identity:
        return self.identity


def varies(policy: Policy) -> bool:
    """Whether its rates depend on who is asking."""
    return bool(policy.plan or policy.tiers or isinstance(policy.rate, Hook))


def rules_for(runtime: Runtime, client: Client, subject: str, knows_user: bool) -> list[Rule]:
    """The overrides that cover a client who is counted as this subject."""
    index = runtime.loader.snapshot.overrides
    if not index:
        return []
    own = client.subject if client.user else None
    aliases = [alias for name, alias in client.targets if alias and name == subject]
    rules = precedence.covering(index, subject, _address_in(runtime, subject), own, aliases)
    if own and not knows_user and subject != own:
        rules = [rule for rule in rules if rule.subject != own or rule.policy]
    # A network is looked up by its first address, which a narrower network may hold too.
    size = network.num_addresses if (network := network_in(subject)) else 0
    return [r for r in rules if not (n := network_in(r.subject)) or n.num_addresses >= size]


def read(runtime: Runtime, client: Client, questions: Sequence[Question]) -> Iterator[Meter]:
    batch: list[tuple[Question, list[_Counter]]] = []
    for question in questions:
        batch.append((question, _counters(runtime, client, question)))
        if question is questions[-1] or sum(len(counters) for _, counters in batch) >= _AT_ONCE:
            yield from _look(runtime, batch)
            batch = []


def _look(runtime: Runtime, batch: list[tuple[Question, list[_Counter]]]) -> Iterator[Meter]:
    # However a policy treats an outage, the stand-in and the ledger have the best figures.
    charges = [
        each._replace(group=group, limit=replace(each.limit, on_store_error="local"))
        for group, (_, counters) in enumerate(batch)
        for each, *_ in counters
    ]
    if not charges:
        return
    result = store(runtime, Op.LOOK, charges)
    statuses = [
        LimitStatus(*pair, result.now) for pair in zip(result.charges, result.readings, strict=True)
    ]
    for group, (question, counters) in enumerate(batch):
        own = [status for status in statuses if status.charge.group == group]
        punished = any(
            s.charge.limit.algorithm is Algorithm.PENALTY and s.reading.over for s in own
        )
        by_key = {counter.charge.key: counter for counter in counters}
        for status in shown(own):
            counter, reading = by_key[status.charge.key], status.reading
            # A limit of nothing is over for everybody, also for those who never come near it.
            met = counter.certain and (status.capacity or question.denial)
            over = bool(reading.over and (met or punished))
            yield Meter(
                policy=question.policy,
                subject=counter.charge.subject,
                words=counter.words,
                is_quota=counter.charge.limit.is_quota,
                used=status.capacity - reading.remaining
                if counter.charge.limit.slots
                else reading.used,
                limit=status.capacity if counter.certain else None,
                over=over,
                ends=reading.retry_at if over and status.wait < NEVER else None,
            )


def _counters(runtime: Runtime, client: Client, question: Question) -> list[_Counter]:
    policy, subject = question.policy, question.subject
    if _is_left_over(runtime, client, question):
        return []
    instance = client.instance if subject == client.subject else None
    if varies(policy) and not (instance and _can_ask(policy, client)):
        return _as_last_seen(runtime, client, question)
    address = _address_in(runtime, subject)
    request = request_for("GET", "/", address.text, client.user)
    caller = _Known(runtime.addressing, request, client=address)
    caller.method, caller.cost, caller.identity = None, 1, Identity(subject, [instance])
    if question.knows_user:
        caller.user()
    for one in plan(runtime.config, runtime.loader.snapshot, caller, [Binding(policy)]).applied:
        if one.failed:  # its callable needs more of a request than the user
            return _as_last_seen(runtime, client, question)
        return [_counter(one, limit) for limit in one.limits]
    return []


def _is_left_over(runtime: Runtime, client: Client, question: Question) -> bool:
    """Requests count a user apart from their address only while they have a rate of their own."""
    policy, subject, denial, _periods = question
    by_requests = policy.paths or policy.views or (denial and denial.route)
    if not (by_requests and policy.counts_strangers_together and subjects.user_id(subject)):
        return False
    rule = precedence.choose(rules_for(runtime, client, subject, True), policy, clock.now())
    return not (rule and rule.action == RATE)


def _can_ask(policy: Policy, client: Client) -> bool:
    """A plan takes the key's value, so one for organisations must not be given a user."""
    if not policy.plan:
        return bool(client.user)
    return [key.kind for key in policy.keys] == ["user" if client.user else "callable"]


def _as_last_seen(runtime: Runtime, client: Client, question: Question) -> list[_Counter]:
    """Where only a request could tell the limits: those of an override, a denial or the ledger."""
    policy, subject, denial, periods = question
    rules = rules_for(runtime, client, subject, question.knows_user)
    rule = precedence.choose(rules, policy, clock.now())
    if rule and rule.action == ALLOW:
        return []
    one = Applied(Binding(policy), policy, subject, (), 1)
    usual = [limit for limit in policy.known_limits() if not limit.is_quota]
    found = {limit.counter: _counter(one, limit)._replace(certain=False) for limit in usual}
    for row in periods:
        words = "".join(limit_words(x, policy) for x in _limits(policy, row.rate) if x.is_rate)
        quota = rows.charge_of(row)._replace(cost=1, balance=None)
        found[quota.limit.counter] = _Counter(quota, words)
    rerated = rule and rule.action == RATE
    rate = rule.rate if rule and rerated else denial.rate if denial else ""
    age = clock.now() - ms_of(denial.last_at) if denial and not rerated else 0
    for limit in _limits(policy, rate):
        if limit.is_rate and not limit.is_quota and age < longest(limit.window):
            found[limit.counter] = _counter(one, limit)
    # A store judges a penalty after the rates before it.
    return sorted(found.values(), key=lambda counter: not counter.charge.limit.is_rate)


def _counter(one: Applied, limit: Limit) -> _Counter:
    return _Counter(charge(one, limit), limit_words(limit, one.policy))


def _limits(policy: Policy, rate: str) -> Limits:
    with suppress(ValueError):  # it is blank, or a number of slots
        return policy.limits_for(parse_rates(rate))
    return ()


def _address_in(runtime: Runtime, subject: str) -> addresses.ClientAddress:
    networks = filter(None, map(network_in, subject.split("+")))
    return next((runtime.addressing.at(n.network_address) for n in networks), addresses.NOBODY)
