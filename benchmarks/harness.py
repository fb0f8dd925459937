"""A Django project with its own Redis, and a way to time contenders side by side."""

import io
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import django
from django.core.handlers.wsgi import WSGIRequest
from django.core.management import call_command
from django.core.signals import setting_changed
from django.test import override_settings

from tests.support.servers import Redis

ROUNDS, BATCH = 41, 200


def project_settings(redis, **more):
    return {
        "DATABASES": {
            "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": str(redis.dir / "db")}
        },
        "CACHES": {"default": redis.cache()},
        "THROTTLEKIT": {"STATE_DIR": str(redis.dir)},
        "RATELIMIT_BACKEND": "redis",
        "RATELIMIT_REDIS": {"host": "127.0.0.1", "port": redis.port},
        **more,
    }


@contextmanager
def project(**more):
    with Redis() as redis:
        os.environ["DJANGO_SETTINGS_MODULE"] = "tests.project.settings"
        os.environ["SETTINGS"] = json.dumps(project_settings(redis, **more))
        django.setup()
        call_command("migrate", verbosity=0)
        try:
            yield redis
        finally:
            # A change of this setting makes the limiter write what it holds, in any release.
            setting_changed.send(None, setting="THROTTLEKIT", value={}, enter=False)


def configured(redis, caches=None, **settings):
    more = {"CACHES": {"default": caches}} if caches else {}
    return override_settings(THROTTLEKIT={"STATE_DIR": str(redis.dir), **settings}, **more)


@contextmanager
def far(port, round_trip):
    """The port of a relay to a server, in a process of its own so that it shares no GIL with us."""
    command = [sys.executable, "-m", "tests.support.relay", str(port), str(round_trip / 2)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            yield int(relay.stdout.readline())
        finally:
            relay.kill()


def address(number):
    return f"10.{number >> 16 & 255}.{number >> 8 & 255}.{number & 255}"


def request(ip, path="/ok/"):
    return WSGIRequest(
        {"REQUEST_METHOD": "GET", "PATH_INFO": path, "REMOTE_ADDR": ip, "wsgi.input": io.BytesIO()}
    )


def timed(call, make=request, clients=100):
    """A contender: gives the mean microseconds of a batch. Its arguments are built beforehand."""
    addresses = itertools.cycle(map(address, range(clients)))

    def batch():
        arguments = [make(ip) for ip in itertools.islice(addresses, BATCH)]
        started = time.perf_counter()
        for argument in arguments:
            call(argument)
        return (time.perf_counter() - started) / BATCH * 1e6

    return batch


def race(contenders, rounds=ROUNDS):
    """Each contender's median. They take turns, in a new order each round, after one to warm up."""
    times, dice = {name: [] for name in contenders}, random.Random(0)
    for _ in range(rounds + 1):
        for name in dice.sample(list(contenders), len(contenders)):
            times[name].append(contenders[name]())
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def check_limits(name, passes, limit):
    """A contender that does not limit would be fast for nothing."""
    passed = sum(bool(passes()) for _ in range(limit + 20))
    assert passed == limit, f"{name} let {passed} through a limit of {limit}"


def table(*rows):
    head, *body = (
        [
            f"{cell:,.1f}"
            if isinstance(cell, float)
            else f"{cell:,}"
            if isinstance(cell, int)
            else cell
            for cell in row
        ]
        for row in rows
    )
    for row in head, ["---"] + ["---:"] * (len(head) - 1), *body:
        print("|", " | ".join(row), "|")
    print()
