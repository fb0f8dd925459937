"""The periodic runner and the pool."""

import threading
from types import SimpleNamespace

import pytest

from django_throttlekit.core import background
from django_throttlekit.core.background import Periodic, Pool, Runner
from tests.support.servers import wait_for


@pytest.fixture
def now(monkeypatch):
    now = SimpleNamespace(seconds=0)
    monkeypatch.setattr(background, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def test_a_periodic_job_is_due_at_once_with_work_left_and_soon_after_a_failure(now):
    results, ran_at = iter([True, False, OSError(), False, False]), []

    def work():
        ran_at.append(now.seconds)
        if isinstance(result := next(results), OSError):
            raise result
        return result

    job = Periodic(work, 600, first=10)
    for now.seconds in range(1300):
        background.run_logged("The job", job)
    assert ran_at == [10, 11, 611, 671, 1271]


def test_a_runner_outlives_its_jobs_errors_and_ends_when_it_is_not_needed(caplog):
    left = [0, 1, 0]
    runner = Runner("test", 0, lambda: 1 / left.pop(), needed=lambda: bool(left))
    for _ in range(2):
        assert runner.start()
        wait_for(lambda: not runner.running)
        assert not left
        left.append(1)
    assert "throttlekit-test failed" in caplog.text


def test_a_pool_keeps_to_its_size_and_its_idle_threads_end(monkeypatch):
    monkeypatch.setattr(background, "IDLE", 0.01)
    release, ended = threading.Event(), []
    pool = Pool("test", 2, on_exit=lambda: ended.append(threading.current_thread()))
    futures = [pool.submit(lambda: release.wait() and threading.current_thread()) for _ in range(9)]
    failing = pool.submit(int, "x")
    assert futures.pop().cancel()
    release.set()
    threads = {future.result(20) for future in futures}
    assert (len(threads), type(failing.exception(20))) == (2, ValueError)
    wait_for(lambda: set(ended) == threads)
    assert pool.submit(int, "7").result(20) == 7


def test_before_an_unseen_fork_no_thread_outlasts_its_call(monkeypatch):
    monkeypatch.setattr(background, "will_fork_unseen", lambda: True)
    pool, threads = Pool("forking", 1), []
    used = pool.submit(threading.current_thread).result(20)
    pool.join_before_fork()
    pool.start(lambda: threads.append(threading.current_thread()))
    assert (used.is_alive(), threads) == (False, [threading.current_thread()])
    assert not Runner("forking", 1, list).start()
