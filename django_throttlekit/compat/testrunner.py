"""What Django's test machinery gives no public way to learn or to do."""

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from django.core.cache.backends.base import BaseCache

from django_throttlekit.compat.imports import when_imported
from django_throttlekit.compat.wrapping import wrap_on_class


def under_test() -> bool:
    """Whether `setup_test_environment()` has run. This private record is its only sure sign."""
    utils = sys.modules.get("django.test.utils")
    return utils is not None and "saved_data" in getattr(utils, "_TestState", object).__dict__


def around_each_test(wrapper: Callable[..., object]) -> None:
    """Call `wrapper(run, test, ...)` to run each `SimpleTestCase`, under any runner.

    Django sends no signal when tests begin, and it loads apps before `django.test`. Production
    must not load that package, so this waits until something else does.
    """

    def wrap(testcases: ModuleType) -> None:
        for method in "__call__", "debug":
            wrap_on_class(testcases.SimpleTestCase, method, wrapper)

    when_imported("django.test.testcases", wrap)


def on_clear(backend: type[BaseCache], job: Callable[[], None]) -> None:
    """Run `job` whenever a cache of this class is cleared. A cache sends no signal for that."""
    clear = backend.clear
    if getattr(clear, "job", None) is job:
        return

    @wraps(clear)
    def clearing(*args: Any, **kwargs: Any) -> None:
        job()
        clear(*args, **kwargs)

    vars(clearing)["job"] = job
    backend.clear = clearing  # type: ignore[method-assign]
