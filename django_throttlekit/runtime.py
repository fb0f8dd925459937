"""What a process holds: its configuration, stores, snapshot and audit, built on first use."""

import os
import sys
import threading
from contextlib import ExitStack
from typing import Any

from django.core.signals import setting_changed
from django.dispatch import receiver

from django_throttlekit import conf, metrics, shutdown
from django_throttlekit.db.audit import Audit
from django_throttlekit.db.loader import Loader
from django_throttlekit.failover import Stores
from django_throttlekit.leases import Leases
from django_throttlekit.stores.embedded import EmbeddedStore
from django_throttlekit.stores.selection import choose

namespace = ""  # set around a test, to keep its counters apart
switched_off = False  # likewise


def under_test() -> bool:
    """Whether Django's `setup_test_environment()` has run in this process."""
    utils = sys.modules.get("django.test.utils")
    return utils is not None and "saved_data" in getattr(utils, "_TestState", object).__dict__


class Runtime:
    def __init__(self) -> None:
        self.config, errors = conf.read()
        if errors:
            raise errors[0]
        config, self.testing = self.config, under_test()
        self.enabled = config.enabled and not switched_off
        self.addressing = config.addressing()
        stores = choose(
            config.cache,
            config.state_dir,
            config.store_timeout,
            testing=self.testing,
            namespace=namespace,
        )
        self.stores = Stores(stores, config.on_store_error, testing=self.testing)
        self.loader = Loader(config.policies, self.stores)
        self.audit = Audit(config.audit_days)
        self.leases = Leases()
        for policy in config.policies.values():
            self.loader.check(policy)

    def refresh(self) -> None:
        """Have a snapshot fit for a request. It blocks, and is needed only while not `warm`."""
        metrics.look_for_provider()
        if self.testing:
            self.loader.load_for_test()
        else:
            self.audit.repeater.start()
            shutdown.watch_pool_worker()
            self.loader.warm_up()

    def close(self) -> None:
        self.audit.drain()
        for part in self.loader, self.audit, self.leases:
            part.repeater.stop()
        self.stores.close()


_current: Runtime | None = None
_lock = threading.RLock()
retired: list[Stores] = []  # those of the present test, whose counters are removed at its end


def current() -> Runtime:
    global _current
    found = _current
    if found is None or found.testing is not under_test():
        with _lock:
            if _current is found:
                discard()
            found = _current = _current or Runtime()
    return found


def discard() -> None:
    """Start anew from the settings at the next use."""
    global _current
    old, _current = _current, None
    if old:
        old.close()
        if namespace:
            retired.append(old.stores)


@receiver(setting_changed)
def _on_setting_changed(setting: str, **kwargs: Any) -> None:
    if setting in ("THROTTLEKIT", "CACHES", "ROOT_URLCONF"):
        discard()


_forking = threading.local()


def _before_fork() -> None:
    _forking.pause = ExitStack()
    for breaker in _current.stores.all if _current else ():
        if isinstance(breaker.store, EmbeddedStore):
            _forking.pause.enter_context(breaker.store.closed())


def _in_child() -> None:
    # The child has none of the threads, and must not use the parent's sockets or its audit.
    global _current, _lock
    _current, _lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking.pause.close(),
        after_in_child=_in_child,
    )


@shutdown.on_stop
def _write_audit() -> None:
    if _current:
        _current.audit.drain()
