"""The test project under gunicorn or uvicorn."""

import http.client
import json
import os
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tests.support.environment import python_path
from tests.support.servers import Server, wait_for

ROOT = Path(__file__).resolve().parents[2]
SHAPE_THE_TABLES = "INSTALLED_APPS", "AUTH_USER_MODEL", "UUID_USERS", "DATABASE_ROUTERS"
_migrated = {}  # the bytes of a new SQLite database, for each set of tables


class Site(Server):
    """`settings` replace the project's. A client's address is sent as X-Forwarded-For."""

    stop_signal = signal.SIGTERM
    package, manage_py = "tests.project", ["-m", "django"]

    def __init__(self, server="gunicorn", workers=4, arguments=(), migrate=True, **settings):
        super().__init__()
        self.server, self.workers, self.arguments = server, workers, arguments
        ours = {"STATE_DIR": str(self.dir / "state"), "TRUSTED_PROXIES": 1}
        self.settings = {
            "DATABASES": {
                "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": str(self.dir / "db")}
            },
            **settings,
            "THROTTLEKIT": {**ours, **settings.get("THROTTLEKIT", {})},
        }
        self._unmigrated = migrate

    def environment(self):
        return {
            "DJANGO_SETTINGS_MODULE": "tests.project.settings",
            "SETTINGS": json.dumps(self.settings),
            "PYTHONPATH": python_path(ROOT),
        }

    def options(self):
        return {"env": {**os.environ, **self.environment()}}

    def start(self):
        if self._unmigrated:
            self.migrate()
        super().start()

    def migrate(self):
        """Run `migrate`, or copy the SQLite file that it made for a site with the same tables."""
        file, environment = self.dir / "db", self.environment()
        shaping = [self.settings.get(name) for name in SHAPE_THE_TABLES]
        tables = repr([environment["PYTHONPATH"], *shaping])
        if self.settings["DATABASES"]["default"]["NAME"] != str(file) or file.exists():
            self.manage("migrate")
        elif tables in _migrated:
            file.write_bytes(_migrated[tables])
        else:
            self.manage("migrate")
            _migrated[tables] = file.read_bytes()
        self._unmigrated = False

    def command(self):
        if self.server == "uvicorn":
            own = [
                "--port",
                str(self.port),
                "--no-proxy-headers",
                "--no-access-log",
                f"{self.package}.asgi:application",
            ]
        else:
            own = [
                "--bind",
                f"127.0.0.1:{self.port}",
                "--threads",
                "4",
                "--no-control-socket",
                "--config",
                str(ROOT / "tests/support/gunicorn_hooks.py"),
                f"{self.package}.wsgi",
            ]
        return [
            sys.executable,
            "-m",
            self.server,
            "--workers",
            str(self.workers),
            *own,
            *self.arguments,
        ]

    def ready(self):
        # Every worker: gunicorn loses a stop signal that comes before one has set its handlers.
        return super().ready() and self.log().count("startup complete") >= self.workers

    def manage(self, *arguments, check=True, **options):
        command = [sys.executable, *self.manage_py, *arguments]
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=self.dir, **self.options(), **options
        )
        assert not (check and done.returncode), done.stderr
        return done

    def shell(self, code):
        imports = "from django_throttlekit.models import *\n"
        return self.manage("shell", "--no-imports", "-c", imports + code).stdout.strip()

    def query(self, sql):
        with closing(sqlite3.connect(self.dir / "db")) as db:
            return db.execute(sql).fetchall()

    def request(self, path, ip=None, method="GET", body=None, headers=None):
        headers = {**({"X-Forwarded-For": ip} if ip else {}), **(headers or {})}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            response.body = response.read()
        return response

    def flood(self, path, count, threads=16, **options):
        """How many of `count` concurrent requests got each status."""
        with ThreadPoolExecutor(threads) as pool:
            return Counter(pool.map(lambda _: self.request(path, **options).status, range(count)))

    def everywhere(self, path, status, seconds, **options):
        """Wait until every worker answers with `status`."""
        seen = set()

        def agreed():
            with ThreadPoolExecutor(8) as pool:
                for response in pool.map(lambda _: self.request(path, **options), range(16)):
                    if response.status == status:
                        seen.add(response.headers["X-Worker"])
            return len(seen) == self.workers

        wait_for(agreed, seconds)


class Example(Site):
    package, manage_py = "config", [str(ROOT / "example_project/manage.py")]

    def __init__(self, *args, env=None, **options):
        super().__init__(*args, **options)
        self._env = env or {}

    def environment(self):
        return {
            "DJANGO_SETTINGS_MODULE": "tests.project.example",
            "PYTHONPATH": python_path(ROOT / "example_project", ROOT),
            "DATABASE_FILE": str(self.dir / "db"),
            "XDG_STATE_HOME": str(self.dir),
            **self._env,
        }

    def ready(self):
        return super().ready() and self.request("/healthz").status == 200
