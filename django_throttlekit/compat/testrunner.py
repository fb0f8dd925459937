"""What Django's test machinery gives no public way to learn or to do."""

import sys
from collections.abc import Callable
from types import ModuleType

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
