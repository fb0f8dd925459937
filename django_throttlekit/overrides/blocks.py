"""The blocks that a project's code makes and lifts, through `limiter.block` and `unblock`."""

from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from django.db import router, transaction

from django_throttlekit.core import clock
from django_throttlekit.core.rates import parse_duration
from django_throttlekit.errors import shown
from django_throttlekit.overrides.bans import block_subject
from django_throttlekit.overrides.index import BLOCK
from django_throttlekit.policies import subjects, tenants
from django_throttlekit.policies.addresses import is_network
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.policy import Policy
from django_throttlekit.runtime.database import UNUSABLE, model
from django_throttlekit.runtime.process import Runtime


class Target(NamedTuple):
    subject: str
    alias: str  # for a text: its subject under a `post:` key
    policy: str  # blank for all policies


def target(runtime: Runtime, value: object, policy: Policy | str | None) -> Target:
    """Whom a value stands for. Raises ValueError if a block on it could not do what is meant."""
    name = policy.name if isinstance(policy, Policy) else policy or ""
    keys = policy.keys if isinstance(policy, Policy) else ()
    if value is None:
        if not name or keys not in ((), (Key("global"),)):
            raise ValueError('Give a subject, or else a policy whose key is "global".')
        subject = subjects.GLOBAL
    else:
        parts = value if isinstance(value, list | tuple) and value else [value]
        by_key = keys if len(keys) == len(parts) else [None] * len(parts)
        subject = subjects.join(map(partial(_subject_of, runtime), parts, by_key))
    tenant = tenants.current(runtime.config.cache)
    alias = subjects.typed(value) if isinstance(value, str) and not (keys or tenant) else None
    stored = block_subject(runtime.addressing, subjects.in_tenant(subject, tenant))
    return Target(stored, alias or "", name)


def _subject_of(runtime: Runtime, value: object, key: Key | None) -> str:
    if isinstance(value, str) and is_network(value):
        raise ValueError(f"{shown(value)} is text. Pass an ipaddress object to block an address.")
    if key and key.kind == "user" and isinstance(value, int | str):
        raise ValueError("The policy counts by user. Pass the user, not their ID or name.")
    # An address is blocked by itself, even under a policy that counts by its network.
    find = key.subject_of if key and key.kind not in ("ip", "global") else subjects.of_value
    if not (subject := find(value, runtime.addressing)):
        raise ValueError(f"{shown(value)} stands for nobody, and so cannot be blocked.")
    return subject


def add(runtime: Runtime, whom: Target, duration: object, note: str) -> None:
    """Save a block. It replaces the earlier ones like it that it outlasts."""
    if duration in (0, "0", timedelta(0)):  # as from a partner's `Retry-After: 0`
        return
    end, rows = _end_of(duration), model("Override").objects
    alike = rows.filter(action=BLOCK, banned_by="", note=str(note), **whom._asdict())
    with transaction.atomic(router.db_for_write(rows.model)):
        (alike if end is None else alike.filter(expires_at__lte=end)).delete()
        rows.create(action=BLOCK, expires_at=end, note=str(note), **whom._asdict())
    _obey_on_commit(runtime)


def lift(runtime: Runtime, whom: Target) -> bool:
    named = filter(None, [whom.subject, whom.alias])
    rows = model("Override").objects.live().filter(subject__in=[*named], action=BLOCK)
    lifted, _by_model = (rows.filter(policy=whom.policy) if whom.policy else rows).delete()
    _obey_on_commit(runtime)
    return bool(lifted)


def _end_of(duration: object) -> datetime | None:
    if isinstance(duration, str) and duration.strip().lower() == "forever":
        return None
    try:
        given = timedelta(seconds=duration) if isinstance(duration, float) else duration
        length = parse_duration(given)
    except (ValueError, OverflowError) as error:
        reason = f'{error} For a block with no end, write "forever".'
        raise ValueError(f"duration = {shown(duration)}: {reason}") from None
    return clock.moment(clock.now() + length)


def _obey_on_commit(runtime: Runtime) -> None:
    """This worker reads the change at once. The others read it at their next poll."""

    def load() -> None:
        with suppress(*UNUSABLE):
            runtime.loader.load(thorough=False)

    transaction.on_commit(load, router.db_for_write(model("Override")))
