"""One hot counter on a distant store, and the embedded store with long logs and a busy worker."""

import asyncio
import multiprocessing
import statistics
import threading
import time
from collections import Counter

from django.conf import settings
from django.db import connections

from benchmarks.harness import configured, far, project, race, table
from django_throttlekit import Policy, limiter
from django_throttlekit.core import clock
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.stores.embedded.store import EmbeddedStore
from tests.support.servers import Memcached, Postgres

IN_FLIGHT, SECONDS, ROUND_TRIP, LIMIT = 350, 3, 0.004, 200_000
DATABASE_CACHE = {"BACKEND": "django.core.cache.backends.db.DatabaseCache", "LOCATION": "cache"}
fork = multiprocessing.get_context("fork")


async def other_counter(until):
    """The milliseconds that each hit on a second counter takes."""
    times = []
    while time.monotonic() < until:
        started = time.perf_counter()
        assert await limiter.ahit(Policy("other", f"{LIMIT}/h"), str(until))
        times.append((time.perf_counter() - started) * 1000)
    return times


async def crowd(hot, clients):
    seen, until = Counter(), time.monotonic() + SECONDS

    async def client():
        while time.monotonic() < until:
            seen[(await limiter.ahit(hot, "all")).allowed] += 1

    times, *_ = await asyncio.gather(other_counter(until), *(client() for _ in range(clients)))
    outages = current_runtime().stores.primary.changes
    assert not outages, f"a fallback served the run: {outages}"
    return seen, times


def worker(name, clients):
    hot = Policy(name, f"{LIMIT}/h")
    limiter.peek(hot, "all")
    started = time.monotonic()
    return *asyncio.run(crowd(hot, clients)), time.monotonic() - started


def hot_counter(workers, in_flight=IN_FLIGHT):
    name = f"hot{time.time_ns()}"
    connections.close_all()
    with fork.Pool(workers) as pool:
        runs = pool.starmap(worker, [(name, in_flight // workers)] * workers, 1)
    seen = sum((run[0] for run in runs), Counter())
    counted = LIMIT - limiter.peek(Policy(name, f"{LIMIT}/h"), "all", cost=0).remaining
    assert counted == seen[True], f"{seen[True]} were allowed and {counted} counted"
    other = statistics.median(ms for run in runs for ms in run[1])
    return round(seen[True] / max(run[2] for run in runs)), seen[False], other


def distant_stores(redis, postgres):
    rows, base = [], {}
    with Memcached() as memcached:
        servers = {
            "Redis": (redis, lambda port: redis.cache(LOCATION=f"redis://127.0.0.1:{port}/0")),
            "Memcached": (memcached, lambda p: {**memcached.cache(), "LOCATION": f"127.0.0.1:{p}"}),
            "PostgreSQL": (postgres, lambda port: DATABASE_CACHE),
        }
        for name, (server, cache) in servers.items():
            with far(server.port, ROUND_TRIP) as port, configured(redis, cache(port)):
                settings.DATABASES["default"]["PORT"] = (
                    port if server is postgres else postgres.port
                )
                quiet = hot_counter(1, in_flight=0)[2]
                for workers in 1, 4:
                    rate, denied, other = hot_counter(workers)
                    ratio = rate / base.setdefault(workers, rate)
                    rows.append([name, workers, rate, f"{ratio:.2f}", denied, other, quiet])
    settings.DATABASES["default"]["PORT"] = postgres.port
    head = [f"One counter, {IN_FLIGHT} in flight, 4 ms away", "Workers", "Hits a second"]
    table([*head, "Against Redis", "Denied", "Another counter, ms", "With no crowd"], *rows)


def steady_log(directory, live, cost, final):
    """A contender: a log that stays at `live` hits, since one leaves for each that comes."""
    store, ticks = EmbeddedStore(directory, f"log-{live}-{cost}-{final}"), clock.ManualClock(2e9)
    charge = Charge("a", Policy("p", f"10000000/{live}ms").limits[0], cost)

    def hits(count, *, settled):
        clock.manual, started = ticks, time.perf_counter()
        for _ in range(count):
            ticks.ms += 1
            _, [reading] = store.run(Op.HIT, [charge])
            if settled:
                store.run(Op.SETTLE, [charge._replace(receipt=reading.receipt, final=final)])
                if not final:
                    store.run(Op.HIT, [charge])
        clock.manual = None
        assert charge.limit.capacity - reading.remaining >= live
        return (time.perf_counter() - started) / count * 1e6

    hits(live, settled=False)
    return lambda: hits(300, settled=final != cost)


def long_logs(directory):
    rows = []
    for name, cost, final in (
        ("A hit", 1, 1),
        ("A hit with a cost", 5, 5),
        ("A hit, settled at another cost", 5, 7),
        ("Two hits, one refunded", 1, 0),
    ):
        took = race({n: steady_log(directory, n, cost, final) for n in (100, 100_000)}, 15)
        rows.append([name, took[100], took[100_000], f"{took[100_000] / took[100]:.2f}"])
    table(["Embedded store", "100 live hits, µs", "100,000", "Ratio"], *rows)


def neighbour(directory, charge, computes, done):
    def compute():
        while computes and not done.wait(0):
            sum(n * n for n in range(10_000))

    threading.Thread(target=compute, daemon=True).start()
    store = EmbeddedStore(directory, "shared")
    while not done.wait(0.001):
        store.run(Op.HIT, [charge])


def busy_neighbour(directory):
    limit, rows = Policy("p", "1000000/h", algorithm="anchored_window").limits[0], []
    for name, subject in ("Another counter", "theirs"), ("The same counter", "ours"):
        means = []
        for computes in False, True:
            done, times = fork.Event(), []
            arguments = directory, Charge(subject, limit), computes, done
            (other := fork.Process(target=neighbour, args=arguments)).start()
            store, until = EmbeddedStore(directory, "shared"), time.monotonic() + SECONDS
            while time.monotonic() < until:
                time.sleep(0.001)
                started = time.perf_counter()
                store.run(Op.HIT, [Charge("ours", limit)])
                times.append((time.perf_counter() - started) * 1e6)
            done.set()
            other.join()
            store.close()
            means.append(statistics.mean(times))
        rows.append([name, *means, f"{means[1] / means[0]:.2f}"])
    head = ["A hit, beside a worker that hits", "Mean µs", "While its other thread computes"]
    table([*head, "Ratio"], *rows)


if __name__ == "__main__":
    with Postgres() as database, project(DATABASES={"default": database.database()}) as near:
        distant_stores(near, database)
        long_logs(near.dir)
        busy_neighbour(near.dir)
