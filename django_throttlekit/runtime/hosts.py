"""Notices hosts that serve one project from stores of their own, and so each count alone."""

import socket
from contextlib import suppress
from datetime import timedelta
from itertools import combinations

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.types import Op
from django_throttlekit.runtime.database import session, writing
from django_throttlekit.stores.base import BIRTH, Busy, Store, StoreError

FIRST, EVERY = 60.0, 300.0  # seconds before a worker's first trace, and between traces
OVERLAP = timedelta(minutes=15)  # longer than an old and a new container run together in a deploy
RECENT = timedelta(hours=1)


def trace(store: Store) -> None:
    """Note in the database that this host's store is in use."""
    if store.reach != "host":
        return
    with suppress(StoreError, Busy):  # an outage has its own report
        # Not by the host's name: containers that share a volume share a store.
        [reading] = store.run(Op.HIT, BIRTH)[1]
        now = moment(clock.now())
        seen = {"name": socket.gethostname()[:255], "last_at": now}
        with writing("Host") as hosts:
            hosts.update_or_create(
                store=reading.reset, defaults=seen, create_defaults={**seen, "first_at": now}
            )
            hosts.filter(last_at__lt=now - timedelta(days=7)).delete()


def counting_alone() -> list[str]:
    """The names of the hosts that have lately served side by side, each from its own store."""
    with session("Host") as hosts:
        recent = list(
            hosts.filter(last_at__gte=moment(clock.now()) - RECENT).order_by("-last_at")[:100]
        )
    apart = {
        host
        for pair in combinations(recent, 2)
        if min(h.last_at for h in pair) - max(h.first_at for h in pair) >= OVERLAP
        for host in pair
    }
    return sorted(host.name for host in apart)
