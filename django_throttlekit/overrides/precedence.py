"""The order of precedence among the overrides that cover a client."""

from collections.abc import Iterator, Sequence

from django_throttlekit.overrides.index import ALLOW, BLOCK, OverrideIndex, Rule
from django_throttlekit.policies.addresses import ClientAddress
from django_throttlekit.policies.policy import Policy

ANY_POLICY = "*"  # the name under which a block is reported when no policy applies


def covering(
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


def choose(rules: Sequence[Rule], policy: Policy | None, now: int) -> Rule | None:
    """The rule that applies under a policy or, for None, under all policies.

    Of blocks that follow one another it gives the last, so that the wait that is told is true.
    """
    rule = _first(rules, policy, now)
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
