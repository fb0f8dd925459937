"""What a project's own test suite gets."""

import json
import os
import subprocess
import sys
import threading

import pytest
from django.core.cache import cache
from django.test import SimpleTestCase

from django_throttlekit import testing
from django_throttlekit.models import StoredPolicy
from django_throttlekit.runtime import isolation, testparts
from tests.support import statuses
from tests.support.environment import python_path
from tests.support.servers import wait_for
from tests.support.site import ROOT

SITE = {"rate": "1/h", "paths": ["/*"]}

PYTEST_SUITE = """
import pytest

@pytest.mark.parametrize("n", range(6))
def test_fresh(client, n):
    assert [client.get("/ok/").status_code for _ in range(2)] == [200, 429]

def test_clock(client, throttlekit_clock):
    client.get("/ok/")
    throttlekit_clock.advance(3600)
    assert client.get("/ok/").status_code == 200

def test_off(client, throttlekit_off):
    assert [client.get("/ok/").status_code for _ in range(2)] == [200, 200]
"""
DJANGO_SUITE = """
from django.test import SimpleTestCase
from django_throttlekit.testing import limits_off

class One(SimpleTestCase):
    def test_fresh(self):
        self.assertEqual([self.client.get("/ok/").status_code for _ in range(2)], [200, 429])

    test_again = test_fresh

class Two(One):
    @limits_off()
    def test_off(self):
        self.assertEqual([self.client.get("/ok/").status_code for _ in range(2)], [200, 200])

@limits_off()
class Three(SimpleTestCase):
    async def test_off(self):
        await self.async_client.get("/ok/")
        self.assertEqual((await self.async_client.get("/ok/")).status_code, 200)
"""
ORDINARY_SUITE = """
from django.test import SimpleTestCase, TestCase, override_settings
from django.urls import get_urlconf, set_urlconf
from django_throttlekit import Policy, limiter
from django_throttlekit.testing import isolated, limits_off, manual_clock

class Granted(TestCase):
    policy = Policy("api", "1/month")

    @classmethod
    def setUpTestData(cls):
        limiter.grant(cls.policy, "acme", 5)

    def test_the_grant_is_there(self):
        self.assertEqual(limiter.hit(self.policy, "acme").remaining, 5)

    test_again = test_the_grant_is_there

def statuses(test, count):
    return [test.client.get("/ok/").status_code for _ in range(count)]

class Pages(TestCase):
    @classmethod
    def setUpTestData(cls):
        cls.client_class().get("/ok/")

for n in range(80):
    setattr(Pages, f"test_{n}", lambda self: self.assertEqual(statuses(self, 1), [200]))

@override_settings(THROTTLEKIT={"POLICIES": {"site": {"rate": "2/h", "paths": ["/*"]}}})
class OwnSettings(SimpleTestCase):
    def test_limit(self):
        self.assertEqual(statuses(self, 3), [200, 200, 429])

    test_again = test_limit

@isolated()
@manual_clock(1_800_000_000)
class Decorated(SimpleTestCase):
    def test_limit(self):
        self.assertEqual(statuses(self, 2), [200, 429])
        self.assertEqual(self.client.get("/ok/")["Retry-After"], "3600")

    test_again = isolated()(test_limit)

class SetUpByTheClass(SimpleTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.enterClassContext(limits_off())
        set_urlconf("tests.project.urls")
        cls.addClassCleanup(set_urlconf, None)

    def test_it_holds(self):
        self.assertEqual(get_urlconf(), "tests.project.urls")
        self.assertEqual(statuses(self, 2), [200, 200])

    test_again = test_it_holds
"""
CASES_UNDER_PYTEST = """
import pytest
from django.test import SimpleTestCase

class TestWithAFixture(SimpleTestCase):
    @pytest.fixture(autouse=True)
    def spend(self, client):
        assert client.get("/ok/").status_code == 200

    def test_it_shares_the_fixtures_counters(self):
        assert self.client.get("/ok/").status_code == 429

    test_again = test_it_shares_the_fixtures_counters

class TestSharing(SimpleTestCase):
    @pytest.fixture(autouse=True)
    def throttlekit_counters(self):
        pass

    def test_first(self):
        assert self.client.get("/ok/").status_code == 200

    def test_second(self):
        assert self.client.get("/ok/").status_code == 429
"""
# A runner that owes nothing to Django's, and runs no checks.
OWN_RUNNER = """
import unittest
import django
django.setup()
from django.test.utils import setup_test_environment
setup_test_environment()
unittest.main("test_theirs")
"""
SPAWNING = """
import multiprocessing
from django.core.management import execute_from_command_line
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    execute_from_command_line()
"""
DJANGO = ["django", "test"]


def run_suite(directory, suite, command, summary, **settings):
    for name, code in {"test_theirs": suite, "own": OWN_RUNNER, "spawning": SPAWNING}.items():
        (directory / f"{name}.py").write_text(code)
    env = {
        **os.environ,
        "SETTINGS": json.dumps({"THROTTLEKIT": {"POLICIES": {"site": SITE}}, **settings}),
        "PYTHONPATH": python_path(ROOT),
        "DJANGO_SETTINGS_MODULE": "tests.project.settings",
    }
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=directory, env=env, capture_output=True, text=True
    )
    output = done.stdout + done.stderr
    assert (done.returncode, summary in output) == (0, True), output


@pytest.mark.parametrize(
    ("suite", "command", "summary"),
    [
        (PYTEST_SUITE, ["pytest", "-n", "2"], "8 passed"),
        (DJANGO_SUITE, DJANGO, "Ran 6 tests"),
        (DJANGO_SUITE, [*DJANGO, "--parallel", "2"], "Ran 6 tests"),
        (DJANGO_SUITE, ["spawning", "test", "--parallel", "2"], "Ran 6 tests"),
        (DJANGO_SUITE, [*DJANGO, "--testrunner", f"{testing.__name__}.TestRunner"], "Ran 6 tests"),
        (DJANGO_SUITE, ["own"], "Ran 6 tests"),
    ],
    ids=["xdist", "manage.py", "parallel", "spawn", "our runner", "own runner"],
)
def test_each_test_has_its_own_counters_on_redis_and_touches_no_other_key(
    redis_server, tmp_path, suite, command, summary
):
    redis_server.call("SET", "tk:theirs", "1")
    before = redis_server.script_calls()
    run_suite(tmp_path, suite, command, summary, CACHES={"default": redis_server.cache()})
    assert redis_server.script_calls() > before
    assert redis_server.stored() == [b"tk:theirs"]


def test_an_ordinary_suite_passes_with_nothing_set(tmp_path):
    run_suite(tmp_path, ORDINARY_SUITE, DJANGO, "Ran 88 tests")


def test_under_pytest_the_fixture_alone_isolates_a_test_case(tmp_path):
    run_suite(tmp_path, CASES_UNDER_PYTEST, ["pytest"], "4 passed")


def test_outside_the_test_environment_a_test_case_is_left_alone(monkeypatch):
    scopes = []

    class Case(SimpleTestCase):
        def runTest(self):
            scopes.append(testparts.scope)

    monkeypatch.setattr(isolation, "automatic", True)
    Case().debug()
    monkeypatch.setattr(isolation, "under_test", lambda: False)
    Case().debug()
    assert [scope is testparts.scope for scope in scopes] == [False, True]


@pytest.mark.parametrize("backend", ["locmem.LocMemCache", "dummy.DummyCache"])
def test_clearing_the_cache_empties_the_counters(settings, configure, client, backend):
    settings.CACHES = {"default": {"BACKEND": f"django.core.cache.backends.{backend}"}}
    configure(site=SITE)
    assert statuses(client, "/ok/", 2) == [200, 429]
    cache.clear()
    assert statuses(client, "/ok/", 2) == [200, 429]


def test_nothing_runs_in_the_background_and_no_file_is_made(db, configure, client, tmp_path):
    configure(site={**SITE, "concurrency": 1})
    before = set(threading.enumerate())
    assert statuses(client, "/ok/", 2) == [200, 429]
    # Once imported, django-valkey gives the end of each request a short-lived thread of its own.
    started = [thread.name for thread in set(threading.enumerate()) - before]
    assert not [name for name in started if name.startswith("throttlekit")]
    wait_for(lambda: set(threading.enumerate()) <= before, 2)
    assert list(tmp_path.iterdir()) == []


def test_our_queries_do_not_count_against_a_tests(db, client, django_assert_num_queries):
    StoredPolicy.objects.create(name="site", **SITE)
    with django_assert_num_queries(0):
        assert statuses(client, "/ok/", 2) == [200, 429]


def test_a_stored_policy_does_not_reach_a_test_without_the_database(db, client, django_db_blocker):
    StoredPolicy.objects.create(name="site", rate="0/h", paths=["/*"])
    assert statuses(client, "/ok/", 1) == [429]
    with django_db_blocker.block():
        assert statuses(client, "/ok/", 1) == [200]
