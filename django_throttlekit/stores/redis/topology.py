"""Which server holds a subject, and how to connect to it, read from the cache's own settings."""

import binascii
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from django_throttlekit.stores.redis.node import Node, within

# What ties the library's connection arguments to its own pool, or makes it retry.
_NOT_OURS = (
    "maint",
    "orig_",
    "oss_cluster",
    "himport_registry",
    "connection_pool",
    "parser_class",
    "retry_on_",
)


def _arguments(library: str, given: dict[str, Any], timeout: float) -> dict[str, Any]:
    retry, backoff = import_module(f"{library}.retry"), import_module(f"{library}.backoff")
    return {
        **{name: value for name, value in given.items() if not name.startswith(_NOT_OURS)},
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": retry.Retry(backoff.NoBackoff(), 0),
        "protocol": 2,
        "health_check_interval": 0,
        "decode_responses": False,
    }


def _builder(pool: Any, timeout: float) -> Callable[..., Any]:
    """A maker of connections like the pool's, with our timeouts."""
    modules = [cls.__module__ for cls in type(pool).__mro__]
    library = "valkey" if "valkey.connection" in modules else "redis"
    arguments = _arguments(library, pool.connection_kwargs, timeout)
    if not hasattr(pool, "sentinel_manager"):
        return partial(pool.connection_class, **arguments)
    plain = import_module(f"{library}.connection")
    kind = (
        plain.SSLConnection
        if issubclass(pool.connection_class, plain.SSLConnection)
        else plain.Connection
    )
    find = _primary_finder(library, pool, timeout)
    return lambda: kind(**{**arguments, **find()})


def _primary_finder(library: str, pool: Any, timeout: float) -> Callable[[], dict[str, Any]]:
    theirs = pool.sentinel_manager
    # Half the time, so that one hung sentinel leaves time to ask the next.
    arguments = _arguments(library, theirs.sentinel_kwargs, timeout / 2)
    places = _places(theirs)

    def find() -> dict[str, Any]:
        nonlocal places
        # A manager for each look-up: it reorders its sentinels as it asks, and threads that share
        # one can miss the only sentinel that is up.
        manager = type(theirs)(places, theirs.min_other_sentinels, arguments)
        try:
            host, port = manager.discover_master(pool.service_name)
        except Exception:
            places = places[1:] + places[:1]
            raise
        finally:
            for sentinel in manager.sentinels:
                sentinel.close()
        places = _places(manager)
        return {"host": getattr(theirs, "_force_master_ip", None) or host, "port": port}

    return find


def _places(manager: Any) -> list[tuple[str, int]]:
    given = [sentinel.connection_pool.connection_kwargs for sentinel in manager.sentinels]
    return [(arguments["host"], arguments["port"]) for arguments in given]


class Topology:
    """One primary, perhaps found through Sentinel. Replicas are never asked."""

    only: Node | None = None  # if there is just one

    def __init__(self, client: Any, timeout: float) -> None:
        self.only = Node(_builder(client.get_client(write=True).connection_pool, timeout), timeout)
        self._nodes = {"": self.only}

    def node(self, key: str) -> Node:
        return self._nodes[""]

    def close(self) -> None:
        for node in list(self._nodes.values()):
            node.close()


class Shards(Topology):
    def __init__(self, client: Any, timeout: float) -> None:
        self._name = client.get_server_name
        self._nodes = {
            name: Node(_builder(server.connection_pool, timeout), timeout)
            for name, server in client.connect().items()
        }

    def node(self, key: str) -> Node:
        return self._nodes[self._name(key)]


class Cluster(Topology):
    def __init__(self, client: Any, timeout: float) -> None:
        # The library's cluster client connects as it is built, with no timeout, so it is not used.
        valkey = import_module("valkey")
        given = valkey.cluster.cleanup_kwargs(**client.connection_factory.base_client_cls_kwargs)
        if given.pop("ssl", False):
            given["connection_class"] = valkey.SSLConnection
        given.pop("nodes_flag", None)
        given.setdefault("password", client.connection_factory.options.get("PASSWORD"))
        pools = [valkey.ConnectionPool.from_url(url, **given) for url in client._server]
        self._build, self._timeout = _builder(pools[0], timeout), timeout
        self._nodes = {}
        self._owners: list[Node] = []  # of each slot
        self._turn = 0
        for pool in pools:
            self.at(pool.connection_kwargs["host"], pool.connection_kwargs.get("port", 6379))

    def at(self, host: str, port: int) -> Node:
        node = Node(partial(self._build, host=host, port=port), self._timeout)
        return self._nodes.setdefault(f"{host}:{port}", node)

    def node(self, key: str) -> Node:
        owners = self._owners = self._owners or within(self._timeout, self._map)
        tag = key.partition("{")[2].partition("}")[0]
        return owners[binascii.crc_hqx((tag or key).encode(), 0) % len(owners)]

    def forget(self) -> None:
        self._owners = []

    def close(self) -> None:
        self._turn += 1  # after a failure, ask another node for the map
        self.forget()
        super().close()

    def _map(self) -> list[Node]:
        nodes = list(self._nodes.values())
        asked = nodes[self._turn % len(nodes)]
        connection = asked.build()
        try:
            connection.send_command("CLUSTER", "SLOTS")
            ranges = connection.read_response()
        finally:
            connection.disconnect()
        owners = [asked] * 16384
        for first, last, (host, port, *_), *_ in ranges:
            owner = self.at(host.decode() if host else connection.host, port)
            owners[first : last + 1] = [owner] * (last + 1 - first)
        return owners


def topology(cache: Any, timeout: float) -> Topology:
    client = cache.client if hasattr(type(cache), "client") else cache._cache
    if hasattr(client, "get_server_name"):
        return Shards(client, timeout)
    if any(cls.__name__ == "DefaultClusterClient" for cls in type(client).__mro__):
        return Cluster(client, timeout)
    return Topology(client, timeout)
