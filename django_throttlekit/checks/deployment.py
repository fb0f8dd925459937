"""How the project is deployed: its tenants, its database, its proxies and its hosts."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper

from django_throttlekit import conf
from django_throttlekit.errors import ConfigError
from django_throttlekit.runtime.database import locks_at_begin, model
from django_throttlekit.stores.selection import choose


def tenant_apps() -> Iterator[ConfigError]:
    for index, entry in enumerate(getattr(settings, "TENANT_APPS", ())):
        if entry.partition(".")[0] == "django_throttlekit":
            reason = (
                "Workers read and write our tables in the public schema, so a tenant's copy of "
                "them would be ignored. List the app in SHARED_APPS alone."
            )
            yield ConfigError("E015", f"TENANT_APPS[{index}]", entry, reason)


def databases() -> Iterator[ConfigError]:
    """What is wrong with a database that workers write our tables to."""
    for alias in sorted({router.db_for_write(model(name)) for name in ("Denial", "QuotaUsage")}):
        connection, where = connections[alias], f"DATABASES[{alias!r}]"
        if not connection.features.supports_ignore_conflicts:
            reason = (
                "This database is unsupported: it cannot insert with ignore_conflicts, so no "
                "denial or quota use is ever saved. Route the app django_throttlekit to "
                "PostgreSQL, MariaDB, MySQL or SQLite."
            )
            engine = connection.settings_dict["ENGINE"]
            yield ConfigError("W009", f"{where}['ENGINE']", engine, reason)
        if connection.vendor == "sqlite" and not locks_at_begin(connection) and _is_wal(connection):
            reason = (
                "In WAL mode, our background writes can make a transaction that reads and then "
                'writes fail with "database is locked". Set it to "IMMEDIATE".'
            )
            mode = connection.settings_dict["OPTIONS"].get("transaction_mode")
            yield ConfigError("W010", f"{where}['OPTIONS']['transaction_mode']", mode, reason)


def _is_wal(connection: BaseDatabaseWrapper) -> bool:
    """Whether SQLite is in WAL mode. The file remembers that, so settings need not show it."""
    name, options = connection.settings_dict["NAME"], connection.settings_dict["OPTIONS"]
    if re.search(r"journal_mode\W+wal", options.get("init_command", ""), re.IGNORECASE):
        return True
    if os.path.isfile(name):  # connecting would create a missing file
        with suppress(sqlite3.Error), closing(sqlite3.connect(name, timeout=0.1)) as file:
            return bool(file.execute("PRAGMA journal_mode").fetchone()[0] == "wal")
    return False


def proxies(config: conf.Config) -> Iterator[ConfigError]:
    counts = conf.others_proxy_counts()
    if config.trusted_proxies is None:
        state = (
            "Other settings show a proxy, so the last forwarded address is counted, but it never "
            "matches EXEMPT or an allow, and it is wrong behind two proxies."
            if config.proxy_sign
            else "Behind a proxy, all visitors would count as one."
        )
    elif config.proxies_from in counts and len(set(counts.values())) > 1:
        state = f"Other packages' counts differ ({counts}), so the least is used."
    else:
        return
    fix = "Give the number of proxies in front of Django, or 0 if clients connect directly."
    yield ConfigError("W005", conf.OUR_PROXIES, None, f"{state} {fix}")


def store_reach(config: conf.Config) -> Iterator[ConfigError]:
    try:
        store = choose(config.cache, config.state_dir, config.store_timeout)[0]
    except (ImportError, KeyError, ValueError, ImproperlyConfigured):
        return  # E002 reports it
    if store.reach != "hosts":
        alias = config.cache or "default"
        reason = (
            f"With this cache, each {store.reach} counts alone. Use Redis or memcached, or "
            f"silence this if the site runs in one {store.reach}."
        )
        yield ConfigError("W006", f"CACHES[{alias!r}]", settings.CACHES[alias]["BACKEND"], reason)
