"""Commands and jobs, which end before any periodic work has come round."""

import time

import pytest
from asgiref.sync import async_to_sync
from django.db import OperationalError

from django_throttlekit import Policy, limiter
from django_throttlekit.models import QuotaUsage
from django_throttlekit.quotas.ledger import Ledger
from django_throttlekit.runtime import writer
from django_throttlekit.runtime.lifetime import current_runtime, discard_runtime
from tests.support.servers import wait_for
from tests.support.site import Site

MONTH = Policy("month", "10/month")


@pytest.mark.parametrize("hit", [limiter.hit, async_to_sync(limiter.ahit)])
def test_a_commands_first_call_knows_what_happened_on_another_host(
    production, configure, tmp_path, monkeypatch, clock, hit
):
    def start_on(host):
        configure(STATE_DIR=tmp_path / host)
        clock.advance(60)

    monkeypatch.setattr(Ledger, "poll", lambda self: None)  # a command is gone before that
    start_on("cron")
    assert hit(MONTH, "a", 3)
    start_on("web")
    assert hit(MONTH, "a", 7)
    start_on("cron")
    assert not hit(MONTH, "a")
    start_on("web")
    limiter.grant(MONTH, "a", 1)
    start_on("cron")
    assert hit(MONTH, "a")


def test_a_stopping_process_outwaits_a_lock_on_its_row(production, monkeypatch):
    def locked_at_first(ledger, batch):
        if next(tries, None):
            time.sleep(writer.LOCKED)
            raise OperationalError("lock timeout")
        write(ledger, batch)

    tries, write = iter([1, 2, 3, 4]), Ledger._write
    monkeypatch.setattr(writer, "LOCKED", 0.02)
    monkeypatch.setattr(Ledger, "_write", locked_at_first)
    limiter.hit(MONTH, "a", 3)
    current_runtime().writer.drain()
    assert [row.used for row in QuotaUsage.objects.all()] == [3]


def test_a_job_that_ends_as_rqs_do_is_billed():
    site = Site()
    code = (
        "import os; from django_throttlekit import Policy, limiter\n"
        "from django_throttlekit.models import QuotaUsage\n"
        "from django.core.management import call_command; from django.db import connection\n"
        "call_command('migrate', 'django_throttlekit'); connection.close()\n"
        "os.environ['RQ_JOB_ID'] = 'job'\n"
        "if not os.fork():\n"
        "    limiter.hit(Policy('month', '10/month'), 'a', 3)\n"
        "    os._exit(0)\n"
        "os.wait()\n"
        "print([row.used for row in QuotaUsage.objects.all()])"
    )
    printed = site.manage("shell", "-c", code).stdout
    site.__exit__()
    assert printed.splitlines()[-1] == "[3]"


def test_the_workers_of_a_pool_that_is_terminated_are_billed():
    site = Site()
    code = (
        "import multiprocessing; from django_throttlekit import Policy, limiter\n"
        "from django_throttlekit.models import QuotaUsage\n"
        "from django.core.management import call_command; from django.db import connection\n"
        "call_command('migrate', 'django_throttlekit'); connection.close()\n"
        "import __main__\n"
        "def hit(subject): return bool(limiter.hit(Policy('month', '10/month'), subject))\n"
        "hit.__module__, __main__.hit = '__main__', hit\n"
        "with multiprocessing.get_context('fork').Pool(2) as pool:\n"
        "    pool.map(hit, ['a'] * 8)\n"
        "print([row.used for row in QuotaUsage.objects.all()])"
    )
    printed = site.manage("shell", "-c", code).stdout
    site.__exit__()
    assert printed.splitlines()[-1] == "[8]"


def test_a_stopping_process_outwaits_a_database_that_refuses(production, monkeypatch):
    def down_at_first(ledger, batch):
        if next(tries, None):
            raise OperationalError("connection refused")
        write(ledger, batch)

    tries, write = iter(range(1, 9)), Ledger._write
    monkeypatch.setattr(Ledger, "_write", down_at_first)
    limiter.hit(MONTH, "a", 3)
    (runtime := current_runtime()).writer.drain()
    assert [row.used for row in QuotaUsage.objects.all()] == [3]
    assert not list(runtime.config.state_dir.glob("unbilled-*"))


def test_any_worker_bills_what_one_left_when_the_database_was_down(production, monkeypatch):
    def down(ledger, batch):
        raise OperationalError("connection refused")

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "_write", down)
        limiter.hit(MONTH, "a", 3)
        discard_runtime()
    limiter.hit(Policy("window", "5/min"), "b")
    wait_for(lambda: [row.used for row in QuotaUsage.objects.all()] == [3])


def test_a_fault_in_the_audit_does_not_keep_the_ledger_from_being_written(
    production, monkeypatch, caplog
):
    def broken():
        raise ValueError("a row that cannot be written")

    runtime = current_runtime()
    monkeypatch.setattr(runtime.audit, "flush", broken)
    assert limiter.hit(MONTH, "a", 3)
    runtime.writer.buffers.reverse()  # so that the ledger comes after the audit
    runtime.writer.write()
    assert QuotaUsage.objects.get().used == 3
    assert "Denials cannot be written" in caplog.text
