"""Whole servers under wrk."""

import re
import statistics
import subprocess

from benchmarks.harness import check_limits, project_settings, table
from tests.support.programs import need
from tests.support.servers import Redis
from tests.support.site import Site

LIMITERS = ["none", "throttlekit", "django-ratelimit"]


def wrk(url):
    command = [
        need("wrk"),
        "--threads",
        "1",
        "--connections",
        "8",
        "--duration",
        "3s",
        "--latency",
        url,
    ]
    out = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "Non-2xx" not in out, out
    p99, unit = re.search(r"99%\s+([\d.]+)(\w+)", out).groups()
    return float(re.search(r"Requests/sec:\s+([\d.]+)", out)[1]), float(p99) * {
        "us": 0.001,
        "ms": 1,
        "s": 1000,
    }[unit]


def measure(redis, server):
    settings = project_settings(
        redis,
        ROOT_URLCONF="benchmarks.urls",
        MIDDLEWARE=[],
        SILENCED_SYSTEM_CHECKS=["admin.E408", "admin.E409", "admin.E410"],
    )
    arguments = ["--threads", "1"] if server == "gunicorn" else []
    with Site(server, 2, arguments, **settings) as site:
        for name in LIMITERS[1:]:
            check_limits(
                name, lambda name=name: site.request(f"/{server}/{name}/tight").status == 200, 5
            )
        rounds = [
            [wrk(f"http://127.0.0.1:{site.port}/{server}/{name}") for name in LIMITERS]
            for _ in range(5)
        ]
    results = [
        [statistics.median(v) for v in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    ]
    for name, (rate, p99) in zip(LIMITERS, results, strict=True):
        yield f"{server}, {name}", round(rate), f"{rate / results[0][0]:.2f}", p99


if __name__ == "__main__":
    with Redis() as running:
        rows = [*measure(running, "gunicorn"), *measure(running, "uvicorn")]
    table(["Server, limiter", "Requests a second", "Share of no limiter", "p99, ms"], *rows)
