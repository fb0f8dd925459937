"""Bytes for each subject, on each store."""

import os
import re
import socket
import time
import tracemalloc
from ipaddress import ip_address

from django.conf import settings

from benchmarks.harness import address, configured, project, table
from django_throttlekit import Policy, limiter
from django_throttlekit.policies.options import ALGORITHM_NAMES
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.testing import manual_clock
from tests.support.servers import Memcached, Postgres


def per_subject(name, algorithm, size, subjects=2000):
    """How much `size()` grows for each subject that has made 100 hits."""
    policy = Policy(name, "100/day", algorithm=algorithm)
    # Only a log's size depends on how many hits made up the 100.
    costs = [1] * 100 if algorithm == "sliding_window" else [100]
    subjects //= 4 if algorithm == "sliding_window" else 1
    limiter.hit(policy, "warm")
    before = size()
    with manual_clock():
        for number in range(subjects):
            assert all(
                limiter.hit(policy, ip_address(address(2**23 + number)), cost) for cost in costs
            )
    return round((size() - before) / subjects)


def main(redis, postgres, memcached):
    def on_redis():
        return redis.call("INFO", "memory")["used_memory"]

    def on_memcached():
        with socket.create_connection(("127.0.0.1", memcached.port)) as connection:
            connection.sendall(b"stats slabs\r\n")
            time.sleep(0.1)
            stats = connection.recv(99999).decode()
        sizes, used = (
            re.findall(rf":{name} (\d+)", stats) for name in ("chunk_size", "used_chunks")
        )
        return sum(int(size) * int(count) for size, count in zip(sizes, used, strict=True))

    def in_database():
        name = settings.DATABASES["default"]["NAME"]
        postgres.query("VACUUM FULL django_throttlekit_counter", name)
        return postgres.query("SELECT pg_total_relation_size('django_throttlekit_counter')", name)[
            0
        ][0]

    def in_file():
        store = current_runtime().stores.primary.store
        store.close()
        return os.path.getsize(store.path)

    def in_process():
        tracemalloc.start()
        return tracemalloc.get_traced_memory()[0]

    backend = "django.core.cache.backends."
    stores = {
        "Redis": (redis.cache(), on_redis),
        "memcached": (memcached.cache(), on_memcached),
        "PostgreSQL": ({"BACKEND": backend + "db.DatabaseCache", "LOCATION": "cache"}, in_database),
        "Embedded": ({"BACKEND": backend + "dummy.DummyCache"}, in_file),
        "Memory": ({"BACKEND": backend + "locmem.LocMemCache"}, in_process),
    }
    found = {}
    for number, (name, (cache, size)) in enumerate(stores.items()):
        with configured(redis, cache, CACHE="default", STORE_TIMEOUT=5):
            for algorithm in ALGORITHM_NAMES:
                redis.call("FLUSHALL")
                if name == "Memory":
                    current_runtime().stores.primary.store.clear()
                # A policy for each store, since a quota would follow us from the last.
                found[algorithm, name] = per_subject(str(number), algorithm, size)
    rows = ([f"`{a}`", *(found[a, name] for name in stores)] for a in ALGORITHM_NAMES)
    table(["Bytes a subject", *stores], *rows)


if __name__ == "__main__":
    with (
        Postgres() as pg,
        Memcached() as mc,
        project(DATABASES={"default": pg.database()}) as server,
    ):
        main(server, pg, mc)
