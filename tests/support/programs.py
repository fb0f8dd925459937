"""The programs that the tests start. dev.py reads this before any library is installed."""

import glob
import os
import shutil

PACKAGES = {
    "curl": "curl",  # program: Debian's package
    "redis-server": "redis-server",
    "memcached": "memcached",
    "initdb": "postgresql",
    "mariadbd": "mariadb-server",
    "mariadb_config": "libmariadb-dev",  # to build mysqlclient
    "pkg-config": "pkg-config",  # to build mysqlclient
    "nutcracker": "nutcracker",
    "chromium": "chromium",
    "nginx": "nginx-light",
    "openssl": "openssl",
    "msgfmt": "gettext",
    "git": "git",
}
BROWSERS = ["chromium-headless-shell", "google-chrome", "chromium"]  # the quickest first


def find(program):
    places = [os.environ["PATH"], "/usr/sbin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"))]
    names = BROWSERS if program == "chromium" else [program]
    return next(filter(None, (shutil.which(n, path=os.pathsep.join(places)) for n in names)), None)


def need(program):
    if path := find(program):
        return path
    import pytest

    missing = pytest.fail if os.environ.get("CI") else pytest.skip
    return missing(f"{program} is missing. Install {PACKAGES.get(program, program)}.")
