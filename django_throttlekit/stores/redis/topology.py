"""Which server holds a subject, and how to connect to it, read from the cache's own settings."""

import binascii
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from django.core.cache.backends.base import BaseCache

from django_throttlekit.compat.redis import cache_client, forced_primary_host, server_urls
from django_throttlekit.stores.base import NotApplied, StoreError
from django_throttlekit.stores.redis.node import Connection, Node

Address = tuple[str, int]  # a host and a port
Build = Callable[..., Connection]  # makes a connection; `host` and `port` may say where to

_SLOTS = 16384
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


def _builder(pool: Any, timeout: float, without: str = "") -> Build:
    """A maker of connections like the pool's, with our timeouts and `without` one argument."""
    modules = [cls.__module__ for cls in type(pool).__mro__]
    library = "valkey" if "valkey.connection" in modules else "redis"
    arguments = _arguments(library, pool.connection_kwargs, timeout)
    arguments.pop(without, None)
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
    arguments = _arguments(library, theirs.sentinel_kwargs, timeout)
    addresses = _addresses(theirs)

    def find() -> dict[str, Any]:
        nonlocal addresses
        # A manager for each look-up: it reorders its sentinels as it asks, and threads that share
        # one can miss the only sentinel that is up.
        manager = type(theirs)(addresses, theirs.min_other_sentinels, arguments)
        try:
            host, port = manager.discover_master(pool.service_name)
        except Exception:
            addresses = addresses[1:] + addresses[:1]
            raise
        finally:
            for sentinel in manager.sentinels:
                sentinel.close()
        addresses = _addresses(manager)
        return {"host": forced_primary_host(theirs) or host, "port": port}

    return find


def _addresses(manager: Any) -> list[Address]:
    given = [sentinel.connection_pool.connection_kwargs for sentinel in manager.sentinels]
    return [(arguments["host"], arguments["port"]) for arguments in given]


class Topology:
    """The primaries, and which holds what. Replicas are never asked."""

    def __init__(self, only: Node | None = None) -> None:
        self.only = only  # if there is just one, perhaps found through Sentinel
        self._nodes = {"": only} if only else {}

    def known(self, key: str) -> Node | None:
        """The node that holds a key, if that can be told without asking a server."""
        return self.only

    def node(self, key: str) -> Node:
        if not self.known(key):
            self.refresh()
        found = self.known(key)
        assert found
        return found

    def nodes(self) -> list[Node]:
        """The nodes that hold keys."""
        return list(self._nodes.values())

    def refresh(self) -> None:
        """Learn anew which node holds what."""

    def close(self) -> None:
        for node in list(self._nodes.values()):
            node.close()


class Shards(Topology):
    def __init__(self, client: Any, timeout: float) -> None:
        super().__init__()
        self._url = client.get_server_name
        # A node's name is logged, so it is not its URL, which may hold a password.
        self._nodes = {
            url: Node(f"shard {number}", _builder(server.connection_pool, timeout), timeout)
            for number, (url, server) in enumerate(client.connect().items(), 1)
        }

    def known(self, key: str) -> Node:
        return self._nodes[self._url(key)]


class Cluster(Topology):
    def __init__(
        self, pools: list[Any], timeout: float, remap: Callable[[str, int], Address] | None = None
    ) -> None:
        """`pools` are of some of the nodes. `remap` gives the way to an address that they name."""
        super().__init__()
        self._build = _builder(pools[0], timeout, "redis_connect_func")  # the cluster client's own
        self._timeout, self._remap = timeout, remap
        self._owners: list[Node] = []  # of each slot
        self._informant: Node | None = None  # the node that gave the last map
        for given in (pool.connection_kwargs for pool in pools):
            self._node_at(given["host"], given.get("port", 6379))

    def at(self, host: str, port: int, named_by: Node) -> Node:
        """The node at an address that another has named. An empty host means that node's own."""
        if not host:
            return self._node_at(named_by.name.rpartition(":")[0], port)
        return self._node_at(*self._remap(host, port) if self._remap else (host, port))

    def known(self, key: str) -> Node | None:
        tag = key.partition("{")[2].partition("}")[0]
        slot = binascii.crc_hqx((tag or key).encode(), 0) % _SLOTS
        return self._owners[slot] if self._owners else None

    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(self._owners))

    def refresh(self) -> None:
        reason = ""
        for node in sorted(self._nodes.values(), key=lambda each: each is not self._informant):
            try:
                self._owners, self._informant = self._map(node), node
                return
            except StoreError as error:
                reason = str(error)
        raise NotApplied(reason)

    def _node_at(self, host: str, port: int) -> Node:
        name, build = f"{host}:{port}", partial(self._build, host=host, port=port)
        return self._nodes.get(name) or self._nodes.setdefault(
            name, Node(name, build, self._timeout)
        )

    def _map(self, asked: Node) -> list[Node]:
        owners = [asked] * _SLOTS
        for first, last, (host, port, *_), *_ in asked.ask("CLUSTER", "SLOTS"):
            owner = self.at((host or b"").decode(), port, asked)
            owners[first : last + 1] = [owner] * (last + 1 - first)
        return owners


def _valkey_pools(client: Any) -> list[Any]:
    """Build pools without django-valkey's cluster client, which connects with no timeout."""
    valkey = import_module("valkey")
    given = valkey.cluster.cleanup_kwargs(**client.connection_factory.base_client_cls_kwargs)
    if given.pop("ssl", False):
        given["connection_class"] = valkey.SSLConnection
    given.pop("nodes_flag", None)
    given.setdefault("password", client.connection_factory.options.get("PASSWORD"))
    return [valkey.ConnectionPool.from_url(url, **given) for url in server_urls(client)]


def topology(cache: BaseCache, timeout: float) -> Topology:
    """Read a cache's topology. That may block or fail, since a cluster client connects at once."""
    client = cache_client(cache)
    if hasattr(client, "get_server_name"):
        return Shards(client, timeout)
    if any(cls.__name__ == "DefaultClusterClient" for cls in type(client).__mro__):
        return Cluster(_valkey_pools(client), timeout)
    primary = client.get_client(write=True)
    if hasattr(primary, "get_primaries"):  # a cluster client, from a connection factory
        clients = map(primary.get_redis_connection, primary.get_primaries())
        pools = [each.connection_pool for each in clients]
        return Cluster(pools, timeout, primary.nodes_manager.remap_host_port)
    return Topology(Node("", _builder(primary.connection_pool, timeout), timeout))
