"""A forked child has none of its parent's threads, and must not wait for them."""

import multiprocessing
import threading

import pytest

from django_throttlekit import Policy, limiter, ratelimit
from django_throttlekit.policies import sharing
from django_throttlekit.policies.policy import in_code
from django_throttlekit.runtime import testparts
from django_throttlekit.web import stacks

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def declare_and_hit():
    ratelimit("1/h")(lambda request: None)
    assert limiter.hit(Policy("child", "1/h"), "a")


def exit_code_of(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(20)
    child.kill()
    return child.exitcode


def test_a_child_runs_although_a_thread_of_its_parent_held_the_locks(configure):
    held, done = threading.Event(), threading.Event()

    def hold():
        with in_code._lock, sharing._lock, stacks._naming, testparts.scope.memory._lock:
            held.set()
            done.wait()

    holder = threading.Thread(target=hold)
    holder.start()
    held.wait()
    try:
        assert exit_code_of(declare_and_hit) == 0
    finally:
        done.set()
        holder.join()
