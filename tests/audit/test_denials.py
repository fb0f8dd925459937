import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.contrib.auth.models import Group
from django.db import OperationalError, connection, transaction
from django.utils import timezone
from rest_framework.authtoken.models import Token

from django_throttlekit import Policy, limiter, ratelimit
from django_throttlekit.audit import denial_buffer, denial_search
from django_throttlekit.core.clock import moment
from django_throttlekit.drf import PolicyThrottle
from django_throttlekit.models import Denial, Override
from django_throttlekit.runtime import database
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.runtime.writer import BackgroundWriter
from django_throttlekit.signals import request_denied
from django_throttlekit.stores import base
from tests.project.views import Api, ok
from tests.support import statuses
from tests.support.servers import wait_for

pytestmark = pytest.mark.django_db
NONE = Policy("none", "0/h")


def rows(*fields):
    return list(Denial.objects.order_by("pk").values_list(*fields))


def test_a_row_holds_a_minute_of_denials_and_nothing_that_the_client_wrote(configure, web, clock):
    configure(
        site={"rate": "1/h", "paths": "/*", "key": "header:X-Key"},
        other={"rate": "1/min", "paths": "/*"},
    )
    start = moment(clock.ms)
    for step in 0, 10, 20, 30:
        clock.advance(step)
        web.get("/items/31337/?token=hunter2", headers={"X-Key": "hunter2"})
    assert rows(
        "policy", "count", "first_at", "last_at", "ip", "method", "route", "outcome", "rate"
    )[0] == (
        *("site", 2, start + timedelta(seconds=10), start + timedelta(seconds=30)),
        *("127.0.0.1", "GET", "items/<int:pk>/", "denied", "1/h"),
    )
    assert rows("count") == [(2,), (1,)]
    assert not any(secret in str(rows()) for secret in ("hunter2", "31337"))


def test_outcomes_are_told_apart(configure, mount, client):
    configure(trial={"rate": "0/h", "paths": "/*", "dry_run": True})
    mount(a=ratelimit("0/h", group="soft", block=False)(ok))
    assert statuses(client, "/a/", 1) == [200]
    assert rows("policy", "outcome") == [("trial", "dry_run"), ("soft", "flagged")]


def test_a_token_user_behind_a_proxy_is_audited_with_user_and_address(configure, web, admin_user):
    configure(api={"rate": "0/h", "paths": "/api/*", "key": "user"}, TRUSTED_PROXIES=1)
    token = Token.objects.create(user=admin_user)
    web.get("/api/", headers={"Authorization": f"Token {token}", "X-Forwarded-For": "203.0.113.9"})
    assert rows("user", "ip", "subject") == [
        (str(admin_user.pk), "203.0.113.9", f"user:{admin_user.pk}")
    ]


def test_the_user_is_filled_only_if_the_request_had_loaded_it(configure, client, admin_user):
    client.force_login(admin_user)
    configure(a={"rate": "0/h", "paths": "/*"})
    client.get("/ok/")
    configure(b={"rate": "0/h", "paths": "/*"}, loads={"rate": "9/h", "paths": "/*", "key": "user"})
    client.get("/ok/")
    assert rows("policy", "user") == [("a", ""), ("b", str(admin_user.pk))]


def test_a_row_survives_the_requests_rollback(no_middleware, monkeypatch, mount, web):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    mount(a=Api.as_view(throttle_classes=[PolicyThrottle.using(NONE)]))
    assert statuses(web, "/a/", 2) == [429, 429]
    assert sum(count for (count,) in rows("count")) == 2


def test_the_signal_fires_for_each_denial_and_a_receiver_cannot_break_the_request(configure, web):
    seen = []

    def receiver(request, decision, subject, outcome, **kwargs):
        seen.append((request.path, decision.policy, subject, outcome))
        raise RuntimeError

    configure(site={"rate": "1/h", "paths": "/*"}, AUDIT=False)
    request_denied.connect(receiver)
    try:
        assert statuses(web, "/ok/", 3) == [200, 429, 429]
    finally:
        request_denied.disconnect(receiver)
    assert (seen, rows()) == ([("/ok/", "site", "ip:127.0.0.1", "denied")] * 2, [])


def test_totals_stay_true_through_an_outage_that_overflows_the_buffer(monkeypatch, clock):
    def down(batch):
        raise OperationalError

    monkeypatch.setattr(denial_buffer, "MAX_ROWS", 5)
    buffer = denial_buffer.Audit(30)
    with monkeypatch.context() as outage:
        outage.setattr(denial_buffer, "write", down)
        for n in range(100):
            buffer.record("p", f"user:{n}", "denied", clock.ms + n * 60_000, dict)
            BackgroundWriter([buffer]).write()
    assert len(buffer.buffer) == 6
    buffer.flush()
    assert sorted(rows("count", "subject")) == [
        *((1, f"user:{n}") for n in range(5)),
        (95, "(others)"),
    ]


def test_a_worker_writes_in_the_background_and_prunes_with_no_cron(production, configure):
    for days in 6, 8:
        then = timezone.now() - timedelta(days)
        Denial.objects.create(policy=f"{days} days", subject="s", first_at=then, last_at=then)
    configure(AUDIT_DAYS=7)
    limiter.hit(NONE, "a")
    wait_for(lambda: rows("policy") == [("6 days",), ("none",)], 2)
    assert current_runtime().writer.thread.running


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("job", ["flush", "prune"])
def test_a_view_that_reads_and_then_writes_does_not_fail_on_the_audit(monkeypatch, clock, job):
    tried, saved = threading.Event(), threading.Event()

    def attempts(**pace):
        yield 0
        tried.set()
        saved.wait(20)
        yield 0

    monkeypatch.setattr(database, "attempts", attempts)
    buffer = denial_buffer.Audit(30)
    buffer.record("new", "s", "denied", clock.ms, dict)
    then = moment(clock.ms) - timedelta(99)
    Denial.objects.create(policy="old", subject="s", first_at=then, last_at=then)
    with ThreadPoolExecutor(1) as thread:
        with transaction.atomic():
            assert not Group.objects.exists()
            done = thread.submit(
                buffer.flush if job == "flush" else lambda: denial_buffer.prune(30, 9)
            )
            done.add_done_callback(lambda _: tried.set())
            tried.wait(2)
            Group.objects.create(name="staff")
        saved.set()
        done.result()
    assert Group.objects.exists()
    assert rows("policy") == ([("old",), ("new",)] if job == "flush" else [])


@pytest.mark.django_db(transaction=True)
def test_denials_outlast_a_long_transaction(monkeypatch, clock):
    monkeypatch.setattr(base, "PATIENCE", 0.05)
    buffer = denial_buffer.Audit(30)
    buffer.record("p", "s", "denied", clock.ms, dict)
    with ThreadPoolExecutor(1) as thread:
        with transaction.atomic():
            assert rows() == []
            thread.submit(BackgroundWriter([buffer]).write).result()
        thread.submit(buffer.flush).result()
    assert rows("count") == [(1,)]


def test_the_log_promises_nothing_of_an_unsupported_database(monkeypatch, clock, caplog):
    monkeypatch.setattr(connection.features, "supports_ignore_conflicts", False)
    buffer = denial_buffer.Audit(30)
    buffer.record("p", "s", "denied", clock.ms, dict)
    BackgroundWriter([buffer], in_use=lambda: False).write()
    assert "Denials cannot be written to this database" in caplog.text


def test_it_works_without_time_zones(settings, clock):
    settings.USE_TZ = False
    for _ in range(2):
        limiter.hit(NONE, "a")
    assert rows("count") == [(2,)]


def test_a_network_that_rotates_its_addresses_fills_only_so_many_rows_a_minute(
    monkeypatch, configure, client, clock
):
    monkeypatch.setattr(denial_buffer, "MINUTE_ROWS", 5)
    configure(none={"rate": "0/h", "paths": "/async/"})
    Override.objects.create(action="block", subject="ip:2001:db8::/32")
    for _minute in range(2):
        for n in [*range(20), 0]:
            assert client.get("/ok/", REMOTE_ADDR=f"2001:db8:{n + 1}::1").status_code == 403
        client.get("/async/")
        clock.advance(60)
    minute = [
        *((f"ip:2001:db8:{n + 1}::/64", 1 if n else 2) for n in range(5)),
        ("(others)", 15),
        ("ip:127.0.0.1", 1),
    ]
    assert rows("subject", "count") == minute * 2


def test_the_cap_holds_across_workers(monkeypatch, clock):
    monkeypatch.setattr(denial_buffer, "MINUTE_ROWS", 5)
    for worker in range(3):
        buffer = denial_buffer.Audit(30)
        for n in range(4):
            buffer.record("p", f"user:{worker}{n}", "denied", clock.ms, lambda: {"user": "1"})
        buffer.flush()
    assert (len(rows("count")), sum(count for (count,) in rows("count"))) == (6, 12)
    assert Denial.objects.get(subject="(others)").user == ""


def test_a_member_denied_from_two_addresses_in_a_minute_is_found_by_both(
    configure, admin_client, admin_user, clock
):
    configure(site={"rate": "0/h", "paths": "/ok/", "key": "user"})
    for address in "192.0.2.1", "192.0.2.2", "192.0.2.2":
        admin_client.get("/ok/", REMOTE_ADDR=address)
    found = [Denial.objects.get(denial_search.search(f"192.0.2.{n}")) for n in (1, 2)]
    assert [(row.user, row.count) for row in found] == [(str(admin_user.pk), n) for n in (1, 2)]


def test_one_subject_with_many_addresses_leaves_room_for_the_rest(configure, client, clock):
    configure(site={"rate": "0/h", "paths": "/*"})
    for n in range(1, 16):
        client.get("/ok/", REMOTE_ADDR=f"2001:db8::{n}")
    assert rows("ip", "count") == [*((f"2001:db8::{n}", 1) for n in range(1, 11)), ("", 5)]
