"""Runs a part of this suite again, on other settings."""

import json
import os
import subprocess
import sys

from tests.support.site import ROOT

DATABASE_SIDE = [
    "tests/runtime",
    "tests/audit",
    "tests/quotas/test_ledger.py",
    "tests/admin/test_pages.py",
    "tests/test_command.py",
]


def assert_passes(arguments, **settings):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments],
        cwd=ROOT,
        env={**os.environ, "SETTINGS": json.dumps(settings)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
