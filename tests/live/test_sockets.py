"""A real WebSocket client against uvicorn and Daphne."""

import itertools
import socket
import sys
import time
from contextlib import ExitStack, suppress

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.samples import load, samples
from tests.support.servers import Server, wait_for
from tests.support.site import Site

SETTINGS = load(samples("docs/channels.md", "A chat socket")["settings.py"]).THROTTLEKIT
addresses = (f"198.51.100.{n}" for n in itertools.count())


class Chat(Site):
    def command(self):
        options = ["--no-proxy-headers"] if self.server == "uvicorn" else []
        place = ["--port", str(self.port), "tests.project.sockets:application"]
        return [sys.executable, "-m", self.server, *options, *place]

    def ready(self):
        return Server.ready(self)

    def open(self, ip, room="lobby"):
        url = f"ws://127.0.0.1:{self.port}/chat/{room}/"
        return connect(url, additional_headers={"X-Forwarded-For": ip}, proxy=None)

    def refusal(self, ip):
        """The answer to a handshake, or None if it is accepted."""
        try:
            with self.open(ip):
                return None
        except InvalidStatus as error:
            return error.response

    @property
    def refusing(self):
        """The status of a refused handshake, and the code that a socket is closed with."""
        return (429, 1008) if self.server == "uvicorn" else (403, 4008)


@pytest.fixture(scope="module", params=["uvicorn", "daphne"])
def site(request):
    with Chat(request.param, 1, THROTTLEKIT=SETTINGS) as running:
        yield running
        assert "Traceback" not in running.log()


def echo(client, text="hello"):
    """The answer to a message, or the code that the socket is closed with."""
    try:
        client.send(text)
        return client.recv(20)
    except ConnectionClosed as error:
        return error.rcvd.code


def test_connects_are_limited_and_audited(site):
    ip = next(addresses)
    for _ in range(30):
        wait_for(lambda: site.refusal(ip) is None)  # a closed socket's slot takes a moment
    refusal = site.refusal(ip)
    assert refusal.status_code == site.refusing[0]
    if site.server == "uvicorn":
        assert (refusal.headers["X-RateLimit-Limit"], b"sockets" in refusal.body) == ("30", True)
    audited = f"SELECT route FROM django_throttlekit_denial WHERE ip = '{ip}'"
    assert wait_for(lambda: site.query(audited))[0] == ("chat/<room>/",)


def test_open_sockets_are_limited_and_a_dropped_one_frees_its_slot(site):
    ip = next(addresses)
    with ExitStack() as stack:
        first, *_ = (stack.enter_context(site.open(ip)) for _ in range(3))
        assert site.refusal(ip).status_code == site.refusing[0]
        with suppress(OSError):
            first.socket.shutdown(socket.SHUT_RDWR)  # with no closing handshake
        wait_for(lambda: site.refusal(ip) is None)


def test_messages_are_limited_across_a_clients_sockets(site):
    ip = next(addresses)
    with site.open(ip) as one, site.open(ip) as two:
        answers = [echo(client) for _ in range(10) for client in (one, two)]
        assert [*answers, echo(one)] == ["hello"] * 20 + [site.refusing[1]]


def test_a_consumer_can_give_the_limiter_its_scope(site):
    ip = next(addresses)
    with site.open(ip) as lobby, site.open(ip, "attic") as attic:
        answers = [echo(client, "HI") for client in (lobby, attic, lobby)]
    assert answers == ["HI", "HI", "Please do not shout."]


@pytest.mark.parametrize("policy", ["", "sockets"])
def test_a_block_closes_a_socket_at_its_next_message(site, policy):
    ip = next(addresses)
    with site.open(ip) as client:
        assert echo(client) == "hello"
        site.manage("throttlekit", "block", "--ip", ip, "--policy", policy)
        time.sleep(2)  # the time in which every worker obeys
        assert echo(client) == site.refusing[1]


def test_a_plan_outlives_a_connection_that_the_database_ends(postgres):
    database = postgres.database(CONN_MAX_AGE=600, CONN_HEALTH_CHECKS=True)
    planned = {"key": "ip", "plan": "tests.project.plans.by_query"}
    policies = {**SETTINGS["POLICIES"], "sockets": planned, "chat": planned}
    end_connections = (
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        f"WHERE datname = '{database['NAME']}'"
    )
    settings = {"DATABASES": {"default": database}, "THROTTLEKIT": {"POLICIES": policies}}
    with Chat("uvicorn", 1, **settings) as site, site.open(next(addresses)) as client:
        assert postgres.query(end_connections)
        assert site.refusal(next(addresses)) is None
        postgres.query(end_connections)
        assert echo(client) == "hello"
