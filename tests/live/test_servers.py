"""The ways of running Django that fork, patch or pause it, with the real servers."""

import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from django_throttlekit import Policy, limiter
from django_throttlekit.models import Denial
from django_throttlekit.runtime import loader
from tests.live.test_exact import caches
from tests.support.mariadb import mariadb  # noqa: F401
from tests.support.servers import Redis, free_port, wait_for
from tests.support.site import Site

LIMITS = {
    "POLICIES": {
        "site": {"rate": "100/h", "paths": ["/ok/"]},
        "none": {"rate": "0/h", "paths": ["/async/"]},
    }
}
DENIED = "SELECT sum(count) FROM django_throttlekit_denial"


class Uwsgi(Site):
    stop_signal = signal.SIGINT

    def command(self):
        program = Path(sys.executable).with_name("uwsgi")
        return [
            *(program, "--http-socket", f"127.0.0.1:{self.port}", "--home", sys.prefix),
            *("--module", "tests.project.warmed", "--need-app", "--disable-logging"),
            *("--workers", str(self.workers), *self.arguments),
        ]

    def ready(self):
        assert self.process.poll() is None, self.log()
        return self.log().count("spawned uWSGI worker") >= self.workers


class Gevent(Site):
    def command(self):
        command = [*super().command(), "--threads", "1", "-k", "gevent", "--preload"]
        return [self.module if word == "tests.project.wsgi" else word for word in command]

    module = "tests.project.wsgi"


class GeventPatchedFirst(Gevent):
    module = "patched"

    def command(self):
        (self.dir / "patched.py").write_text(
            "import gevent.monkey; gevent.monkey.patch_all()\n"
            "from tests.project.warmed import application\n"
        )
        return super().command()


@pytest.mark.parametrize(
    ("server", "arguments", "on_redis"),
    [
        (Uwsgi, ["--master"], True),
        (Uwsgi, ["--threads", "4"], False),
        (Gevent, [], True),
        (GeventPatchedFirst, [], False),
    ],
    ids=["uwsgi", "uwsgi with no master", "gevent", "gevent patched first"],
)
def test_workers_are_exact_audit_and_obey_a_block(redis_server, server, arguments, on_redis):
    cache = {"CACHES": {"default": redis_server.cache()}} if on_redis else {}
    limits = {**LIMITS, "STORE_TIMEOUT": 5}
    with server(workers=3, arguments=arguments, THROTTLEKIT=limits, **cache) as site:
        assert site.flood("/ok/", 300, threads=48, ip="203.0.113.1") == {200: 100, 429: 200}
        wait_for(lambda: site.query(DENIED) == [(200,)])
        site.manage("throttlekit", "block", "--ip", "203.0.113.2")
        time.sleep(loader.FRESH)
        assert site.flood("/ok/", 48, ip="203.0.113.2") == {403: 48}
        assert "Traceback" not in site.log()


@pytest.mark.parametrize("store", ["embedded", "django-redis", "pymemcache", "down"])
def test_a_warm_up_leaves_no_thread_for_uwsgis_fork_to_catch(request, store):
    nowhere = f"redis://127.0.0.1:{free_port()}"
    down = {
        "CACHES": {"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": nowhere}}
    }
    limits = {"POLICIES": {"site": {"rate": "9/h, 99/month", "paths": ["/ok/"]}}}
    with Uwsgi(
        arguments=["--master"],
        THROTTLEKIT=limits,
        **(down if store == "down" else caches(store, request)),
    ) as site:
        assert "warm-up: 200 OK\nthreads: ['MainThread']" in site.log()
        assert site.flood("/ok/", 8, ip="203.0.113.1") == {200: 8}


def test_an_idle_or_frozen_worker_is_silent_and_its_next_request_obeys_a_change(postgres):
    database = postgres.database()
    sessions = f"SELECT sessions FROM pg_stat_database WHERE datname = '{database['NAME']}'"
    with (
        Redis() as redis,
        Site(
            workers=1,
            THROTTLEKIT=LIMITS,
            DATABASES={"default": database},
            CACHES={"default": redis.cache()},
        ) as site,
    ):
        assert site.request("/ok/", "203.0.113.1").status == 200
        with site.frozen():
            site.manage("throttlekit", "block", "--ip", "203.0.113.1")
            time.sleep(loader.FRESH)
        assert site.request("/ok/", "203.0.113.1").status == 403

        def calls():
            counts = redis.call("INFO", "commandstats")
            ours = {k: v["calls"] for k, v in counts.items() if k.startswith("cmdstat_eval")}
            return ours, postgres.query(sessions)

        # Its totals are the last thing that it has to write.
        written = "SELECT sum(requests) FROM django_throttlekit_policytotal"
        time.sleep(loader.IDLE + 1)
        wait_for(lambda: postgres.query(written, database["NAME"])[0][0], 5)
        connected = f"SELECT 1 FROM pg_stat_activity WHERE datname = '{database['NAME']}'"
        wait_for(lambda: not postgres.query(connected))
        before = calls()
        time.sleep(3 * loader.POLL)
        assert calls() == before
        site.manage("throttlekit", "block", "--ip", "203.0.113.2")
        assert site.flood("/ok/", 4, ip="203.0.113.2") == {403: 4}


def test_where_threads_pause_a_denial_is_written_before_its_answer(production, monkeypatch, client):

    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "site")
    monkeypatch.setattr("django_throttlekit.runtime.writer.INTERVAL", 600)
    monkeypatch.setattr("django_throttlekit.runtime.writer.URGENT", 20)
    for count in 1, 2:
        limiter.hit(Policy("none", "0/h"), f"visitor {count}")
        assert Denial.objects.count() == count


@pytest.mark.parametrize("vendor", ["postgres", "mariadb"])
def test_a_locked_audit_table_costs_a_host_one_connection_and_loses_nothing(request, vendor):
    server = request.getfixturevalue(vendor)
    database = server.database()
    name = database["NAME"]
    lock, waiting = {
        "postgres": (
            "BEGIN; LOCK django_throttlekit_denial",
            f"SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database "
            f"WHERE datname = '{name}' AND NOT granted",
        ),
        "mariadb": (
            "LOCK TABLES django_throttlekit_denial WRITE",
            f"SELECT count(*) FROM information_schema.processlist "
            f"WHERE db = '{name}' AND state LIKE '%lock%'",
        ),
    }[vendor]
    with Site(workers=3, THROTTLEKIT=LIMITS, DATABASES={"default": database}) as site:
        with closing(server.connect(name)) as dump:
            dump.cursor().execute(lock)
            assert site.flood("/async/", 90) == {429: 90}
            seen = set()
            wait_for(
                lambda: seen.add(server.query(waiting)[0][0]) or "Denials cannot be" in site.log()
            )
        assert max(seen) == 1
        wait_for(lambda: server.query(DENIED, name) == [(90,)])
        server.query(
            "INSERT INTO django_throttlekit_override (action, subject, alias, policy, rate, note, "
            "created_at) VALUES ('block', 'ip:203.0.113.9', '', '', '', '', now())",
            name,
        )
        changed = site.shell(
            "from django_throttlekit.runtime.lifetime import current_runtime\n"
            "load = current_runtime().loader.load; first = load(); same = load() is first\n"
            "Override.objects.update(action='allow')\n"
            "print(same, first.overrides.blocks_everywhere, load().overrides.blocks_everywhere)"
        )
        assert changed == "True True False"
