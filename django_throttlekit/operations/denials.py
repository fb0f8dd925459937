"""Finding denials, and freeing the subjects behind them."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from django.db.models import Q

from django_throttlekit import inventory, runtime
from django_throttlekit.core.types import Charge
from django_throttlekit.models import Denial, Override
from django_throttlekit.operations import targets
from django_throttlekit.operations.targets import Target
from django_throttlekit.policies import subjects
from django_throttlekit.policies.addresses import parse_network
from django_throttlekit.stores.breaker import PROBE

FIELDS = (
    "last_at",
    "first_at",
    "policy",
    "subject",
    "outcome",
    "count",
    "rate",
    "ip",
    "user",
    "method",
    "route",
)


def about(target: Target) -> Q:
    """The denials of a subject, also as part of a longer one, or seen at its address."""
    subject = target.subject
    found = Q(subject=subject)
    if "+" in subject:
        return found
    if subject.startswith("user:"):
        return found | Q(user=subjects.user_id(subject))
    if not subject.startswith("ip:"):
        return found | Q(digest__in=[name for name in target if name])
    network = parse_network(subject[3:])
    if network.num_addresses == 1:
        return found | Q(ip=subject[3:])
    # Addresses are text, so a network is the texts that its addresses start with.
    group, width, mark = (8, 4, ".") if network.version == 4 else (16, 8, ":")
    whole = min(-(-network.prefixlen // group), width)
    if whole * group - network.prefixlen > 8:
        whole -= 1  # too many to list, so the search is a little wider
    for part in network.subnets(new_prefix=max(whole * group, network.prefixlen)):
        words = part.network_address.exploded.split(mark)[:whole]
        start = mark.join(word.lstrip("0") or "0" for word in words)
        if whole == width:
            found |= Q(ip=str(part.network_address))
            continue
        found |= Q(ip__startswith=start + mark if start else "")
        if network.version == 6 and "0" in start.split(mark):  # zeros may be written as ::
            found |= Q(ip__startswith=str(part.network_address).rstrip(":") + ":")
    return found


def search(text: str) -> Q:
    """Whatever the text could be: an address, a user, a key's value, a subject or a policy."""
    text = text.strip().replace("\0", "")
    found = Q(policy=text) | Q(user=text) | Q(subject=text)
    for read in targets.of_address, targets.of_key, targets.of_subject:
        with suppress(ValueError):
            found |= about(read(text))
    return found | Q(user__in=[str(user.pk) for user in targets.users(text)])


def reset(pairs: Iterable[tuple[str, str]], policy: str | None = None) -> bool:
    """Forget counters. Each pair is a subject, and counters that its denials name."""
    live = runtime.current()
    limits = []
    rates = set(
        Override.objects.live().filter(action="rate").values_list("rate", flat=True).distinct()
    )
    for known in inventory.in_force(live.loader.load()):
        if policy in (None, known.name):
            for rate in rates:
                with suppress(ValueError):
                    known.limits_for(rate, own=False)
            limits += known.known_limits()
    done, counters = True, {limit.counter for limit in limits}
    for subject, named in set(pairs):
        charges = [
            Charge(subject, replace(PROBE, counter=c)) for c in counters | set(named.split())
        ]
        for start in range(0, len(charges), 100):
            done &= live.stores.reset(charges[start : start + 100])
    return done


def reset_target(target: Target, policy: str | None = None) -> bool:
    """Reset a subject, and the longer subjects that it is part of and that were denied."""
    names = {name for name in target if name}
    rows = Denial.objects.filter(about(target), **({"policy": policy} if policy else {}))
    in_network = target.subject.startswith("ip:") and "/" in target.subject
    pairs = [(name, "") for name in names]
    for subject, counters in rows.values_list("subject", "counters").distinct():
        parts = {subject, *subject.split("+")}
        if names & parts or (in_network and any(inside(part, target.subject) for part in parts)):
            pairs.append((subject, counters))
    return reset(pairs, policy)


def inside(subject: str, network: str) -> bool:
    try:
        return parse_network(subject[3:]).network_address in parse_network(network[3:])
    except ValueError:
        return False
