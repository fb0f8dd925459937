"""`throttlekit doctor`, and the warnings for the admin's pages."""

import io
import json
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

from django_throttlekit import limiter
from django_throttlekit.models import Denial, Host, StoredPolicy
from django_throttlekit.runtime import hosts
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.stores.embedded.store import EmbeddedStore
from django_throttlekit.support import health
from tests.support.servers import free_port, wait_for

pytestmark = pytest.mark.django_db


@pytest.fixture
def redis_down(settings):
    location = f"redis://127.0.0.1:{free_port()}/0"
    settings.CACHES = {
        "default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": location}
    }


def faults():
    out = io.StringIO()
    with pytest.raises(CommandError, match="Faults found"):
        call_command("throttlekit", "doctor", "--json", stdout=out)
    report = json.loads(out.getvalue())
    assert report["ok"] is False
    return report["faults"]


def test_doctor_says_what_is_in_use_and_leaves_no_row(settings, on_redis):
    settings.NINJA_NUM_PROXIES = 1
    call_command("throttlekit", "doctor", stdout=(out := io.StringIO()))
    assert out.getvalue().lower().splitlines() == [
        "store: redis, shared by all hosts",
        f"database: default, on {connection.vendor}",
        "proxies: 1, from ninja_num_proxies",
        "the store and the database work.",
    ]
    assert not Denial.objects.exists()


def test_what_check_deploy_asks_is_a_warning_and_no_fault(production):
    call_command("throttlekit", "doctor", "--json", stdout=(out := io.StringIO()))
    report = json.loads(out.getvalue())
    assert (report["ok"], report["reach"], report["proxies"]) == (True, "host", None)
    assert len(report["warnings"]) == 2


def test_a_stand_in_that_cannot_use_its_directory_is_a_warning(
    production, configure, on_redis, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "file").touch()
    configure(TRUSTED_PROXIES=0, STATE_DIR=tmp_path / "file" / "state")
    report = health.examine()
    assert (report.faults, ["STATE_DIR" in text for text in report.warnings]) == ([], [True])


def test_doctor_fails_on_a_store_that_is_down(redis_down):
    assert len(faults()) == 1


def test_doctor_fails_on_a_store_that_only_reads(on_redis):
    with on_redis.read_only():
        assert "read only" in " ".join(faults()).lower().replace("readonly", "read only")


def test_doctor_fails_on_a_missing_migration():
    applied = MigrationRecorder(connection).migration_qs.filter(app="django_throttlekit")
    last = applied.latest("name")
    last.delete()
    assert faults() == [f"Some migrations are not applied ({last.name}). Run migrate."]


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("DROP TABLE django_throttlekit_override", "cannot be read (no such table"),
        (
            "CREATE TRIGGER refuse BEFORE INSERT ON django_throttlekit_denial "
            "BEGIN SELECT RAISE(ABORT, 'no writes'); END",
            "cannot be written (no writes)",
        ),
    ],
)
def test_doctor_fails_on_a_table_that_cannot_be_used(sql, words):
    with connection.cursor() as cursor:
        cursor.execute(sql)
    [fault] = faults()
    assert words in fault


def test_doctor_fails_on_a_stored_policy_that_is_skipped():
    StoredPolicy.objects.create(name="p", rate="lots")
    [fault] = faults()
    assert "'lots'" in fault


def test_an_outage_is_a_warning_that_says_what_happens_meanwhile(configure, redis_down):
    configure(p={"rate": "1/h"}, ON_STORE_ERROR="allow")
    assert health.warnings() == []
    limiter.hit("p", "a")
    [text] = health.warnings()
    assert "is down. Until it is back, requests are not limited" in text


def test_a_proxy_is_a_warning_once_two_visitors_have_shared_it(configure, client):
    configure(site={"rate": "9/h", "paths": "/*"})
    seen = []
    for visitor in 1, 1, 2:
        client.get("/ok/", REMOTE_ADDR="10.0.0.1", HTTP_X_FORWARDED_FOR=f"203.0.113.{visitor}")
        seen.append(["ip:10.0.0.1" in text for text in health.warnings()])
    assert seen == [[], [], [True]]


@pytest.fixture
def serve(production, monkeypatch, tmp_path, clock):
    """serve(minutes, host=volume): those hosts have traffic for so long."""
    monkeypatch.setattr(hosts, "FIRST", 0)

    def run(minutes, **volumes):
        for _ in range(0, minutes, 5):
            for name, volume in volumes.items():
                monkeypatch.setattr(hosts.socket, "gethostname", lambda name=name: name)
                hosts.trace(EmbeddedStore(tmp_path / volume, "counters"))
                clock.advance(1)
            clock.advance(300)

    return run


def test_hosts_that_count_alone_are_a_warning_and_a_fault_until_one_is_left(serve):
    serve(20, web1="a", web2="b")
    [text] = health.warnings()
    assert ("(web1, web2)" in text, faults()) == (True, [text])
    serve(60, web1="a")
    assert health.warnings() == []


def test_a_redeploy_is_not_two_hosts(serve):
    serve(30, old="a")
    serve(10, old="a", new="b")
    serve(30, new="b")
    assert health.warnings() == []


def test_containers_that_share_a_volume_are_not_two_hosts(serve):
    serve(30, web1="a", web2="a")
    [host] = Host.objects.all()
    assert (health.warnings(), host.last_at - host.first_at > timedelta(minutes=20)) == ([], True)


def test_a_worker_leaves_its_trace_only_once_it_has_traffic(production, monkeypatch, client):
    monkeypatch.setattr(hosts, "FIRST", 0)
    current_runtime().writer.write()
    assert not Host.objects.exists()
    client.get("/ok/")
    wait_for(Host.objects.exists)
