"""Tools for a project's own tests. The pytest plugin is built from these."""

import time
import unittest
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any

from django.test.runner import DiscoverRunner, ParallelTestSuite, RemoteTestResult, RemoteTestRunner

from django_throttlekit import runtime
from django_throttlekit.core import clock
from django_throttlekit.core.clock import ManualClock
from django_throttlekit.stores.selection import memories

__all__ = ["ManualClock", "TestRunner", "isolated", "limits_off", "manual_clock"]


@contextmanager
def manual_clock(start: float | datetime | None = None) -> Iterator[ManualClock]:
    """Stop time for every store, at `start` (epoch seconds) or now, and yield the clock."""
    seconds = start.timestamp() if isinstance(start, datetime) else start
    previous, clock.manual = clock.manual, ManualClock(time.time() if seconds is None else seconds)
    try:
        yield clock.manual
    finally:
        clock.manual = previous


@contextmanager
def limits_off() -> Iterator[None]:
    """Apply no limit at all."""
    previous, runtime.switched_off = runtime.switched_off, True
    runtime.discard()
    try:
        yield
    finally:
        runtime.switched_off = previous
        runtime.discard()


@contextmanager
def isolated() -> Iterator[None]:
    """Count under a key prefix of its own, and afterwards delete those counters and no others."""
    runtime.discard()
    outer = runtime.namespace, runtime.retired
    runtime.namespace, runtime.retired = f"test-{uuid.uuid4().hex[:12]}", []
    try:
        yield
    finally:
        runtime.discard()
        for stores in runtime.retired:
            stores.forget_touched()
        memories.pop(runtime.namespace, None)
        runtime.namespace, runtime.retired = outer


class _Isolating(unittest.TestResult):
    _isolation: ExitStack | None = None

    def startTest(self, test: unittest.TestCase) -> None:
        self._isolation = ExitStack()
        self._isolation.enter_context(isolated())
        super().startTest(test)

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        if isolation := vars(self).pop("_isolation", None):
            isolation.close()


class _RemoteResult(_Isolating, RemoteTestResult):
    pass


class _RemoteRunner(RemoteTestRunner):
    resultclass = _RemoteResult


class _ParallelSuite(ParallelTestSuite):
    runner_class = _RemoteRunner


class TestRunner(DiscoverRunner):
    """For `manage.py test`: gives each test counters of its own, with `--parallel` too."""

    __test__ = False
    parallel_test_suite = _ParallelSuite

    def get_resultclass(self) -> Any:
        return type(
            "Result", (_Isolating, super().get_resultclass() or unittest.TextTestResult), {}
        )
