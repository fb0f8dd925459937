"""A project that was made on the released version, and is upgraded by `migrate` alone."""

import io
import os
import subprocess
import tarfile

import pytest

from tests.live.test_exact import caches
from tests.support.environment import python_path
from tests.support.programs import need
from tests.support.servers import wait_for
from tests.support.site import ROOT, Site

RELEASED, WITH_LEDGER = "1baa5c1", "7804806"
POLICIES = {
    "window": {"rate": "5/h", "paths": ["/ok/"]},
    "quota": {"rate": "5/month", "paths": ["/async/"]},
    "punishing": {"rate": "1/s", "penalty": "1h", "paths": ["/api/"]},
}
STORED = """
StoredPolicy.objects.create(name="window", rate="6/h")
StoredPolicy.objects.create(name="own", rate="1/h", paths=["/items/*"], key=["ip", "url:pk"])
Override.objects.create(action="block", subject="ip:198.51.100.0/24", note="A scraper")
"""
ROWS = [
    "SELECT name, rate, key, paths FROM django_throttlekit_storedpolicy",
    "SELECT action, subject, note, created_at FROM django_throttlekit_override",
    "SELECT policy, subject, count, first_at, ip, route, rate FROM django_throttlekit_denial",
]


def checkout(commit, tmp_path_factory):
    command = [need("git"), "archive", commit, "django_throttlekit"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This clone lacks the release.")
    target = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(target, filter="data")
    return target


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return checkout(RELEASED, tmp_path_factory)


class Upgraded(Site):
    code = ROOT

    def environment(self):
        return {**super().environment(), "PYTHONPATH": python_path(self.code, ROOT)}


@pytest.mark.parametrize("store", ["embedded", "django-redis", "pymemcache"])
def test_counters_policies_overrides_and_denials_are_kept(request, released, store):
    site = Upgraded(workers=1, THROTTLEKIT={"POLICIES": POLICIES}, **caches(store, request))
    site.code, client = released, {"ip": "203.0.113.77"}
    with site:
        assert "Plan" not in site.shell("import django_throttlekit as t; print(t.__all__)")
        site.shell(STORED)
        wait_for(lambda: site.request("/ok/", "198.51.100.1").status == 403)
        for path in "/ok/", "/async/":
            assert site.flood(path, 3, **client) == {200: 3}
        assert site.flood("/items/7/", 2, **client) == {200: 1, 429: 1}
        wait_for(lambda: site.request("/api/", **client).status == 429)
        with site.stopped():
            before = [site.query(sql) for sql in ROWS]
            site.code = ROOT
            site.manage("migrate")
            assert [site.query(sql) for sql in ROWS] == before
        assert site.flood("/ok/", 5, **client) == {200: 3, 429: 2}
        assert site.flood("/async/", 5, **client) == {200: 2, 429: 3}
        assert site.request("/items/7/", **client).status == 429
        assert int(site.request("/api/", **client).headers["Retry-After"]) > 3000
        assert site.request("/ok/", "198.51.100.1").status == 403
        wait_for(lambda: site.query("SELECT used FROM django_throttlekit_quotausage") == [(5,)])


PLAN = """
from datetime import date, timedelta
from django_throttlekit import Plan, Policy, limiter
plan = Plan("10/month", renews=date.today() - timedelta(3))
api = Policy("api", plan=lambda subject: plan)
"""


@pytest.mark.parametrize("store", ["embedded", "django-redis"])
def test_rows_grants_and_references_are_kept_and_old_workers_go_on_billing(
    request, tmp_path_factory, store
):
    site, old = Upgraded(**caches(store, request)), checkout(WITH_LEDGER, tmp_path_factory)

    def run(code, lines):
        site.code = code
        return site.shell(PLAN + lines)

    try:
        site.code = old
        site.manage("migrate", "django_throttlekit")
        run(
            old,
            "for key in 'a', 'b':\n"
            "    limiter.grant(api, key, 20, reference='inv-1'); limiter.hit(api, key, 15)",
        )
        site.code = ROOT
        site.manage("migrate", "django_throttlekit")
        assert site.query(
            "SELECT DISTINCT julianday(keep_until) - julianday(ends_at) "
            "FROM django_throttlekit_quotausage"
        ) == [(90,)]
        still_running = "limiter.grant(api, 'c', 5, reference='inv-1'); limiter.hit(api, 'c', 12)"
        run(old, still_running)
        upgraded = (
            "print([limiter.hit(api, key).remaining for key in 'acd'])\n"
            "again = limiter.grant(api, 'a', 20, reference='inv-1')\n"
            "print(again, limiter.revoke(api, 'c', 'inv-1'))\n"
            "plan = Plan('10/month', renews=date.today() - timedelta(1))\n"
            "print(limiter.usage(api, 'b')[0].credit)"
        )
        assert run(ROOT, upgraded).splitlines() == ["[14, 2, 9]", "False 2", "15"]
        assert run(old, "print([limiter.hit(api, key).remaining for key in 'ad'])") == "[13, 8]"
        used = site.query("SELECT used FROM django_throttlekit_quotausage WHERE used ORDER BY id")
        assert used == [(17,), (15,), (13,), (2,)]
    finally:
        site.__exit__()
