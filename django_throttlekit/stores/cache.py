"""Counters behind Django's cache API, made atomic with `add`: one memcached, or a named backend."""

import math
import random
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.core.cache.backends.base import BaseCache
from django.core.cache.backends.memcached import BaseMemcachedCache, PyLibMCCache

from django_throttlekit.core import clock
from django_throttlekit.stores.base import Contended, StoreError
from django_throttlekit.stores.batching import PAUSE, Batch, BatchingStore, Decided
from django_throttlekit.stores.deadline import Deadline, T

# Memcached's clock ticks in seconds, so this lasts from one to two: what a killed worker costs.
_LOCK_SECONDS = 2
_SAFE_TO_WRITE = 0.9
_FEW_KEYS = 16
_TRIES = 6  # at the locks, before a batch waits again and takes in newer calls
_MAX_KEY = 250 - len(":1:")  # memcached's limit, less what Django adds besides the prefix


class CacheStore(BatchingStore):
    max_batches = 8

    def __init__(self, backend: type[BaseCache], params: dict[str, Any], timeout: float) -> None:
        self.name = backend.__name__
        self._backend: Callable[..., BaseCache] = backend
        params = {**params, "VERSION": 1}  # that is for dropping cached data, which a quota is not
        self._params = {"counters": params, "locks": params}  # by the purpose of a client
        memcached = issubclass(backend, BaseMemcachedCache)
        if memcached:
            self.name, self.max_bytes = "memcached", 1024 * 1024 - 1024
            options = partial(_memcached_options, backend, params.get("OPTIONS") or {}, timeout)
            self._params["counters"] = {**params, "OPTIONS": options(replies=True)}
            # Locks are sent with no wait for a reply and then read back, all in one round trip.
            self._params["locks"] = {**params, "OPTIONS": options(replies=False)}
        # Only pymemcache writes many keys in one round trip.
        pipelines = memcached and not issubclass(backend, PyLibMCCache)
        self._most_keys, self.max_keys = self.max_keys if pipelines else _FEW_KEYS, _FEW_KEYS
        self._own = threading.local()
        longest_key = _MAX_KEY - len(params.get("KEY_PREFIX", "").encode())
        super().__init__(timeout, "tk:", longest_key)

    def diagnose(self) -> list[str]:
        try:
            if self._executor.run(self._add_excludes):
                return []
        except Exception as error:  # a backend can raise anything
            return [f"{self.name} cannot be reached: {error!r}"]
        return [f"{self.name} does not keep the first value that is added, so it cannot lock."]

    def _add_excludes(self) -> bool:
        cache, key = self._client("counters"), f"tk:{uuid.uuid4().hex}"
        added = [cache.add(key, value, 10) for value in (b"first", b"second")]
        return added == [True, False] and cache.get(key) == b"first"

    def _attempt(self, batch: Batch) -> Decided:
        try:
            found = self._read(batch)
            decided = batch.decide(found)
            if decided.changes:
                return self._under_locks(batch)
            # A denial takes no lock, so a flood cannot keep others waiting.
            if not any(found.values()):
                self._check_alive(batch.deadline)
            return decided
        except Contended:
            raise
        except Exception as error:  # a backend can raise anything
            self._disconnect()
            raise StoreError(repr(error)) from error

    def _read(self, batch: Batch) -> dict[str, Any]:
        return self._ask("counters", batch.deadline, lambda cache: cache.get_many(batch.keys))

    def _under_locks(self, batch: Batch) -> Decided:
        deadline, token = batch.deadline, uuid.uuid4().bytes
        locks = [self._shortened(f"{key}:lock") for key in batch.keys]
        for _ in range(_TRIES):
            started = time.monotonic()
            owners = self._ask("locks", deadline, partial(_acquire, locks, token, deadline))
            if held := [lock for lock in locks if owners.get(lock) == token]:
                break
            if not any(owners.values()):
                self._check_alive(deadline)
            deadline.renew(PAUSE)
            time.sleep(random.uniform(0, PAUSE))
        try:
            if held != locks:
                raise Contended([owners.get(lock) for lock in locks if lock not in held])
            # A lock is read with the counters, to tell a failed read from counters that are new.
            found = self._ask("counters", deadline, lambda c: c.get_many([*batch.keys, locks[0]]))
            decided = batch.decide(found)
            if found.get(locks[0]) != token or time.monotonic() - started > _SAFE_TO_WRITE:
                raise Contended
            batch.in_doubt = True
            _write(decided, deadline, self._client("counters"))
            return decided
        finally:
            for lock in held:
                if time.monotonic() - started < _SAFE_TO_WRITE:  # else it may be another's by now
                    with suppress(StoreError):  # a batch that is late still frees its locks
                        deadline.renew()
                    self._client("locks").delete(lock)
            self._pace(len(locks), time.monotonic() - started)

    def _pace(self, keys: int, seconds: float) -> None:
        """Size batches to end well before their locks, with a far server or a busy worker too."""
        if seconds > _SAFE_TO_WRITE / 2:
            self.max_keys = max(keys // 2, 1)
        elif seconds < _SAFE_TO_WRITE / 4:
            self.max_keys = min(max(self.max_keys, 2 * keys), self._most_keys)

    def _check_alive(self, deadline: Deadline) -> None:
        """Some clients report a dead server as a miss or a failed add. No one has a random key."""
        key = f"tk:{uuid.uuid4().hex}"
        if not self._ask("counters", deadline, lambda cache: cache.add(key, b"", _LOCK_SECONDS)):
            raise ConnectionError("the cache refuses writes")

    def _ask(self, purpose: str, deadline: Deadline, request: Callable[[BaseCache], T]) -> T:
        """Make a request that is safe to repeat, since the server may drop idle connections."""
        cache = self._client(purpose)
        deadline.renew()
        try:
            return request(cache)
        except Exception:  # a backend can raise anything
            if deadline.is_mostly_spent:
                raise  # the server hangs: a dropped connection or a stalled worker spends less
            # A new client, because the old one may now answer for the server with misses.
            _close(vars(self._own).pop(purpose))
            cache = self._client(purpose)
            deadline.renew()
            return request(cache)

    def _client(self, purpose: str) -> BaseCache:
        """This thread's instance of the backend. Django closes its own after each request."""
        clients: dict[str, BaseCache] = vars(self._own)
        if purpose not in clients:
            params = self._params[purpose]
            clients[purpose] = self._backend(params.get("LOCATION", ""), params)
        return clients[purpose]

    def _disconnect(self) -> None:
        while clients := vars(self._own):
            _close(clients.popitem()[1])


def _close(cache: BaseCache) -> None:
    if isinstance(cache, PyLibMCCache):
        BaseMemcachedCache.close(cache)  # its own `close` keeps the connections
    cache.close()


def _acquire(
    locks: list[str], token: bytes, deadline: Deadline, cache: BaseCache
) -> dict[str, Any]:
    """Try to take each lock, and give the token that each now holds."""
    for lock in locks:
        deadline.renew()
        cache.add(lock, token, _LOCK_SECONDS)
    deadline.renew()
    return cache.get_many(locks)


def lifetime(expires: int, now: int) -> int:
    """The seconds for which the cache must keep a counter."""
    return math.ceil(max(expires - now, clock.MANUAL_TTL if clock.manual else 0) / 1000) + 1


def _write(decided: Decided, deadline: Deadline, cache: BaseCache) -> None:
    by_lifetime: dict[int, dict[str, bytes]] = defaultdict(dict)
    for key, (expires, value) in decided.changes.items():
        if value is None:
            deadline.renew()
            cache.delete(key)
        else:
            by_lifetime[lifetime(expires, decided.now)][key] = value
    for seconds, values in by_lifetime.items():
        deadline.renew()
        if cache.set_many(values, seconds):
            raise ConnectionError("the cache refused a write")


def _memcached_options(
    backend: type, options: dict[str, Any], timeout: float, *, replies: bool
) -> dict[str, Any]:
    """The cache's options, with timeouts and with no errors hidden."""
    if issubclass(backend, PyLibMCCache):
        micros = int(timeout * 1e6)
        ours = {
            "connect_timeout": micros // 1000,
            "receive_timeout": micros,
            "send_timeout": micros,
            "_poll_timeout": micros // 1000,
            "tcp_nodelay": True,
            "_noreply": not replies,
        }
        return {**options, "behaviors": {**options.get("behaviors", {}), **ours}}
    return {
        **options,
        "connect_timeout": timeout,
        "timeout": timeout,
        "no_delay": True,
        "ignore_exc": False,
        "default_noreply": not replies,
        "serde": None,  # states are bytes already, and a damaged one must not be unpickled
    }
