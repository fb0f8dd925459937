"""Many subjects, many overrides and policies, and a flood of distinct denials."""

import random
import re
import statistics
import time
from ipaddress import ip_address
from pathlib import Path

from benchmarks.harness import address, configured, project, race, request, table, timed
from benchmarks.views import POLICIES, bare
from django_throttlekit import Policy, limiter
from django_throttlekit.runtime.lifetime import current_runtime, discard_runtime
from tests.support.servers import Redis


def resident_mb():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def denied_subjects():
    from django.db.models import Sum

    from django_throttlekit.models import Denial

    policy = Policy("none", "0/h")
    limiter.hit(policy, "warm")
    before = peak = resident_mb()
    for number in range(1_000_000):
        limiter.hit(policy, ip_address(address(number)))
        peak = peak if number % 1000 else max(peak, resident_mb())
    discard_runtime()
    assert Denial.objects.aggregate(total=Sum("count"))["total"] == 1_000_001
    return peak - before


def live_subjects(redis):
    policy, dice, batches = Policy("p", "1000/day"), random.Random(0), {}
    with Redis() as big:
        for count, server in (1000, redis), (1_000_000, big):
            with configured(redis, server.cache()):
                server.call("FLUSHALL")
                for number in range(count):
                    limiter.hit(policy, number)
            hit = timed(
                lambda subject: limiter.hit(policy, subject),
                lambda _, count=count: dice.randrange(count),
            )

            def batch(server=server, hit=hit):
                with configured(redis, server.cache()):
                    hit()  # to connect
                    return hit()

            batches[count] = batch
        assert big.call("DBSIZE") >= 1_000_000
        return race(batches).values()


def stored_rows():
    from django_throttlekit.middleware import RateLimitMiddleware
    from django_throttlekit.models import Override, StoredPolicy

    view = RateLimitMiddleware(bare)
    view(request("192.0.2.1"))
    loader = current_runtime().loader
    empty = loader.snapshot
    kinds = ["ip:100.{}.{}.1", "ip:101.{}.{}.0/24", "ip:2001:db8:{:x}:{:x}::/64", "user:{}-{}"]
    subjects = (kinds[n % 4].format(*divmod(n // 4 + 256, 256)) for n in range(100_000))
    Override.objects.bulk_create(Override(action="block", subject=subject) for subject in subjects)
    StoredPolicy.objects.bulk_create(
        StoredPolicy(name=f"p{n}", rate="5/min", paths=[f"/other/{n}/*"]) for n in range(1000)
    )
    loader.thread.stop()
    full = loader.load()
    assert len(full.rows) == 1000
    assert view(request("101.2.3.4")).status_code == 403
    limited = timed(view)

    def under(snapshot):
        loader.snapshot = snapshot
        return limited()

    took = race({"empty": lambda: under(empty), "full": lambda: under(full), "bare": timed(bare)})
    return took["empty"] - took["bare"], took["full"] - took["bare"]


def changes():
    """The CPU milliseconds of a worker's loads, among the rows that `stored_rows` left."""
    from django_throttlekit.models import Override, StoredPolicy
    from django_throttlekit.runtime.loader import Loader

    StoredPolicy.objects.all().delete()  # so that a full load is of the overrides alone

    def took(loader, thorough):
        started = time.process_time()
        loader.load(thorough)
        return (time.process_time() - started) * 1000

    rounds = []
    for number in range(7):
        loader = Loader({}, current_runtime().stores)
        full = took(loader, True)
        override = Override.objects.get(subject=f"user:{10 * number + 1}-7")
        override.action = "allow"
        override.save()
        changed = took(loader, False)
        assert [r.action for r in loader.snapshot.overrides.get(override.subject)] == ["allow"]
        override.delete()
        deleted = took(loader, False)
        assert not loader.snapshot.overrides.get(override.subject)
        rounds.append([full, changed, deleted, took(loader, True)])
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def main(redis):
    growth = denied_subjects()
    few, many = live_subjects(redis)
    with configured(redis, POLICIES=POLICIES):
        empty, full = stored_rows()
        load, changed, deleted, look = changes()
    table(
        ["Case", "Without, µs", "With", "Ratio"],
        ["1,000,000 live subjects, against 1,000", few, many, f"{many / few:.2f}"],
        ["100,000 overrides and 1,000 other policies", empty, full, f"{full / empty:.2f}"],
    )
    table(
        ["Among 100,000 overrides", "A worker's CPU, ms", "Against a full load"],
        *(
            [case, cost, f"{cost / load:.3f}"]
            for case, cost in [
                ("A full load", load),
                ("One is changed", changed),
                ("One is deleted", deleted),
                ("The periodic look for unannounced changes", look),
            ]
        ),
    )
    print(f"1,000,000 distinct denied subjects grew the worker by {growth:.0f} MB.")


if __name__ == "__main__":
    with project() as server:
        main(server)
