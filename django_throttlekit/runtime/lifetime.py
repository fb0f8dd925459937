"""The process's one runtime: built on first use, and anew after a fork or a change of settings."""

import atexit
import os
import threading
from contextlib import ExitStack
from dataclasses import replace

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.signals import setting_changed
from django.dispatch import receiver

from django_throttlekit import conf
from django_throttlekit.compat.connections import follow_greenlets
from django_throttlekit.compat.servers import at_uvicorn_exit
from django_throttlekit.compat.testrunner import under_test
from django_throttlekit.core.forks import ForkSafeLock
from django_throttlekit.runtime import testparts
from django_throttlekit.runtime.process import ProductionRuntime, Runtime
from django_throttlekit.stores.base import Store

_current: Runtime | None = None
_built_under_test = False
_lock = ForkSafeLock()
_pid = os.getpid()


def current_runtime() -> Runtime:
    """The runtime. This is the one place that chooses between production's parts and a test's."""
    global _current, _built_under_test
    if os.getpid() != _pid:
        _notice_fork()
    found, testing = _current, under_test()
    if found is None or testing is not _built_under_test:
        with _lock:
            if _current is found:
                discard_runtime()
            found = _current = _current or _build(testing)
            _built_under_test = testing
    return found


def _build(testing: bool) -> Runtime:
    follow_greenlets()
    config, errors = conf.read()
    if errors:
        raise errors[0]
    config = replace(config, in_development=testing or settings.DEBUG)
    if testparts.scope.limits_off:
        config = replace(config, enabled=False)
    runtime = testparts.InlineRuntime(config) if testing else ProductionRuntime(config, write_last)
    for policy in config.policies.values():
        runtime.loader.check(policy)
    return runtime


def ready_runtime() -> Runtime:
    """The runtime, with a snapshot that is fit to decide a request."""
    runtime = current_runtime()
    if runtime.loader.stale and runtime.config.enabled:
        runtime.refresh()
    return runtime


async def aready_runtime() -> Runtime:
    runtime = current_runtime()
    if runtime.loader.stale and runtime.config.enabled:
        at_uvicorn_exit(write_last)
        await sync_to_async(runtime.refresh)()
    return runtime


def discard_runtime() -> None:
    """Start anew from the settings at the next use."""
    global _current
    _notice_fork()
    old, _current = _current, None
    if old:
        old.close()


@receiver(setting_changed)
def _on_setting_changed(setting: str, **kwargs: object) -> None:
    if setting in ("THROTTLEKIT", "CACHES", "ROOT_URLCONF", *conf.BORROWED):
        discard_runtime()


def _stores() -> list[Store]:
    return [breaker.store for breaker in _current.stores.all] if _current else []


def _notice_fork() -> None:
    """Drop the parent's runtime after a fork by uWSGI, which runs none of Python's hooks."""
    if os.getpid() != _pid:
        with _lock:  # free at such a fork, since no thread of ours had started
            if os.getpid() != _pid:
                for store in _stores():
                    with store.closed_for_fork():
                        pass  # or SQLite would take the parent's locks for this process's
                _forget_parent()


def _forget_parent() -> None:
    """Drop the runtime in a child, which must not use the parent's sockets or buffers."""
    global _current, _pid
    _current, _pid = None, os.getpid()


_forking = threading.local()


def _before_fork() -> None:
    _notice_fork()
    _forking.pause = ExitStack()
    for store in _stores():
        _forking.pause.enter_context(store.closed_for_fork())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking.pause.close(),
        after_in_child=_forget_parent,
    )


@atexit.register
def write_last(**kwargs: object) -> None:
    """Write what waits in memory, at a graceful stop. This may be run more than once."""
    _notice_fork()
    if _current:
        _current.writer.drain()
