"""Where the processes that the tests start find their modules."""

import os
import sys
import venv
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")


def python_path(*folders):
    """A PYTHONPATH that has these folders ahead of the inherited ones."""
    inherited = os.environ.get("PYTHONPATH")
    return os.pathsep.join(str(folder) for folder in (*folders, inherited) if folder)


def new_venv(folder):
    """Make an empty virtual environment, and give the words of `pip install` for it.

    It takes seconds to give one a pip of its own, and to compile modules that nothing imports.
    """
    venv.create(folder, symlinks=True)
    return [sys.executable, "-m", "pip", "--python", folder, "install", "--quiet", "--no-compile"]
