import sys
import zipfile
from importlib import import_module
from importlib.util import find_spec

import pytest

from django_throttlekit.compat.testrunner import when_imported


@pytest.mark.parametrize("zipped", [False, True])
def test_a_job_follows_the_import_of_its_module_and_of_no_other(monkeypatch, tmp_path, zipped):
    watched, other = f"watched_{zipped}", f"other_{zipped}"
    with zipfile.ZipFile(tmp_path / "modules.zip", "w") as archive:
        for name in watched, other:
            archive.writestr(f"{name}.py", f"NAME = {name!r}")
        archive.extractall(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "modules.zip" if zipped else tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    seen = set()
    when_imported(watched, lambda module: seen.add(module.NAME))
    assert (bool(find_spec(watched)), seen) == (True, set())
    import_module(watched)
    import_module(other)
    assert seen == {watched}
    when_imported(other, lambda module: seen.add(module.NAME))
    assert seen == {watched, other}
