"""From policies to charges: who is counted, at what rate and at what cost.

This stage runs the project's callables. It changes nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

from django.core.exceptions import BadRequest

from django_throttlekit.conf import Config
from django_throttlekit.core.decision import Decision
from django_throttlekit.core.rates import MAX_QUOTA, parse_rates
from django_throttlekit.core.types import Algorithm, Charge, Limit
from django_throttlekit.engine.caller import Caller, Identity
from django_throttlekit.engine.merging import once_each
from django_throttlekit.engine.outcome import NO_OUTCOME, Applied, Kind, Outcome, Planned, Violation
from django_throttlekit.errors import log_seldom
from django_throttlekit.overrides import applying
from django_throttlekit.overrides.index import ALLOW, BLOCK, RATE, OverrideIndex
from django_throttlekit.policies import subjects, tenants
from django_throttlekit.policies.binding import Binding, Bound
from django_throttlekit.policies.hooks import Hook, HookFailed, NeedsUser
from django_throttlekit.policies.limits import Limits
from django_throttlekit.policies.options import tier_name, whole
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Snapshot
from django_throttlekit.quotas.plans import NO_QUOTA_FOR_OVERAGE, Plan, in_present_period

_ALONE = 0xFFFF  # a group that no policy has
_BY_KEY = (None,)  # no subject is given, so the policy's key finds it
_UNDECLARED = (
    "The policy %r will not ban %s, which may be a proxy. Set THROTTLEKIT['TRUSTED_PROXIES'] to "
    "the number of proxies in front of Django, or to 0 if clients connect directly."
)


def plan(
    config: Config,
    snapshot: Snapshot,
    caller: Caller,
    bindings: Sequence[Binding],
    earlier: Outcome = NO_OUTCOME,
) -> Planned:
    """Work out what to charge a caller. `earlier` is what its request has met so far."""
    planned = Planned([], [], needs_room=caller.reserves)
    if caller.client.exempt:
        return planned
    compiled, index = snapshot.compiled(tuple(bindings)), snapshot.overrides
    tenant = tenants.current(config.cache)
    enforced = False  # whether an enforced policy has looked for an override on the address
    for bound in compiled.bound:
        if bound.methods and caller.method not in bound.methods:
            continue
        try:
            for subject in caller.subjects.get(bound.binding, _BY_KEY):
                one = _apply(config, index, caller, tenant, bound, subject)
                _add(planned, one, caller, earlier)
        except NeedsUser:
            planned.deferred += (bound.binding,)
            planned.violations += applying.block_before_user(index, caller, tenant, bound)
            enforced = True
            continue
        enforced = enforced or not bound.policy.dry_run
        if bound.names_user and caller.early:  # a token's user may be blocked under it
            planned.deferred += (bound.binding._replace(counts=False),)
    if index:
        planned.violations += applying.block_everywhere(index, caller, tenant, enforced, earlier)
    if compiled.shares_counters or caller.subjects or earlier.applied:
        planned.charges = once_each(planned.charges, earlier)
    if caller.waiting:
        planned.charges = [*map(_with_no_offence, planned.charges)]
    return planned


def may_block(
    config: Config, snapshot: Snapshot, caller: Caller, bindings: Sequence[Binding]
) -> bool:
    """Whether `plan` must be kept off an event loop. A tenant is known on the request's thread."""
    compiled = snapshot.compiled(tuple(bindings))
    queries = compiled.always_queries or (compiled.reads_request and caller.request is not None)
    return queries or bool(tenants.finder(config.cache))


def charge(applied: Applied, limit: Limit, group: int = 0) -> Charge:
    """The charge that an applied policy makes on one of its limits."""
    made = Charge(applied.subject, limit, 1 if limit.slots else applied.cost, group, applied.soft)
    return in_present_period(made, applied.plan) if limit.is_quota else made


def _add(planned: Planned, one: Applied, caller: Caller, earlier: Outcome) -> None:
    is_refused = one.rule or one.failed or one.refused_as
    if is_refused and (one.binding.counts or not applying.was_met(one, earlier)):
        planned.violations += _known_already(one)
    if one.binding.counts:
        for limit in one.limits:
            if caller.settles or not limit.is_lease:
                planned.charges.append(charge(one, limit, len(planned.applied)))
        planned.applied.append(one)


def _with_no_offence(each: Charge) -> Charge:
    """A penalty in a group with no rates is obeyed, but never started."""
    return each._replace(group=_ALONE) if each.limit.algorithm is Algorithm.PENALTY else each


def _apply(
    config: Config,
    index: OverrideIndex | None,
    caller: Caller,
    tenant: str,
    bound: Bound,
    given: str | None,
) -> Applied:
    """Work out one policy for a caller. `given` is a subject that the entry point knows."""
    policy = bound.policy
    who = Identity(given, [None]) if given else caller.identify(policy)
    rule = applying.rule_for(index, caller, tenant, bound, who) if index else None
    cost = bound.cost if caller.cost is None else caller.cost
    one = Applied(bound.binding, policy, who.subject, policy.limits, cost, rule, None, who.missing)
    if rule or bound.varies:
        _adapt(one, config, index, caller, tenant, bound, who)
    if tenant:
        one.subject = subjects.in_tenant(one.subject, tenant)
    return one


def _adapt(
    one: Applied,
    config: Config,
    index: OverrideIndex | None,
    caller: Caller,
    tenant: str,
    bound: Bound,
    who: Identity,
) -> None:
    """Change a policy's own terms by its callables, its tiers, an override and the request."""
    policy, is_lifted = bound.policy, False
    if (policy.hooks or policy.tiers) and _has_limits(one):
        user = caller.loaded_user() if index and index.names_users else None
        try:
            one.limits, one.plan, is_lifted = _terms(config, caller, policy, who)
        except HookFailed:
            one.limits, one.failed = (), True
        # Finding the rates may have loaded the user.
        if index and index.names_users and caller.loaded_user() != user:
            one.rule = applying.rule_for(index, caller, tenant, bound, who)
    if not _has_limits(one):
        one.limits, one.failed, is_lifted = (), False, True
    elif one.rule and one.rule.action == RATE and not one.failed:
        one.limits = applying.rerated(policy, one.rule, one.limits)
        one.subject = applying.subject_under(one.rule, policy, who, one.limits)
    if one.plan and one.plan.overage:
        one.limits = policy.compiler.with_overage(one.limits, one.plan.overage)
    if ban := policy.parsed["ban"]:
        if caller.is_embedded():  # or any page could get its readers banned
            one.limits = tuple(limit for limit in one.limits if not limit.is_window)
        elif _may_be_banned(config, caller, one):
            one.ban = ban
    if max_wait := policy.parsed["max_wait"]:
        one.untimed = (waited := caller.waited()) is None
        one.refused_as = "shed" if (waited or 0) > max_wait and not is_lifted else None
    is_to_pay = caller.cost is None and one.binding.counts and not one.refused_as
    if is_to_pay and isinstance(policy.cost, Hook):
        one.cost, one.refused_as = _cost(caller, one, policy.cost)


def _may_be_banned(config: Config, caller: Caller, one: Applied) -> bool:
    """Whether a ban would hit this caller, and not all the visitors of a proxy."""
    if caller.client.is_visitor or one.subject.startswith("user:"):
        return True
    if config.trusted_proxies is None and caller.client.address:
        log_seldom("ban", _UNDECLARED, one.policy.name, caller.client.text, every=3600)
    return False


def _has_limits(one: Applied) -> bool:
    return one.binding.counts and not (one.rule and one.rule.action == ALLOW)


class _Terms(NamedTuple):
    limits: Limits
    plan: Plan | None = None
    is_lifted: bool = False  # the caller's tier is None


def _terms(config: Config, caller: Caller, policy: Policy, who: Identity) -> _Terms:
    """The limits that the policy's plan, tiers or callable give a caller."""

    def of_plan(answer: object) -> _Terms:
        plan = Plan.of(answer)  # type: ignore[arg-type]
        limits = policy.limits_for(plan.rates, concurrency=plan.concurrency)
        if plan.overage and not any(limit.is_quota for limit in limits):
            raise ValueError(NO_QUOTA_FOR_OVERAGE)
        return _Terms(limits, plan)

    def of_rate(answer: object) -> Limits:
        return policy.limits_for(() if answer is None else parse_rates(answer), burst=policy.burst)

    if policy.plan:
        value = who.values[0] if len(who.values) == 1 else list(who.values)
        return policy.plan.ask(policy.name, value, of_plan)
    if policy.tiers:
        try:
            if (tier := _tier(config, caller, policy)) in policy.tiers:
                return _Terms(policy.tiers[tier], is_lifted=not policy.parsed["tiers"][tier])
        except HookFailed:
            # With no base rate to fall back on, the tiers' rates would limit nobody.
            if not policy.rate and any(policy.parsed["tiers"].values()):
                raise
    if isinstance(policy.rate, Hook):
        return _Terms(caller.ask(policy.rate, policy, of_rate))
    return _Terms(policy.limits)


def _tier(config: Config, caller: Caller, policy: Policy) -> str:
    if caller.tier is not None:
        return tier_name(caller.tier)
    if config.tier:
        return "" if caller.request is None else caller.ask(config.tier, policy, tier_name)
    return "user" if caller.user() else "anonymous"


def _cost(caller: Caller, one: Applied, hook: Hook) -> tuple[int, Kind | None]:
    """What a callable says that the request costs and, if it fails, how that is refused."""

    def read(answer: object) -> int:
        too_large = isinstance(answer, int) and answer > MAX_QUOTA  # to count, and so to pass
        return MAX_QUOTA + 1 if too_large else whole(answer, 0)

    try:
        return caller.ask(hook, one.policy, read), None
    except HookFailed as failure:
        if one.soft or not any(limit.is_rate for limit in one.limits):
            return 1, None
        is_bad_input = isinstance(failure.__cause__, KeyError | ValueError | BadRequest)
        return 1, "invalid" if is_bad_input else "unavailable"


def _known_already(one: Applied) -> tuple[Violation, ...]:
    """The violations that need no store: a block, a long wait, or a callable that failed."""
    if one.rule and one.rule.action == BLOCK:
        return (applying.blocked(one.rule, one.subject, one),)
    kind = "unavailable" if one.failed and not one.soft else one.refused_as
    if not kind:
        return ()
    decision = Decision(False, retry_after=None if kind == "invalid" else 1, policy=one.policy.name)
    return (Violation(one.let_through_as or kind, one.subject, decision, one),)
