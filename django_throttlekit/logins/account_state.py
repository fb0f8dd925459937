"""What the store remembers of an account, beside its failures: a few marks.

A mark is a counter of how often something has happened, which also tells when it last did.
"""

from collections.abc import Sequence
from typing import NamedTuple

from django_throttlekit.core.rates import DAY
from django_throttlekit.core.types import CEILING, Algorithm, Charge, Limit, Op
from django_throttlekit.logins.policies import ACCOUNT
from django_throttlekit.policies.addresses import ClientAddress
from django_throttlekit.policies.limits import fingerprint
from django_throttlekit.runtime.process import Runtime

BROWSER_AGE, ADDRESS_AGE = 90 * DAY, 30 * DAY  # how long each stays known


class Mark(NamedTuple):
    at: int = 0
    times: int = 0  # 0 if it is not set


def _kind(age: int, *name: object) -> Limit:
    return Limit(
        algorithm=Algorithm.MARK,
        quota=CEILING,
        window=age,
        capacity=CEILING,
        counter=fingerprint("login", *name),
        policy=ACCOUNT,
        on_store_error="local",
    )


# Its count is part of each client's subject under `login:client`, so setting it clears them all.
FREED = _kind(BROWSER_AGE, "freed")
# Set when the password or the owner changes. Whoever signed in before that is a stranger again.
FORGOTTEN = _kind(BROWSER_AGE, "forgotten")


def signed_in_at(client: ClientAddress) -> Limit:
    """The kind of mark that a login leaves for its address."""
    return _kind(ADDRESS_AGE, "signed in", client.subject, client.shared)


def read(runtime: Runtime, wanted: Sequence[tuple[str, Limit]]) -> tuple[int, list[Mark]]:
    """The store's time, and a mark for each subject and kind."""
    result = runtime.stores.run(Op.LOOK, [Charge(subject, kind, 0) for subject, kind in wanted])
    found = {
        charge.limit: Mark(reading.reset - charge.limit.window, reading.used)
        for charge, reading in zip(result.charges, result.readings, strict=True)
        if reading.used
    }
    return result.now, [found.get(kind, Mark()) for _subject, kind in wanted]


def put(runtime: Runtime, subject: str, kind: Limit) -> bool:
    """Set a mark. False if the store could not be reached, and is owed the mark."""
    source = runtime.stores.run(Op.FORCE, [Charge(subject, kind)]).source
    return bool(source and not source.degraded)
