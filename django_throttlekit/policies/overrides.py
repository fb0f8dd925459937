"""Overrides, indexed so that finding one does not depend on how many there are."""

import socket
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from django_throttlekit.core.rates import parse_rates
from django_throttlekit.errors import gettext as _
from django_throttlekit.errors import log_seldom
from django_throttlekit.policies.addresses import Client

BLOCK, ALLOW, RATE = "block", "allow", "rate"
ANY_POLICY = "*"  # the name under which a block is reported when no policy applies


class Rule(NamedTuple):
    """An `Override` row, as a worker holds it."""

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


def network_of(subject: str) -> tuple[int, int, int]:
    """(the address's bits, the host bits, the network's number). Faster than `ipaddress`."""
    text, _slash, length = subject[3:].partition("/")
    try:
        packed = socket.inet_pton(socket.AF_INET6 if ":" in text else socket.AF_INET, text)
        host_bits = len(packed) * 8 - int(length) if length else 0
        return len(packed) * 8, host_bits, int.from_bytes(packed) >> host_bits
    except (OSError, ValueError):
        raise ValueError(_("This is not an address or a network.")) from None


def check(rule: Rule) -> tuple[int, int, int] | str:
    """What a rule is filed under. Raises ValueError if it is invalid."""
    if rule.action not in (BLOCK, ALLOW, RATE):
        raise ValueError(_("The action must be block, allow or rate."))
    if ":" not in rule.subject and rule.subject != "global":
        raise ValueError(_('The subject must look like "ip:203.0.113.9" or "user:42".'))
    if rule.action == RATE:
        parse_rates(rule.rate)
    return network_of(rule.subject) if _is_network(rule.subject) else rule.subject


class Overrides:
    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self.rules: dict[object, list[Rule]] = {}
        host_bits: dict[int, set[int]] = {32: set(), 128: set()}
        self.blocks_everywhere = self.names_users = False
        for rule in rules:
            try:
                target = check(rule)
            except ValueError as error:
                log_seldom(
                    ("override", rule), "Override %s is skipped: %s", rule.pk, error, every=3600
                )
                continue
            if isinstance(target, tuple):
                host_bits[target[0]].add(target[1])
                self.blocks_everywhere |= rule.action == BLOCK and not rule.policy
            self.names_users |= rule.subject.startswith("user:")
            for name in filter(None, [target, rule.alias]):
                self.rules.setdefault(name, []).append(rule)
        self._host_bits = {bits: sorted(found) for bits, found in host_bits.items()}
        for same in self.rules.values():
            if len(same) > 1:
                same.sort(key=lambda rule: (not rule.policy, -rule.pk))

    def find(
        self, policy: str, subject: str, user: str | None, client: Client, now: int
    ) -> Rule | None:
        """The most specific live rule: for the subject, a key's value, the user, a network."""
        targets: list[object] = []
        if subject != client.subject:
            parts = subject.split("+")
            if len(parts) > 1:
                targets.append(subject)
            targets += [part for part in parts if not part.startswith(("ip:", "user:", "global"))]
            targets += [part for part in parts if part.startswith("user:")]
        if user:
            targets.append(user)
        if address := client.address:
            bits, number = address.max_prefixlen, int(address)
            targets += [(bits, host, number >> host) for host in self._host_bits[bits]]
        if subject == "global":
            targets.append(subject)
        for target in targets:
            for rule in self.rules.get(target, ()):
                granted = client.itself or rule.action == BLOCK or not isinstance(target, tuple)
                if granted and rule.policy in ("", policy) and (rule.expires or now + 1) > now:
                    return rule
        return None


def _is_network(subject: str) -> bool:
    return subject.startswith("ip:") and "+" not in subject
