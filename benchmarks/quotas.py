"""What a quota adds to a warm request, what the ledger costs, and how well waiting paces."""

import asyncio
import time
from contextlib import contextmanager
from ipaddress import ip_address
from itertools import cycle, islice
from statistics import median
from unittest import mock

from asgiref.sync import iscoroutinefunction
from django.db import connection
from django.test.utils import CaptureQueriesContext

from benchmarks.harness import address, configured, project, race, request, table
from benchmarks.views import abare, bare
from tests.support import pacing
from tests.support.servers import wait_for
from tests.support.site import Site

LOCMEM = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
CLIENTS, BATCH, ROUNDS = 100, 10, 401
PAIRS = {  # a policy with windows alone, and the same with a quota in place of its longest
    "One rate": ("1000000/30d", "1000000/month"),
    "Two rates": ("100000/min, 1000000/30d", "100000/min, 1000000/month"),
}


def briefly(runner, call, path):
    """A contender with short batches, since the ledger's writer would disturb every long one."""
    addresses = cycle(map(address, range(CLIENTS)))

    def batch():
        requests = [request(ip, path) for ip in islice(addresses, BATCH)]
        started = time.perf_counter()
        for each in requests:
            call(each)
        return (time.perf_counter() - started) / BATCH * 1e6

    async def abatch():
        requests = [request(ip, path) for ip in islice(addresses, BATCH)]
        started = time.perf_counter()
        for each in requests:
            await call(each)
        return (time.perf_counter() - started) / BATCH * 1e6

    return (lambda: runner.run(abatch())) if iscoroutinefunction(call) else batch


def warm(redis):
    from django.core.handlers.base import BaseHandler

    from django_throttlekit.middleware import RateLimitMiddleware

    rows, rates = [], [rate for pair in PAIRS.values() for rate in pair]
    policies = {
        f"p{n}": {"rate": rate, "paths": f"/items/{n}/", "algorithm": "fixed_window"}
        for n, rate in enumerate(rates)
    }
    for store, caches in ("Redis", None), ("Embedded", LOCMEM):
        with configured(redis, caches, POLICIES=policies), asyncio.Runner() as runner:
            handler, ahandler = BaseHandler(), BaseHandler()
            handler.load_middleware()
            ahandler.load_middleware(is_async=True)
            ways = {
                "Django's handler": handler.get_response,
                "our middleware alone": RateLimitMiddleware(bare),
                "Django's async handler": ahandler.get_response_async,
                "our async middleware alone": RateLimitMiddleware(abare),
            }
            contenders = {
                (way, rate): briefly(runner, call, f"/items/{n}/")
                for way, call in ways.items()
                for n, rate in enumerate(rates)
            }
            race(contenders, CLIENTS // BATCH)
            with CaptureQueriesContext(connection) as queries:
                took = race(contenders, ROUNDS)
            for way in ways:
                for name, pair in PAIRS.items():
                    window, quota = (took[way, rate] for rate in pair)
                    label = f"{store}, {name.lower()}, {way}"
                    rows.append([label, window, quota, f"{quota / window:.2f}", len(queries)])
    table(["Warm request", "Windows, µs", "With a quota", "Ratio", "Queries"], *rows)


@contextmanager
def rows_written():
    from django_throttlekit.quotas import rows

    written, save = [], rows.save
    with mock.patch.object(rows, "save", lambda to, some: save(to, some) or written.extend(some)):
        yield written


def writes(redis, seconds=3, ticks=30):
    from django_throttlekit import Policy, limiter
    from django_throttlekit.models import QuotaUsage
    from django_throttlekit.runtime.lifetime import current_runtime

    rows = []
    for subjects, requests in (10, 600), (10, 6000), (100, 6000), (500, 6000):
        name = f"{subjects}-{requests}"
        policy = Policy(name, "1000000/month")
        clients = cycle([ip_address(address(n)) for n in range(subjects)])
        with configured(redis), rows_written() as written:
            started = time.monotonic()
            for tick in range(1, ticks + 1):
                for client in islice(clients, requests // ticks):
                    limiter.hit(policy, client)
                time.sleep(max(started + tick * seconds / ticks - time.monotonic(), 0))
            wait_for(lambda: not current_runtime().writer.pending)
            took = time.monotonic() - started
        assert sum(row.used for row in QuotaUsage.objects.filter(policy=name)) == requests
        rows.append([subjects, round(requests / took), len(written) / took])
    table(["Active subjects", "Requests a second", "Rows written a second"], *rows)


def opening(redis, subjects=60):
    """The first request of a period, which reads the ledger, for a new customer and an old one."""
    from django_throttlekit import Policy, limiter
    from django_throttlekit.core.clock import moment, now
    from django_throttlekit.core.rates import DAY
    from django_throttlekit.models import QuotaGrant, QuotaUsage
    from django_throttlekit.policies.subjects import opaque
    from django_throttlekit.quotas.credit import FOREVER

    policy, histories = Policy("prepaid", "0/month"), [(100, 12), (1000, 36)]
    for grants, months in histories:
        for number in range(subjects):
            whose = {"policy": "prepaid", "subject": opaque(f"{grants}-{number}")}
            whose["keep_until"] = moment(FOREVER)
            QuotaGrant.objects.bulk_create(
                QuotaGrant(**whose, amount=100, lasting=True, created_at=moment(now() - n * DAY))
                for n in range(grants)
            )
            starts = [now() - 30 * DAY * n for n in range(2, months + 2)]
            QuotaUsage.objects.bulk_create(
                QuotaUsage(
                    **whose,
                    starts_at=moment(start),
                    ends_at=moment(start + 30 * DAY),
                    used=50,
                    lasting_spent=50,
                )
                for start in starts
            )
    took = {history: [] for history in histories}
    with configured(redis):
        limiter.hit(policy, "warm-up")
        for number in range(subjects):
            for grants, months in histories:
                started = time.perf_counter()
                decision = limiter.hit(policy, f"{grants}-{number}")
                took[grants, months].append((time.perf_counter() - started) * 1e6)
                assert decision.remaining == 100 * grants - 50 * months - 1
    new, old = (median(took[history]) for history in histories)
    head = "100 grants, 1 year of rows, µs", "1,000 grants, 3 years", "Ratio"
    table(["Cold request", *head], ["The first of a period", new, old, f"{old / new:.2f}"])


def paces(redis):
    rows = []
    for store, cache in ("Redis", redis.cache()), ("Embedded", LOCMEM):
        site = Site(CACHES={"default": cache})
        site.manage("migrate", "django_throttlekit")
        paced = pacing.pace(site, 110)
        site.__exit__()
        rows.append([store, f"{paced.per_second / pacing.RATE:.0%}", *paced[1:]])
    head = "Share of the rate", "Most in a second", "Most in flight", "Decisions a call"
    table(["Eight processes at 10/s, 3 in flight", *head], *rows)


if __name__ == "__main__":
    with project() as server:
        warm(server)
        writes(server)
        opening(server)
        paces(server)
