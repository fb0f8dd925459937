"""Applies overrides to a caller, for `engine.plan`: which rule wins, and what it changes."""

from collections.abc import Iterator, Sequence

from django_throttlekit.core import clock
from django_throttlekit.core.decision import Decision
from django_throttlekit.core.rates import Rate, parse_rates
from django_throttlekit.engine.caller import Caller, Identity
from django_throttlekit.engine.outcome import Applied, Kind, Outcome, Violation
from django_throttlekit.errors import log_seldom
from django_throttlekit.logins import policies as login_policies
from django_throttlekit.overrides.index import ALLOW, ANY_POLICY, BLOCK, OverrideIndex, Rule
from django_throttlekit.policies import subjects
from django_throttlekit.policies.addresses import ClientAddress
from django_throttlekit.policies.binding import Bound
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.limits import Limits
from django_throttlekit.policies.policy import Policy

_BY_USER = Key("user")


def rule_for(
    index: OverrideIndex, caller: Caller, tenant: str, bound: Bound, who: Identity
) -> Rule | None:
    """The override that applies to a caller under one policy, if any."""
    policy = bound.policy
    aliases = () if policy.by_address else _aliases(policy, who)
    user = caller.loaded_user() if index.names_users else None
    if not user and bound.names_user and _BY_USER not in policy.keys:
        user = _user_named_for(index, caller, tenant, policy)
    if not index.may_cover(caller.client, who.subject, user, aliases):
        return None
    subject = subjects.in_tenant(who.subject, tenant)
    rules = _covering(index, subject, caller.client, user, aliases)
    if user and user != who.subject and policy.guards_other_accounts:
        # What a signed-in user is allowed must buy no guesses at other people's passwords.
        own = subjects.in_tenant(user, tenant)
        rules = [rule for rule in rules if rule.action == BLOCK or rule.subject != own]
    return _choose(rules, policy)


def _aliases(policy: Policy, who: Identity) -> list[str]:
    """The other subjects under which an override for this caller may be stored."""
    if policy.name == login_policies.CLIENT and (
        lasting := login_policies.client_alias(who.subject)
    ):
        return [lasting]
    pairs = zip(policy.keys, who.values)  # noqa: B905 (a given subject has no values)
    return [alias for key, value in pairs for alias in key.aliases_of(value)]


def _user_named_for(
    index: OverrideIndex, caller: Caller, tenant: str, policy: Policy
) -> str | None:
    """The session's user, if an override names them for a policy that does not load them."""
    if not (claimed := caller.session_user()):
        return None
    rule = _choose(index.get(subjects.in_tenant(claimed, tenant)), policy)
    if not (rule and rule.policy):
        return None
    if rule.action == BLOCK:
        return claimed
    # A session can outlive its password, so only a user who is really loaded gains anything.
    return caller.user() if caller.can_load_user else None


def rerated(policy: Policy, rule: Rule, limits: Limits) -> Limits:
    """The limits under an override's rate. Quotas stay, unless the override names one."""
    quotas = tuple(Rate(x.quota, x.window) for x in limits if x.is_quota)
    slots = next((x.quota for x in limits if x.slots), None)
    try:
        rates = parse_rates(rule.rate)
        if not any(limit.is_quota for limit in policy.limits_for(rates)):
            rates += quotas
        return policy.compiler.in_place_of(policy.limits_for(rates, concurrency=slots), limits)
    except ValueError as error:
        message = "Override %s does not fit the policy %r, so it is passed over: %s"
        log_seldom((rule, policy.name), message, rule.pk, policy.name, error, every=3600)
        return limits


def subject_under(rule: Rule, policy: Policy, who: Identity, limits: Limits) -> str:
    """The subject to count under an override's rate. A user with a rate is counted by themselves.

    On an address's counter, their hits would lock strangers out, or refill a bucket at their rate.
    Quotas and slots bound what everybody uses together, so a policy that has them stays whole.
    """
    user, pooled = rule.subject.partition("+")[0], any(x.is_quota or x.slots for x in limits)
    if pooled or not (policy.counts_strangers_together and user.startswith("user:")):
        return who.subject
    routes = [part for part in who.subject.split("+") if part.startswith("route:")]
    return subjects.join([*routes, user])


def was_met(one: Applied, earlier: Outcome) -> bool:
    """Whether an earlier entry point has applied the same rule, and so has reported it."""
    return any(other.policy is one.policy and other.rule == one.rule for other in earlier.applied)


def block_before_user(
    index: OverrideIndex | None, caller: Caller, tenant: str, bound: Bound
) -> tuple[Violation, ...]:
    """The block on a caller's address, found before the view checks any credentials."""
    subject = subjects.in_tenant(caller.client.subject, tenant)
    rules = _covering(index, subject, caller.client) if index else []
    rule = _choose(rules, bound.policy)
    if not (rule and rule.action == BLOCK):
        return ()
    violation = blocked(rule, subject, Applied(bound.binding, bound.policy, subject, (), 0, rule))
    return (violation,) if violation.refuses else ()


def block_everywhere(
    index: OverrideIndex, caller: Caller, tenant: str, enforced: bool, earlier: Outcome
) -> tuple[Violation, ...]:
    """The block for all policies, which holds also where none applies or none counts by user.

    `enforced` says that an enforced policy has applied, and so has looked at the address already.
    """
    enforced = enforced or any(not one.policy.dry_run for one in earlier.applied)
    user = caller.session_user() if index.blocks_users else None
    if not user and (enforced or not index.blocks_everywhere):
        return ()
    subject = subjects.in_tenant(user or caller.client.subject, tenant)
    rule = _choose(_covering(index, subject, caller.client), None)
    if rule and rule.action == BLOCK and (not enforced or rule.subject.startswith("user:")):
        return (blocked(rule, subject, None),)
    return ()


def blocked(rule: Rule, subject: str, applied: Applied | None) -> Violation:
    # A block for all policies holds even under one that lets requests through.
    kind: Kind = (applied.let_through_as if applied and rule.policy else None) or "blocked"
    wait = max(rule.expires - clock.now(), 1) / 1000 if rule.expires else None
    name = rule.policy or ANY_POLICY
    if subject == subjects.GLOBAL:  # the policy counts everybody together, and few are blocked
        subject = rule.subject
    return Violation(kind, subject, Decision(False, retry_after=wait, policy=name), applied, rule)


def _covering(
    index: OverrideIndex,
    subject: str,
    client: ClientAddress,
    user: str | None = None,
    aliases: Sequence[str] = (),
) -> list[Rule]:
    """The rules about a client, most specific first: its subject, a key, its user, a network."""
    rules = [rule for name in _names(subject, client, user, aliases) for rule in index.get(name)]
    # What is granted to a proxy's address would be granted to all its visitors.
    rules += [rule for rule in index.at_address(client) if client.itself or rule.action == BLOCK]
    if subject == "global":
        rules += index.get(subject)
    return rules


def _names(
    subject: str, client: ClientAddress, user: str | None, aliases: Sequence[str]
) -> Iterator[str]:
    parts = subject.split("+")
    tenant = f"+{parts.pop()}" if parts[-1].startswith("tenant:") else ""
    if len(parts) > 1:
        yield subject
    for part in [*parts, *aliases]:
        if part != "global" and not part.startswith(("ip:", "user:")):
            yield part + tenant
            if tenant and part.startswith(("key:", "field:")):
                yield part  # unlike an ID, a key's value means the same to every tenant
    for part in [*parts, user or ""]:
        if part.startswith("user:"):
            yield part + tenant
    if tenant and client.itself:
        yield client.subject + tenant
    if tenant and parts == ["global"]:
        yield subject


def _choose(rules: Sequence[Rule], policy: Policy | None) -> Rule | None:
    """The rule that applies under a policy or, for None, under all policies.

    Of blocks that follow one another it gives the last, so that the wait that is told is true.
    """
    rule = _first(rules, policy, clock.now())
    while rule and rule.action == BLOCK and rule.expires:
        later = _first(rules, policy, rule.expires)
        if not later or later.action != BLOCK:
            break
        rule = later
    return rule


def _first(rules: Sequence[Rule], policy: Policy | None, now: int) -> Rule | None:
    """The most specific live rule, except that another rate gives way to a block."""
    rate = None
    for rule in rules:
        if rule.policy not in ("", policy and policy.name) or (rule.expires or now + 1) <= now:
            continue
        if rule.action == BLOCK:
            return rule
        if rule.action == ALLOW:
            return rate or rule
        # A rate for all policies is meant for traffic, and must not loosen a limit on guesses.
        if rule.policy or (policy and not policy.guards_credentials):
            rate = rate or rule
    return rate
