"""Tools for a project's own tests. The pytest plugin is built from these."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import datetime
from functools import wraps
from typing import Any, ParamSpec

from django.test.runner import DiscoverRunner
from django.test.utils import TestContextDecorator

from django_throttlekit.core import clock
from django_throttlekit.core.clock import ManualClock
from django_throttlekit.runtime import isolation, testparts

__all__ = ["ManualClock", "TestRunner", "isolated", "limits_off", "manual_clock"]

P = ParamSpec("P")


class _Scope(TestContextDecorator):
    """Like `override_settings`: a context manager, and a decorator of tests and test classes."""

    def __init__(self, manager: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._manager = manager
        self._entered: list[AbstractContextManager[Any]] = []

    def enable(self) -> Any:
        self._entered.append(self._manager())
        return self._entered[-1].__enter__()

    def __enter__(self) -> Any:
        return self.enable()

    def disable(self) -> None:
        self._entered.pop().__exit__(None, None, None)


def _scope(function: Callable[P, Iterator[Any]]) -> Callable[P, _Scope]:
    @wraps(function)
    def build(*args: P.args, **kwargs: P.kwargs) -> _Scope:
        return _Scope(lambda: contextmanager(function)(*args, **kwargs))

    return build


@_scope
def manual_clock(start: float | datetime | None = None) -> Iterator[ManualClock]:
    """Stop time for every store, at `start` (epoch seconds) or now, and yield the clock."""
    previous, clock.manual = clock.manual, ManualClock(time.time() if start is None else start)
    try:
        yield clock.manual
    finally:
        clock.manual = previous


@_scope
def limits_off() -> Iterator[None]:
    """Apply no limit at all."""
    with isolation.within(replace(testparts.scope, limits_off=True)):
        yield


@_scope
def isolated() -> Iterator[None]:
    """Count under a key prefix of its own, and afterwards delete those counters and no others."""
    with isolation.isolated():
        yield


class TestRunner(DiscoverRunner):
    """Django's own runner, for settings that name it. Tests are isolated under any runner."""

    __test__ = False
