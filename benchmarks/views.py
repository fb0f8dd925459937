"""The time that a limiter adds to a bare view."""

import asyncio
import itertools
import socket
import time
from contextlib import suppress

from django.http import HttpResponse
from django.views import View

from benchmarks import chart
from benchmarks.harness import (
    BATCH,
    address,
    check_limits,
    configured,
    far,
    project,
    race,
    request,
    table,
    timed,
)

LIMIT = 1000
RATE, MORE = f"{LIMIT}/h", ["10000/d", "100000/7d"]
POLICIES = {"site": {"rate": RATE, "paths": ["/ok/"]}, "api": {"rate": RATE}}


def bare(request):
    return HttpResponse("ok")


async def abare(request):
    return HttpResponse("ok")


def stacked(decorator, rates):
    view = bare
    for rate in rates:
        view = decorator(rate)(view)
    return view


def theirs(rates):
    from django_ratelimit.decorators import ratelimit

    return stacked(lambda rate: ratelimit(group=f"of{len(rates)}", key="ip", rate=rate), rates)


def passes(view, ip="192.0.2.1"):
    from django_ratelimit.exceptions import Ratelimited

    with suppress(Ratelimited):
        return view(request(ip)).status_code == 200


def denial(view):
    from django_ratelimit.exceptions import Ratelimited

    def call(request):
        try:
            return view(request)
        except Ratelimited as error:  # the peer is spared building its 403
            return error

    return timed(call, lambda ip: request("192.0.2.1"))


def on_loop(loop, view):
    addresses = itertools.cycle(map(address, range(100)))

    async def batch():
        requests = [request(ip) for ip in itertools.islice(addresses, BATCH)]
        started = time.perf_counter()
        for each in requests:
            await view(each)
        return (time.perf_counter() - started) / BATCH * 1e6

    return lambda: loop.run_until_complete(batch())


def baseline(name):
    return next((f"bare {kind}" for kind in ("DRF", "ninja", "class") if kind in name), "bare")


def on_redis(redis):
    from django_ratelimit.decorators import ratelimit as their_decorator
    from django_smart_ratelimit import rate_limit
    from ninja import NinjaAPI, throttling
    from rest_framework.throttling import AnonRateThrottle
    from rest_framework.views import APIView

    from django_throttlekit import Policy, ratelimit
    from django_throttlekit.drf import PolicyThrottle
    from django_throttlekit.middleware import RateLimitMiddleware
    from django_throttlekit.ninja import PolicyThrottle as NinjaThrottle

    class NinjasOwn(throttling.AnonRateThrottle):
        scope = "ninja"  # or it would share its counters with DRF's

    def api(*throttles):
        body = {
            "throttle_classes": throttles,
            "throttle_scope": "api",
            "get": lambda self, request: bare(request),
        }
        return type("Api", (APIView,), body).as_view()

    def operation(*throttles):
        ninja = NinjaAPI(urls_namespace=f"n{id(throttles)}{throttles}")
        ninja.get("/ok/", url_name="ok", throttle=list(throttles))(lambda request: bare(request))
        return next(entry.callback for entry in ninja.urls[0] if entry.name == "ok")

    class Page(View):
        def get(self, request):
            return bare(request)

    views = {
        "throttlekit, class": ratelimit(RATE)(type("Limited", (Page,), {})).as_view(),
        "throttlekit, decorator": stacked(ratelimit, [RATE]),
        "throttlekit, middleware": RateLimitMiddleware(bare),
        "throttlekit, DRF": api(PolicyThrottle),
        "throttlekit, three limits": stacked(ratelimit, [RATE, *MORE]),
        "django-ratelimit": theirs([RATE]),
        "django-ratelimit, three": theirs([RATE, *MORE]),
        "django-ratelimit, DRF": their_decorator(group="drf", key="ip", rate=RATE)(api()),
        "DRF's own": api(type("Anon", (AnonRateThrottle,), {"rate": RATE})),
        "throttlekit, ninja": operation(NinjaThrottle(Policy("ninja", RATE))),
        "ninja's own": operation(NinjasOwn(RATE)),
        "django-smart-ratelimit": rate_limit(key="ip", rate=RATE)(bare),
    }
    loop, aview = asyncio.new_event_loop(), ratelimit(RATE)(abare)
    for name, view in {**views, "async": lambda each: loop.run_until_complete(aview(each))}.items():
        check_limits(name, lambda view=view: passes(view), LIMIT)
    floor = socket.create_connection(("127.0.0.1", redis.port))
    took = race(
        {
            **{name: timed(view) for name, view in views.items()},
            "bare": timed(bare),
            "bare class": timed(Page.as_view()),
            "bare DRF": timed(api()),
            "bare ninja": timed(operation()),
            "async": on_loop(loop, aview),
            "bare async": on_loop(loop, abare),
            "unmatched": timed(
                views["throttlekit, middleware"], lambda ip: request(ip, "/items/7/")
            ),
            "denied": denial(views["throttlekit, decorator"]),
            "their denial": denial(views["django-ratelimit"]),
            "PING": timed(lambda _: (floor.sendall(b"PING\r\n"), floor.recv(99))),
        }
    )
    added = {name: took[name] - took[baseline(name)] for name in views}
    before = redis.script_calls()
    assert not any(passes(views["throttlekit, decorator"]) for _ in range(10_000))
    flood = redis.script_calls() - before
    peer, ours = added["django-ratelimit"], added["throttlekit, decorator"]
    rows = [
        (f"Allowed: {way}", added[f"throttlekit, {way}"], "django-ratelimit", peer)
        for way in ("decorator", "middleware", "DRF")
    ]
    rows += [
        (
            "Allowed: DRF",
            added["throttlekit, DRF"],
            "django-ratelimit on that DRF view",
            added["django-ratelimit, DRF"],
        ),
        ("Allowed: ninja", added["throttlekit, ninja"], "ninja's own", added["ninja's own"]),
        (
            "Allowed: three limits",
            added["throttlekit, three limits"],
            "three django-ratelimit",
            added["django-ratelimit, three"],
        ),
        (
            "Denied again and again",
            took["denied"],
            "django-ratelimit's denial",
            took["their denial"],
        ),
        ("Class-based view", added["throttlekit, class"], "our function view", ours),
        ("Async view", took["async"] - took["bare async"], "our sync view", ours),
        ("No policy matches", took["unmatched"] - took["bare"], "django-ratelimit", peer),
    ]
    single = {
        name: value
        for name, value in added.items()
        if "three" not in name and "class" not in name and name != "django-ratelimit, DRF"
    }
    return rows, flood, {**single, "PING on a plain socket": took["PING"]}


def beside_peer(name, view, path="/ok/"):
    took = race(
        {
            "ours": timed(view, lambda ip: request(ip, path)),
            "theirs": timed(theirs([RATE])),
            "bare": timed(bare),
        }
    )
    return (
        name,
        took["ours"] - took["bare"],
        "django-ratelimit",
        took["theirs"] - took["bare"],
    )


def with_overrides(redis):
    """The same view, in turns with and without overrides that are all about other clients."""
    from django_throttlekit import ratelimit
    from django_throttlekit.models import Override
    from django_throttlekit.runtime.lifetime import current_runtime

    key = f"key:{'a' * 32}"
    others = ["ip:198.51.100.1", "ip:172.16.0.0/12", "ip:2001:db8::/64", "user:7", key]
    rows = [
        {"action": action, "subject": subject, "policy": policy, "rate": "5/s" * (action == "rate")}
        for subject in [*others, f"ip:198.51.100.1+{key}"]
        for action in ("block", "allow", "rate")
        for policy in ("", "overridden")
    ]
    batch = timed(ratelimit("100000/h", group="overridden")(bare))

    def among(stored):
        def run():
            Override.objects.all()._raw_delete("default")
            Override.objects.bulk_create(Override(**row) for row in stored)
            assert bool(current_runtime().loader.load().overrides) == bool(stored)
            batch()
            return batch()

        return run

    with configured(redis):
        took = race({"some": among(rows), "none": among([]), "bare": timed(bare)})
        among([])()
    some, none = (took[name] - took["bare"] for name in ("some", "none"))
    return "Unrelated overrides of every kind", some, "no overrides", none


def at_a_distance(redis):
    from django_throttlekit import ratelimit

    with (
        far(redis.port, 0.001) as port,
        configured(redis, redis.cache(LOCATION=f"redis://127.0.0.1:{port}/0")),
    ):
        cases = {"one limit": [RATE], "three limits": [RATE, *MORE]}
        contenders = {"bare": timed(bare)}
        for name, rates in cases.items():
            contenders[name] = timed(stacked(ratelimit, rates))
            contenders[f"their {name}"] = timed(theirs(rates))
        took = race(contenders, rounds=5)
    return [
        (
            f"Redis 1 ms away: {name}",
            took[name] - took["bare"],
            "django-ratelimit",
            took[f"their {name}"] - took["bare"],
        )
        for name in cases
    ]


def main(redis):
    from django.conf import settings
    from django.test import override_settings

    from django_throttlekit import ratelimit
    from django_throttlekit.middleware import RateLimitMiddleware
    from django_throttlekit.runtime.lifetime import current_runtime

    with configured(redis, POLICIES=POLICIES):
        rows, flood, added = on_redis(redis)
    with configured(redis, POLICIES={"login": {"rate": RATE, "views": ["signin"]}}):
        rows.append(
            beside_peer(
                "No policy matches, some name views", RateLimitMiddleware(bare), "/items/7/"
            )
        )
    caches = {**settings.CACHES, "none": {"BACKEND": "django.core.cache.backends.dummy.DummyCache"}}
    with override_settings(CACHES=caches), configured(redis, CACHE="none"):
        view = ratelimit(RATE)(bare)
        assert current_runtime().stores.primary.store.name == "embedded"
        check_limits("embedded", lambda: passes(view), LIMIT)
        assert all(passes(view, address(n % 100)) for n in range(100 * 100))
        rows.append(beside_peer("Embedded store, from 100 hits a subject", view))
    rows += [with_overrides(redis), *at_a_distance(redis)]

    table(
        ["Case", "Ours, µs", "Compared with", "µs", "Ratio"],
        *([name, ours, peer, other, f"{ours / other:.2f}"] for name, ours, peer, other in rows),
    )
    table(
        ["Peer, allowed", "µs"],
        *(
            item
            for item in added.items()
            if "throttlekit" not in item[0] and item[0] != "django-ratelimit"
        ),
    )
    print(f"Redis calls in a flood of 10,000 denied requests: {flood}.")
    chart.bars("overhead.svg", "Microseconds added to an allowed request, on Redis", added)


if __name__ == "__main__":
    with project() as server:
        main(server)
