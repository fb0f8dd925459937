"""Stored policies and the audit, with real workers."""

import json
import time

import pytest

from tests.live.test_exact import caches
from tests.support.servers import free_port, wait_for
from tests.support.site import Site
from tests.support.suites import DATABASE_SIDE, assert_passes

NONE = {
    "POLICIES": {
        "none": {"rate": "0/h", "paths": ["/async/"]},
        "site": {"rate": "9999/h", "paths": ["/ok/"]},
    }
}


@pytest.mark.parametrize(
    ("store", "arguments"), [("embedded", ["--preload"]), ("django-redis", [])]
)
def test_every_worker_obeys_a_change_within_2_seconds_and_from_its_first_request(
    request, store, arguments
):
    with Site(arguments=arguments, **caches(store, request)) as site:
        site.everywhere("/ok/", 200, 20, ip="203.0.113.9")
        site.manage("throttlekit", "block", "--ip", "203.0.113.0/24", "--for", "1h")
        site.shell("StoredPolicy.objects.create(name='p', rate='0/h', paths=['/async/'])")
        time.sleep(2)
        for _restart in range(2):
            assert (
                site.flood("/ok/", 64, ip="203.0.113.9") == site.flood("/async/", 64) == {429: 64}
            )
            with site.stopped():
                pass


@pytest.mark.parametrize(
    ("server", "workers", "count"),
    [("gunicorn", 4, 20_000), ("uvicorn", 2, 1000), ("uvicorn", 1, 200)],
)
def test_after_a_graceful_stop_the_audit_sums_to_every_denial(server, workers, count):
    with Site(server, workers, THROTTLEKIT=NONE) as site:
        site.request("/async/")
        wait_for(lambda: site.query("SELECT 1 FROM django_throttlekit_denial"), 2)
        assert site.flood("/async/", count - 1) == {429: count - 1}
        site.stop()
        [(total, rows, minutes)] = site.query(
            "SELECT sum(count), count(*), count(DISTINCT substr(first_at, 1, 16)) "
            "FROM django_throttlekit_denial"
        )
    assert (total, rows) == (count, minutes)


def test_a_warm_request_makes_no_query_and_an_idle_worker_holds_no_connection(postgres):
    database = postgres.database(CONN_MAX_AGE=600)
    name = database["NAME"]
    with Site(workers=1, THROTTLEKIT=NONE, DATABASES={"default": database}) as site:
        site.request("/async/")
        wait_for(lambda: postgres.query("SELECT 1 FROM django_throttlekit_denial", name))
        connected = f"SELECT 1 FROM pg_stat_activity WHERE datname = '{name}'"
        wait_for(lambda: not postgres.query(connected), 2)
        # A request's own connection would stay, by CONN_MAX_AGE.
        assert (site.flood("/ok/", 200), site.flood("/async/", 200)) == ({200: 200}, {429: 200})
        wait_for(
            lambda: (
                postgres.query("SELECT sum(count) FROM django_throttlekit_denial", name) == [(201,)]
            ),
            2,
        )
        wait_for(lambda: not postgres.query(connected), 2)


def test_before_migrate_settings_apply_and_afterwards_the_denials_are_written():
    with Site(workers=1, migrate=False, THROTTLEKIT=NONE) as site:
        assert site.flood("/async/", 5) == {429: 5}
        assert site.log().count("Has migrate run?") == 1
        failed = site.manage("throttlekit", "denials", check=False)
        assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
        site.manage("migrate")
        wait_for(
            lambda: site.query("SELECT sum(count) FROM django_throttlekit_denial") == [(5,)], 5
        )
        failed = site.manage("throttlekit", "block", check=False)
        assert (failed.returncode, failed.stderr.count("\n")) == (2, 1)


def test_a_server_that_skips_checks_refuses_wrong_configuration_at_start_up():
    site = Site(THROTTLEKIT={"POLICIES": {"p": {"rate": "5/min", "views": ["sigin"]}}})
    try:
        failed = site.manage(
            "shell", "--no-imports", "-c", "import tests.project.wsgi", check=False
        )
    finally:
        site.__exit__()
    assert "(throttlekit.E013)" in failed.stderr


@pytest.mark.parametrize("routed", [False, True], ids=["one database", "routed"])
def test_the_database_side_passes_on_postgresql_with_uuid_users(postgres, routed):
    settings = {"DATABASES": {"default": postgres.database()}, "UUID_USERS": True}
    if routed:
        settings["DATABASES"]["limits"] = postgres.database()
        settings["DATABASE_ROUTERS"] = ["tests.project.accounts.Router"]
    assert_passes(["tests/live/routed.py"] if routed else DATABASE_SIDE, **settings)


def test_a_pool_worker_writes_its_denials_before_it_exits():
    code = """
import multiprocessing
from django_throttlekit import limiter
worker = multiprocessing.get_context("fork").Process(
    target=lambda: [limiter.hit("none", "a") for _ in range(50)]
)
worker.start()
worker.join()
print(sum(Denial.objects.values_list("count", flat=True)))
"""
    with Site(workers=1, THROTTLEKIT=NONE) as site:
        assert site.shell(code) == "50"


def test_doctor_exits_with_a_fault_until_the_database_is_migrated_and_writable(postgres):
    database = postgres.database()
    site = Site(DATABASES={"default": database})

    def doctor():
        done = site.manage("throttlekit", "doctor", "--json", check=False)
        return done.returncode, " ".join(json.loads(done.stdout)["faults"])

    try:
        unmigrated = doctor()
        site.manage("migrate")
        sound = doctor()
        postgres.query(f"ALTER DATABASE {database['NAME']} SET default_transaction_read_only = on")
        read_only = doctor()
        database["PORT"] = free_port()
        down = doctor()
    finally:
        site.__exit__()
    assert sound == (0, "")
    for (status, text), words in [
        (unmigrated, "Run migrate"),
        (read_only, "cannot be written"),
        (down, "cannot be reached"),
    ]:
        assert (status, words in text) == (1, True)
