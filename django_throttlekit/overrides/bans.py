"""Bans: blocks that a policy makes on whoever goes over its limit.

They gather in memory, and the background writer saves them, so that a refusal makes no query.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from django.utils.translation import gettext as _

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.errors import log_seldom
from django_throttlekit.overrides.index import BLOCK
from django_throttlekit.policies.addresses import Addressing
from django_throttlekit.runtime import config_reader
from django_throttlekit.runtime.database import session, writing
from django_throttlekit.runtime.edit_lock import edit_lock

MAX_BANS = 10_000  # live at once. Past it, policies only refuse
MAX_WAITING = 500  # in one worker. A subject that finds no room is banned at its next request
PRUNE = 60.0  # seconds between deletions of the bans that have ended


class Ban(NamedTuple):
    policy: str
    ends: int


class Bans:
    name = "Bans"

    def __init__(self, announce: Callable[[Iterable[str]], None]) -> None:
        """`announce` tells the workers which pages of overrides have changed."""
        self._announce = announce
        self._waiting: dict[str, Ban] = {}  # by subject
        self._lock = threading.Lock()

    def add(self, subject: str, ban: Ban) -> None:
        with self._lock:
            if len(self._waiting) < MAX_WAITING:
                self._waiting.setdefault(subject, ban)

    @property
    def pending(self) -> bool:
        return bool(self._waiting)

    def flush(self) -> None:
        with self._lock:
            batch = dict(self._waiting)
        if not batch:
            return
        if pages := _save(batch):
            self._announce(pages)
        with self._lock:
            self._waiting = {s: ban for s, ban in self._waiting.items() if s not in batch}


def _save(batch: dict[str, Ban]) -> set[str]:
    """Save the bans that are new, as far as there is room. Gives the pages that hold them."""
    with writing("Override") as overrides, edit_lock():
        live = overrides.live().filter(banned_by__gt="")
        theirs = live.filter(subject__in=batch)
        new = sorted(batch.keys() - theirs.values_list("subject", flat=True))
        if len(new) > (room := max(MAX_BANS - live.count(), 0)):
            log_seldom(
                "bans", "%d bans are in force, so policies only refuse.", MAX_BANS, every=600
            )
        overrides.bulk_create(_row(overrides.model, each, batch[each]) for each in new[:room])
        return set(map(config_reader.page_of, theirs.values_list("pk", flat=True)))


def _row(model: Any, subject: str, ban: Ban) -> Any:
    note, ends = _("Banned by the policy “%s”.") % ban.policy, moment(ban.ends)
    return model(action=BLOCK, subject=subject, expires_at=ends, banned_by=ban.policy, note=note)


def prune() -> bool:
    """Delete some of the bans that have ended. True if more are left."""
    with session("Override") as overrides:
        ended = overrides.filter(banned_by__gt="", expires_at__lte=moment(clock.now()))
        found = list(ended.values_list("pk", flat=True)[:MAX_WAITING])
    if found:
        with writing("Override"):
            ended.filter(pk__in=found).delete()
    return len(found) == MAX_WAITING


def block_subject(addressing: Addressing, subject: str) -> str:
    """The subject for a block. Only a single client can be blocked in one tenant and no other."""
    plain = subject.partition("+tenant:")[0]
    is_network = plain.startswith("ip:") and "/" in plain and "+" not in plain
    is_one_client = ":" in plain[3:] and plain.endswith(f"/{addressing.ipv6_prefix}")
    return plain if is_network and not is_one_client else subject
