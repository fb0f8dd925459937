"""What requests cost while a store fails, and how soon it is used again."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import address, configured, project, request, table
from benchmarks.views import bare
from django_throttlekit import ratelimit
from django_throttlekit.runtime.lifetime import current_runtime
from tests.support.servers import Memcached, Postgres, wait_for

view = ratelimit("1000/h", group="faults")(bare)
addresses = itertools.cycle(map(address, range(2000)))


def one(_=None):
    each, started = request(next(addresses)), time.perf_counter()
    assert view(each).status_code == 200
    return time.perf_counter() - started


def typical():
    return statistics.median(one() for _ in range(4000)) * 1e6


def suffer(fault):
    runtime = current_runtime()
    healthy = typical()
    with fault(), ThreadPoolExecutor(32) as pool:
        worst = max(pool.map(one, range(64)))
        meanwhile, until = typical(), time.monotonic() + 2.5
        while time.monotonic() < until:  # through several probes
            worst = max(worst, one())
            time.sleep(0.002)
        assert runtime.stores.primary.error
    returned = time.monotonic()
    wait_for(lambda: one() and not runtime.stores.primary.error)
    recovery = time.monotonic() - returned
    figures = worst / runtime.config.store_timeout, meanwhile / healthy, recovery
    return [f"{figure:.2f}" for figure in figures]


def main(redis, postgres, memcached):
    in_database = {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "cache"}
    rows = []
    for name, cache, faults in [
        (
            "Redis",
            redis.cache(),
            [redis.stopped, redis.frozen, redis.read_only, redis.out_of_memory],
        ),
        ("memcached", memcached.cache(), [memcached.stopped, memcached.frozen]),
        ("PostgreSQL", in_database, [postgres.stopped, postgres.frozen]),
    ]:
        with configured(redis, cache):
            rows += [[f"{name} {f.__name__.replace('_', ' ')}", *suffer(f)] for f in faults]
    head = ["Fault", "Longest wait, in timeouts", "Later cost, against healthy", "Back in use, s"]
    table(head, *rows)


if __name__ == "__main__":
    with (
        Postgres() as pg,
        Memcached() as mc,
        project(DATABASES={"default": pg.database()}, LOGGING={}) as server,
    ):
        main(server, pg, mc)
