"""Queries for the denials of a client, or of whatever an operator has typed."""

from collections.abc import Iterable
from functools import reduce
from ipaddress import ip_address
from operator import or_

from django.db import connections
from django.db.models import Q

from django_throttlekit.models import Denial
from django_throttlekit.policies import subjects
from django_throttlekit.policies.addresses import Network
from django_throttlekit.support import targets
from django_throttlekit.support.targets import Target, network_in

FIELDS = (
    *("last_at", "first_at", "policy", "subject", "outcome", "count"),
    *("rate", "ip", "user", "method", "route"),
)


def _about(target: Target) -> Q:
    """The denials of a subject, also as part of a longer one, or seen at its address."""
    subject = target.subject
    found = Q(subject=subject)
    if "+" in subject:
        return found
    if subject.startswith("user:"):
        return found | Q(user=subjects.user_id(subject))
    if network := network_in(subject):
        return found | _from(network)
    names = targets.subjects_in([target])
    return Q(subject__in=names) | Q(digest__in=names)


def about_any(found: Iterable[Target]) -> Q:
    return reduce(or_, map(_about, found), Q(pk__in=[]))


def search(text: str) -> Q:
    """The denials that match the text as an address, user, key's value, subject or policy."""
    text = text.strip().replace("\0", "")
    return Q(policy=text) | Q(user=text) | Q(subject=text) | about_any(targets.meanings(text))


def _from(network: Network) -> Q:
    """The denials from a network. Addresses are stored as text, so this goes by their start."""
    if network.num_addresses == 1:
        return Q(ip=str(network.network_address))
    mark, bits = (".", 8) if network.version == 4 else (":", 16)
    groups = str(network.network_address).split(mark)[: network.prefixlen // bits]
    while network.version == 6 and {"", "0"} & set(groups):
        groups.pop()  # zeros may be written as "::", which moves the groups after them
    near = _starting_with("".join(group + mark for group in groups))
    if groups and len(groups) * bits == network.prefixlen:
        return near
    texts = Denial.objects.filter(near).values_list("ip", flat=True).distinct()
    return Q(ip__in=[text for text in texts if text and ip_address(text) in network])


def _starting_with(text: str) -> Q:
    if connections[Denial.objects.all().db].vendor == "sqlite":  # whose LIKE cannot use the index
        return Q(ip__gte=text, ip__lt=text + "~")
    return Q(ip__startswith=text)


def user_of(denial: Denial) -> str:
    """The subject of a denial's user, or "" if it has none."""
    return subjects.of_user_id(denial.user) if denial.user else ""
