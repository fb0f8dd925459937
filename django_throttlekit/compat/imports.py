"""Acting on a module when it is imported, without being the one to import it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from django_throttlekit.compat.wrapping import wrap_on_instance

Job = Callable[[ModuleType], None]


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
