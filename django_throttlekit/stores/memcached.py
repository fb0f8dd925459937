"""Several memcached servers, of which each holds its own subjects and can fail alone."""

import hashlib
import re
import time
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any

from django.core.cache.backends.base import BaseCache

from django_throttlekit.core import clock
from django_throttlekit.core.step import expiry
from django_throttlekit.core.types import Answer, Charge, Op
from django_throttlekit.stores.base import Store
from django_throttlekit.stores.batching import Batch
from django_throttlekit.stores.cache import CacheStore, lifetime
from django_throttlekit.stores.deadline import DeadlineExecutor
from django_throttlekit.stores.sharding import by_subject, run_sharded_in_store

_MAX_SOUGHT = 10_000  # keys that a worker remembers having looked for
_SEEK_PAUSE = 30.0  # seconds without looking, after a server has failed to answer


def memcached(backend: type[BaseCache], params: dict[str, Any], timeout: float) -> Store:
    location = params.get("LOCATION", "")
    addresses = re.split("[;,]", location) if isinstance(location, str) else location
    if len(addresses) > 1:
        return Servers(backend, {**params, "LOCATION": addresses}, timeout)
    return CacheStore(backend, params, timeout)


class Servers(Store):
    """The clients place each key by itself, so with them every subject would need every server."""

    name, reach, scattered, width = "memcached", "hosts", True, CacheStore.width

    def __init__(self, backend: type[BaseCache], params: dict[str, Any], timeout: float) -> None:
        addresses: list[str] = params["LOCATION"]
        self._servers = {
            address: _Server(backend, params, timeout, address) for address in addresses
        }
        self.max_bytes = min(server.max_bytes for server in self._servers.values())

    def run(self, op: Op, charges: Sequence[Charge]) -> Answer:
        if len(by_subject(charges)) > 1:
            return run_sharded_in_store(op, charges, self.run)
        return self._servers[self.node(charges[0].subject)].run(op, charges)

    def start(self, op: Op, charges: Sequence[Charge]) -> Awaitable[Answer] | None:
        if len(by_subject(charges)) > 1:
            return None
        return self._servers[self.node(charges[0].subject)].start(op, charges)

    def node(self, subject: str) -> str:
        """By rendezvous hashing, so that adding or removing a server moves only its own share."""
        return max(self._servers, key=lambda p: hashlib.sha256(f"{p} {subject}".encode()).digest())

    def probe(self, node: str) -> Answer:
        return self._servers[node or self.node("probe")].probe(node)

    def drop(self, node: str) -> None:
        self._servers[node].close()

    def diagnose(self) -> list[str]:
        return [f"{p}: {fault}" for p, each in self._servers.items() for fault in each.diagnose()]

    def close(self) -> None:
        for server in self._servers.values():
            server.close()


class _Server(CacheStore):
    """One of them. It takes over counters that lie where the client would put them, as they did in
    the first release.
    """

    def __init__(
        self, backend: type[BaseCache], params: dict[str, Any], timeout: float, address: str
    ) -> None:
        super().__init__(backend, {**params, "LOCATION": address}, timeout)
        self._params["everywhere"] = {**self._params["counters"], "LOCATION": params["LOCATION"]}
        self._sought: set[str] = set()
        self._seek_at = 0.0
        # Threads of its own, so that another server that hangs takes none of this one's.
        self._seeker = DeadlineExecutor(timeout, self._disconnect)

    def close(self) -> None:
        super().close()
        self._seeker.close()

    def _read(self, batch: Batch) -> dict[str, Any]:
        found = super()._read(batch)
        missing = [key for key in batch.keys if key not in found and key not in self._sought]
        if not missing or time.monotonic() < self._seek_at:
            return found
        if len(self._sought) > _MAX_SOUGHT:
            self._sought.clear()
        self._sought.update(missing)
        batch.deadline.renew(self._timeout)
        try:
            adopted = self._seeker.run(partial(self._adopt, missing))
        except Exception:  # of any server, so it says nothing of this one
            self._seek_at = time.monotonic() + _SEEK_PAUSE
            return found
        return super()._read(batch) if adopted else found

    def _adopt(self, keys: list[str]) -> bool:
        everywhere, here = self._client("everywhere"), self._client("counters")
        strays = everywhere.get_many(keys)
        for key, value in strays.items():
            if here.add(key, value, lifetime(expiry(value), clock.now())):
                everywhere.delete(key)
        return bool(strays)
