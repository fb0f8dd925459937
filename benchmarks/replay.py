"""Replay, beside reading alone."""

import io
import json
import random
import resource
import time
from collections import deque
from datetime import UTC, datetime
from ipaddress import ip_address

from django.core.management import call_command

from benchmarks.harness import project, table
from django_throttlekit.replay.logs import Reader
from tests.support.logs import Request, as_alb, as_caddy, as_combined

AGENT = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Safari/537.36"
SCRAPERS, FIRST_ADDRESS = 5, ip_address("11.0.0.0")


def requests(count, clients):
    """Twenty a second. Visitors come and go, and a few scrapers make three in ten."""
    dice = random.Random(0)
    for n in range(count):
        client = dice.randrange(SCRAPERS) if n % 10 < 3 else SCRAPERS + n * clients // count
        moment = datetime.fromtimestamp(1_800_000_000 + n // 20, UTC)
        target = f"/items/{dice.randrange(5000)}/?a=1"
        yield Request(moment, str(FIRST_ADDRESS + client), "GET", target, 200, AGENT)


def measure(path, name, write, lines, clients, rate):
    with open(path, "w") as log:
        log.writelines(write(request) + "\n" for request in requests(lines, clients))
    started, out = time.perf_counter(), io.StringIO()
    deque(Reader([path], "X_FORWARDED_FOR", lambda text: None), 0)
    read = time.perf_counter()
    call_command("throttlekit", "replay", path, "--rate", rate, "--json", stdout=out)
    reading, replaying = read - started, time.perf_counter() - read
    [policy] = json.loads(out.getvalue())["policies"]
    assert policy["requests"] == lines and policy["denied"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return name, lines, policy["clients"], rate, reading, replaying, replaying / reading, peak


if __name__ == "__main__":
    cases = [
        ("Combined", as_combined, 100_000, 10_000, "60/min"),
        ("Caddy", as_caddy, 100_000, 10_000, "60/min"),
        ("ALB", as_alb, 100_000, 10_000, "60/min"),
        ("Combined", as_combined, 600_000, 600_000, "1000/day"),
    ]
    with project() as server:
        rows = [measure(str(server.dir / "access.log"), *case) for case in cases]
    table(
        ["Log", "Lines", "Clients", "Rate", "Reading, s", "Replay, s", "Ratio", "Peak memory, MB"],
        *rows,
    )
