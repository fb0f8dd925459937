"""Overrides as a worker holds them, indexed so that finding one costs the same among many."""

import copy
import socket
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from django_throttlekit.core.rates import parse_rates
from django_throttlekit.errors import gettext as _
from django_throttlekit.errors import log_seldom
from django_throttlekit.logins import policies as login_policies
from django_throttlekit.policies.addresses import ClientAddress

BLOCK, ALLOW, RATE = "block", "allow", "rate"
ANY_POLICY = "*"  # the name under which a block is reported when no policy applies

NetworkTarget = tuple[int, int, int]  # the address's bits, the host bits, the network's number
Target = NetworkTarget | str


class Rule(NamedTuple):
    """An `Override` row."""

    pk: int
    action: str
    subject: str
    alias: str
    policy: str
    rate: str
    expires: int | None

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Rule":
        """From the row's values, which end with its expiry as a datetime."""
        *rest, end = values
        return cls._make((*rest, end and round(end.timestamp() * 1000)))


def network_of(subject: str) -> NetworkTarget:
    """Faster than `ipaddress`, which matters when 100,000 are loaded."""
    text, _slash, length = subject[3:].partition("/")
    try:
        packed = socket.inet_pton(socket.AF_INET6 if ":" in text else socket.AF_INET, text)
        host_bits = len(packed) * 8 - int(length) if length else 0
        return len(packed) * 8, host_bits, int.from_bytes(packed) >> host_bits
    except (OSError, ValueError):
        raise ValueError(_("This is not an address or a network.")) from None


def check(rule: Rule) -> Target:
    """What a rule is filed under. Raises ValueError if it is invalid."""
    if rule.action not in (BLOCK, ALLOW, RATE):
        raise ValueError(_("The action must be block, allow or rate."))
    if ":" not in rule.subject and rule.subject != "global":
        raise ValueError(_('The subject must look like "ip:203.0.113.9" or "user:42".'))
    if rule.action == RATE:
        parse_rates(rule.rate)
    is_network = rule.subject.startswith("ip:") and "+" not in rule.subject
    return network_of(rule.subject) if is_network else rule.subject


class OverrideIndex:
    """The valid rules by target. It never changes: `changed` gives another."""

    host_bits: dict[int, list[int]]  # the sizes of network in use, by the address's bits
    names_users: bool
    policies_with_users: frozenset[str]  # those that some user's rule names
    blocks_everywhere: bool  # some address is blocked for all policies
    blocks_users: bool  # some user is blocked for all policies

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._rules: dict[Target, tuple[Rule, ...]] = {}
        # Counts of rules, so that a removal can tell whether it took the last of a kind.
        self._sizes: Counter[tuple[int, int]] = Counter()
        self._kinds: Counter[str] = Counter()
        self._named: Counter[str] = Counter()
        self._first_parts: Counter[str] = Counter()  # of the subjects that have several
        self._apply((), rules)

    @property
    def is_empty(self) -> bool:
        return not self._rules

    def get(self, target: Target) -> Sequence[Rule]:
        """The rules for a target or an alias: those for one policy first, and then the newest."""
        return self._rules.get(target, ())

    def at_address(self, client: ClientAddress) -> list[Rule]:
        """The rules for the networks that hold a client's address, narrowest first."""
        rules: list[Rule] = []
        for bits, number in client.numbers:
            for host in self.host_bits[bits]:
                rules += self._rules.get((bits, host, number >> host), ())
        return rules

    def may_cover(
        self, client: ClientAddress, subject: str, user: str | None, aliases: Sequence[str]
    ) -> bool:
        """False if no rule can be about this caller, in any tenant. Few callers have one."""
        for name in (*subject.split("+"), user, client.subject, *aliases):
            if name in self._rules or name in self._first_parts:
                return True
        return bool(self.at_address(client))

    def changed(self, removed: Iterable[Rule], added: Iterable[Rule]) -> Self:
        other = copy.copy(self)
        other._rules = self._rules.copy()
        other._sizes, other._kinds = self._sizes.copy(), self._kinds.copy()
        other._named, other._first_parts = self._named.copy(), +self._first_parts
        other._apply(removed, added)
        return other

    def _apply(self, removed: Iterable[Rule], added: Iterable[Rule]) -> None:
        gone, touched = set(removed), dict[Target, list[Rule]]()
        for rule in gone:
            touched.update((target, []) for target in self._count(rule, -1))
        for rule in added:
            for target in self._count(rule, 1):
                touched.setdefault(target, []).append(rule)
        for target, rules in touched.items():
            if target in self._rules:
                rules += [rule for rule in self._rules.pop(target) if rule not in gone]
            if len(rules) > 1:
                rules.sort(key=lambda rule: (not rule.policy, -rule.pk))
            if rules:
                self._rules[target] = tuple(rules)

        sizes = sorted(+self._sizes)
        self.host_bits = {bits: [host for of, host in sizes if of == bits] for bits in (32, 128)}
        self.names_users = self._kinds["user"] > 0
        self.policies_with_users = frozenset(+self._named)
        self.blocks_everywhere = self._kinds["blocked address"] > 0
        self.blocks_users = self._kinds["blocked user"] > 0

    def _count(self, rule: Rule, step: int) -> list[Target]:
        """Count a rule in or out, and give what it is filed under: nothing, if it is invalid."""
        try:
            target = check(rule)
        except ValueError as error:
            log_seldom(("override", rule), "Override %s is skipped: %s", rule.pk, error, every=3600)
            return []
        blocks_all = rule.action == BLOCK and not rule.policy
        if isinstance(target, tuple):
            self._sizes[target[:2]] += step
            self._kinds["blocked address"] += step * blocks_all
        elif target.startswith("user:"):
            self._kinds["user"] += step
            user_alone = "+" not in target.partition("+tenant:")[0]
            self._kinds["blocked user"] += step * (blocks_all and user_alone)
            self._named[rule.policy] += step * (bool(rule.policy) and user_alone)
        names = {rule.alias}
        if "+" in rule.subject + rule.alias:
            names.add(login_policies.client_alias(rule.subject) or "")
            for name in rule.subject, *names:
                self._first_parts[name.partition("+")[0]] += step
        return [target, *(name for name in names if name and name != target)]
