import fcntl
import subprocess
import sys
from pathlib import Path

import django
import pytest

from tests.support.environment import new_venv
from tests.support.site import ROOT


@pytest.fixture(scope="session")
def programs():
    """The `bin` of an environment with the projects' packages, on this Python and this Django."""
    python, framework = ("{}.{}".format(*version) for version in (sys.version_info, django.VERSION))
    venv = ROOT / f".venv-projects-python{python}-django{framework}"
    listed = Path(__file__).with_name("requirements.txt").read_text().split()
    wanted = [f"Django=={django.__version__}", *listed]
    venv.mkdir(exist_ok=True)
    with open(venv / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one xdist worker installs, and the others wait
        stamp = venv / "installed"
        if not stamp.exists() or stamp.read_text().split() != wanted:
            subprocess.run([*new_venv(venv), *wanted], check=True)
            stamp.write_text("\n".join(wanted))
    return venv / "bin"
