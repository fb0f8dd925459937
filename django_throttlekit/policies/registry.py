"""The policies that exist in code, for as long as something uses them."""

import weakref
from typing import Generic, TypeVar

from django_throttlekit.core.forks import ForkSafeLock

T = TypeVar("T")


class Registry(Generic[T]):
    def __init__(self) -> None:
        self._by_name: dict[str, weakref.WeakSet[T]] = {}
        self._sweep_at = 1024
        self._lock = ForkSafeLock()

    def add(self, name: str, policy: T) -> None:
        with self._lock:
            if len(self._by_name) >= self._sweep_at:
                self._by_name = {name: same for name, same in self._by_name.items() if same}
                self._sweep_at = max(1024, 2 * len(self._by_name))
            self._by_name.setdefault(name, weakref.WeakSet()).add(policy)

    def clear(self) -> None:
        with self._lock:
            self._by_name = {}

    def named(self, name: str) -> list[T]:
        with self._lock:
            return sorted(self._by_name.get(name, ()), key=repr)

    def all(self) -> list[T]:
        with self._lock:
            return [policy for name in list(self._by_name) for policy in self.named(name)]
