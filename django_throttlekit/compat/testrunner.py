"""What Django's test machinery gives no public way to learn or to do."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from django_throttlekit.compat.wrapping import wrap_on_class, wrap_on_instance

Job = Callable[[ModuleType], None]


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


def when_imported(name: str, job: Job) -> None:
    """Call `job(module)` now if the module is loaded, and else as soon as it is."""
    if module := sys.modules.get(name):
        job(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, job))


class _Watcher:
    """A finder that leaves the finding to the others, and follows the loading of one module."""

    def __init__(self, name: str, job: Job) -> None:
        self._name, self._job = name, job

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                wrap_on_instance(spec.loader, "exec_module", self._load)
                return spec
        return None

    def _load(self, execute: Job, module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._name:  # a zip file's modules share one loader
            self._job(module)
