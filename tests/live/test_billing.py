"""Four workers go through every kind of trouble, while the test counts what they have served."""

import http.client
import os
import signal
import sqlite3
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from tests.support.servers import Postgres, Redis, wait_for
from tests.support.site import Site

QUOTA, ADA, BEN = 1_000_000, "192.0.2.1", "192.0.2.2"
TABLE = "django_throttlekit_quotausage"
POLICIES = {"month": {"rate": f"{QUOTA}/month", "paths": ["/async/"]}}
# A worker with threads drops the connections that it has accepted when it is recycled.
RECYCLING = ["--preload", "--threads", "1", "--max-requests", "120", "--max-requests-jitter", "80"]


class OnSQLite:
    settings = {}

    def query(self, site, sql):
        return site.query(sql)

    @contextmanager
    def down(self, site):
        with closing(sqlite3.connect(site.dir / "db", timeout=20)) as db:
            db.execute("BEGIN EXCLUSIVE")
            yield

    @contextmanager
    def row_locked(self, site):
        """SQLite locks no row. An open read keeps every write out."""
        with closing(sqlite3.connect(site.dir / "db", timeout=20)) as db:
            db.execute("BEGIN")
            db.execute(f"SELECT * FROM {TABLE}").fetchall()
            yield False


class OnPostgres:
    def __init__(self, server):
        self.server, database = server, server.database()
        self.settings, self.name = {"DATABASES": {"default": database}}, database["NAME"]

    def query(self, site, sql):
        return self.server.query(sql, self.name)

    def down(self, site):
        return self.server.stopped()

    @contextmanager
    def row_locked(self, site):
        with self.server.connect(self.name) as db, db.transaction():
            db.execute(f"SELECT * FROM {TABLE} WHERE subject = 'ip:{ADA}' FOR UPDATE")
            yield True


@contextmanager
def traffic(site, served):
    done = threading.Event()

    def send(ip):
        while not done.wait(0.02):
            with suppress(OSError, http.client.HTTPException):  # its worker was killed
                served[ip] += site.request("/async/", ip).status == 200

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(send, ip) for ip in (ADA, BEN)]
        try:
            yield
        finally:
            done.set()
    for client in clients:
        client.result()


@pytest.mark.parametrize("vendor", ["sqlite", "postgres"])
def test_the_bill_is_what_was_served_and_with_workers_killed_never_more(vendor):
    with ExitStack() as stack:
        db = OnSQLite() if vendor == "sqlite" else OnPostgres(stack.enter_context(Postgres()))
        redis, served = stack.enter_context(Redis()), Counter()
        settings = {"CACHES": {"default": redis.cache()}, "THROTTLEKIT": {"POLICIES": POLICIES}}
        site = stack.enter_context(Site(arguments=RECYCLING, **settings, **db.settings))

        def billed():
            rows = db.query(site, f"SELECT subject, used FROM {TABLE}")
            return Counter({subject.removeprefix("ip:"): used for subject, used in rows})

        def serve(count=40):
            goal = served.total() + count
            wait_for(lambda: served.total() >= goal, 60)

        def reload():
            old = site.pids()[1:]
            site.process.send_signal(signal.SIGHUP)
            wait_for(lambda: all(f"exiting (pid: {pid})" in site.log() for pid in old))
            serve()

        def kill_workers():
            for pid in site.pids()[1:]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

        def ask_for_free():
            """Workers tidy up only while they have requests."""
            return site.request("/async/?status=429", ADA)

        with traffic(site, served):
            serve()
            wait_for(lambda: len(billed()) == 2)
            redis.call("SAVE")
            with db.row_locked(site) as others_go_on:
                reload()
                if others_go_on:
                    so_far = served[BEN]
                    wait_for(lambda: billed()[BEN] >= so_far)
            redis.stop()
            serve()
            redis.start()  # from its snapshot
            serve()
            redis.call("FLUSHALL")
            serve()
            with db.down(site):
                serve()
                stopping = set(site.pids()[1:])
                reload()
                # As a deploy does to a worker that takes too long. It has saved its batches.
                for pid in stopping & set(site.pids()):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            serve(100)
        wait_for(lambda: ask_for_free() and billed() == served, 30)
        wait_for(
            lambda: int(ask_for_free().headers["X-RateLimit-Remaining"]) <= QUOTA - served[ADA]
        )

        before = served.copy()
        with traffic(site, served):
            for _ in range(2):
                serve()
                kill_workers()
            serve()
        site.stop()
        assert before < billed() <= served
        assert not list((site.dir / "state").glob("unbilled-*"))
