"""A crowd of five times the site's capacity, through nginx to gunicorn, under each limit."""

import asyncio
import itertools
import math
import os
import random
import resource
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

from benchmarks.chart import save
from benchmarks.harness import table
from tests.support.nginx import Nginx
from tests.support.samples import samples
from tests.support.site import Site

WORKERS, THREADS = 2, {"Sync workers": 1, "Threads": 4}
CAPACITY, CHECKOUTS = 40, 5  # requests a second
CROWD, CALM = 5 * CAPACITY, CAPACITY / 3
SECONDS, PATIENCE = 8, 5  # the length of a run, and how long a client waits for its answer
LIMITS = {
    "none": "No limit",
    "address": "60/min by address",
    "cap": "concurrency",
    "wait": "max_wait",
}

# Linux gives all of 127.0.0.0/8 to the loopback interface, so nginx sees each client's own address.
addresses = (f"127.1.{number // 250}.{number % 250 + 1}" for number in itertools.count())


class Answer(NamedTuple):
    is_checkout: bool
    sent: float  # seconds into the run
    took: float
    work: float  # the seconds that its view needs
    status: int | None  # None if the client gave up


class Shop(Site):
    """Each limit covers a search path of its own. None covers the checkout."""

    def __init__(self, threads, clock_error):
        self.slots, self.clock_error = WORKERS * threads, clock_error
        policies = {
            "address": {"rate": "60/min"},
            "cap": {"concurrency": self.slots * 3 // 4, "key": "global"},
            "wait": {"max_wait": "200ms"},
        }
        for name, policy in policies.items():
            policy["paths"] = [f"/search/{name}"]
        super().__init__(
            workers=WORKERS,
            arguments=["--threads", str(threads), "--config", "python:benchmarks.crowd_site"],
            ROOT_URLCONF="benchmarks.crowd_site",
            THROTTLEKIT={"POLICIES": policies},
        )

    def environment(self):
        return {**super().environment(), "CLOCK_ERROR": str(self.clock_error)}


class Run(NamedTuple):
    answers: list[Answer]
    slots: int

    def served(self, checkouts):
        """How many checkouts, or else searches, were served, and how many were sent."""
        statuses = [each.status for each in self.answers if each.is_checkout == checkouts]
        return statuses.count(200), len(statuses)

    def checkout_p95(self):
        times = sorted(
            a.took if a.status == 200 else math.inf for a in self.answers if a.is_checkout
        )
        p95 = times[math.ceil(0.95 * len(times)) - 1]
        return f"{p95:.2f}" if p95 < math.inf else f"over {PATIENCE}"

    def useful_work(self):
        """The share of the workers' time that went into answers which a client received."""
        done = (a.work for a in self.answers if a.status == 200 and a.sent + a.took <= SECONDS)
        return sum(done) / (self.slots * SECONDS)


async def get(port, path):
    reader, writer = await asyncio.open_connection(
        "127.0.0.1", port, local_addr=(next(addresses), 0)
    )
    with closing(writer):
        writer.write(f"GET {path} HTTP/1.0\r\nHost: shop\r\n\r\n".encode())
        return int((await reader.read()).split()[1])


async def send(shop, port, limit, rate, slowdown=1, restart=False):
    """Sends each request at its time, whether or not the earlier ones have been answered."""
    dice, began = random.Random(0), time.time()

    async def visit(at, is_checkout):
        await asyncio.sleep(began + at - time.time())
        work = shop.slots / CAPACITY * (slowdown if at > SECONDS / 2 else 1)
        path = "/checkout" if is_checkout else f"/search/{limit}"
        query = f"?seconds={work}&until={began + SECONDS + PATIENCE}"
        try:
            status = await asyncio.wait_for(get(port, path + query), PATIENCE)
        except TimeoutError:
            status = None
        return Answer(is_checkout, at, time.time() - began - at, work, status)

    if restart:
        asyncio.get_running_loop().call_later(SECONDS / 3, shop.process.send_signal, signal.SIGHUP)
    visits = [visit(number / CHECKOUTS, True) for number in range(CHECKOUTS * SECONDS)]
    for _ in range(round((rate - CHECKOUTS) * SECONDS)):
        visits.append(visit(dice.uniform(0, SECONDS), False))
    return Run(await asyncio.gather(*visits), shop.slots)


@contextmanager
def serving(threads, clock_error=0):
    """Gives a function that makes one run. The workers have loaded Django, and are idle."""
    location = samples("docs/under-attack.md", "A crowd of crawlers")["nginx"]
    with Shop(threads, clock_error) as shop, Nginx(location, shop) as nginx:

        def run(limit, rate, **events):
            shop.everywhere("/checkout?until=0", 200, 30)  # which waits for the last run's queue
            time.sleep(0.2)
            return asyncio.run(send(shop, nginx.port, limit, rate, **events))

        yield run


def measure(threads):
    """The runs of one server: under each limit, and under `max_wait` as things go wrong."""
    by_limit, by_trouble = {}, {}
    with serving(threads) as run:
        for limit, name in LIMITS.items():
            by_limit[name] = run(limit, CALM), run(limit, CROWD)
        by_trouble["the views turn four times slower"] = None, run("wait", CROWD, slowdown=4)
        by_trouble["the workers restart"] = None, run("wait", CROWD, restart=True)
    for error, name in (60, "ahead"), (-60, "behind"):
        with serving(threads, error) as run:
            by_trouble[f"the proxy is a minute {name}"] = run("wait", CALM), run("wait", CROWD)
    return by_limit, by_trouble


def print_table(heading, runs_by_server):
    def row(name, calm, crowd):
        checkouts = "{} of {}".format(*crowd.served(checkouts=True))
        searches = "{} of {}".format(*calm.served(checkouts=False)) if calm else ""
        return name, checkouts, crowd.checkout_p95(), f"{crowd.useful_work():.0%}", searches

    table(
        [
            heading,
            "Crowd: checkouts served",
            "Their p95, s",
            "Useful work",
            "Calm: searches served",
        ],
        *(
            row(f"{server}, {name}", *runs)
            for server, cases in runs_by_server.items()
            for name, runs in cases.items()
        ),
    )


def draw(runs_by_server):
    title = "Five times the site's capacity, each request from a new address"
    shapes = [f'<text x="12" y="22" font-weight="bold">{title}</text>']
    columns = {160: "Checkouts served in the crowd", 430: "Searches served on a calm day"}
    shapes += [f'<text x="{x}" y="50">{heading}</text>' for x, heading in columns.items()]
    y = 50
    for server, cases in runs_by_server.items():
        y += 22
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">{server}</text>')
        for name, (calm, crowd) in cases.items():
            y += 24
            colour = "#2b7a3d" if name == "max_wait" else "#888"
            shapes.append(f'<text x="150" y="{y}" text-anchor="end">{name}</text>')
            figures = crowd.served(checkouts=True), calm.served(checkouts=False)
            for x, (served, sent) in zip(columns, figures, strict=True):
                bar = f'<rect x="{x}" y="{y - 14}" height="18"'
                shapes += [
                    f'{bar} width="190" fill="#e8e8e8"/>',
                    f'{bar} width="{190 * served / sent:.0f}" fill="{colour}"/>',
                    f'<text x="{x + 196}" y="{y}">{served} of {sent}</text>',
                ]
        y += 6
    note = f"nginx and gunicorn, runs of {SECONDS} s. Only searches are limited."
    note += f" A client gives up after {PATIENCE} s."
    shapes.append(f'<text x="12" y="{y + 24}" font-size="12" fill="#555">{note}</text>')
    save("crowd.svg", 700, y + 36, shapes)


if __name__ == "__main__":
    # A thousand clients wait at once, and nginx has two sockets for each.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, most_files), most_files))
    with ProcessPoolExecutor(len(THREADS)) as pool:  # the views sleep, so both servers fit at once
        limits, troubles = zip(*pool.map(measure, THREADS.values()), strict=True)
    by_server = dict(zip(THREADS, limits, strict=True))
    print_table("Server, limit on searches", by_server)
    print_table("With max_wait", dict(zip(THREADS, troubles, strict=True)))
    if os.environ.get("DRAW"):
        draw(by_server)
