"""Parts that many sites never use, and so are imported and built on first use."""

from collections.abc import Callable
from typing import Generic, TypeVar

from django_throttlekit.core.forks import ForkSafeLock

T = TypeVar("T")


class Lazy(Generic[T]):
    """Builds its value once, however many threads ask."""

    def __init__(self, build: Callable[[], T]) -> None:
        self.built: T | None = None
        self.lock = ForkSafeLock()  # held while the value is built
        self._build = build

    def get(self) -> T:
        if self.built is None:
            with self.lock:
                if self.built is None:
                    self.built = self._build()
        return self.built
