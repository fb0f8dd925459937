"""The client's address, found through the proxies that are trusted."""

import ipaddress
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from django_throttlekit.errors import log_seldom

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

PRIVATE = [
    ipaddress.ip_network(network)
    for network in (
        *("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16"),
        *("100.64.0.0/10", "::1", "fc00::/7", "fe80::/10"),
    )
]
_WITH_PORT = re.compile(r"\[(.*)\](?::\d+)?|([^:]*):\d+")
_FORWARDED_FOR = re.compile(r'\bfor="?([^;"]*)', re.IGNORECASE)  # RFC 7239
_MAX_HOPS, _MAX_CACHED = 32, 4096


def parse_address(text: str) -> Address | None:
    """An address as servers and proxies write it, or None."""
    text = text.strip()[:200]
    if match := _FORWARDED_FOR.search(text):
        text = match[1]
    if match := _WITH_PORT.fullmatch(text):
        text = match[1] or match[2] or ""
    try:
        address = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def parse_network(value: object, ipv6_prefix: int = 128) -> Network:
    """A network, or a lone address as the network that it is counted by."""
    text, slash, length = "".join(str(value).split()).partition("/")
    address = parse_address(text)
    if address is None:
        raise ValueError(value)
    if not slash:
        length = str(ipv6_prefix if address.version == 6 else 32)
    elif address.version == 4 and "::" in text:
        length = str(int(length) - 96)
    return ipaddress.ip_network(f"{address}/{length}", strict=False)


def network_subject(network: Network) -> str:
    return f"ip:{network.network_address if network.num_addresses == 1 else network}"


@dataclass(frozen=True, slots=True)
class Client:
    address: Address | None = None
    subject: str = "ip:unknown"
    # False for a proxy that speaks for others: what is granted to it would be granted to them all.
    itself: bool = False
    exempt: bool = False
    text: str = ""


NOBODY = Client()


@dataclass(frozen=True, slots=True)
class Addressing:
    proxies: int | tuple[Network, ...] = 0
    header: str = "HTTP_X_FORWARDED_FOR"
    ipv6_prefix: int = 64
    exempt: tuple[Network, ...] = ()
    _seen: dict[object, Client] = field(default_factory=dict, init=False, compare=False)

    def client(self, meta: Mapping[str, Any]) -> Client:
        peer, forwarded = meta.get("REMOTE_ADDR") or "", meta.get(self.header) or ""
        relayed = (
            "HTTP_X_FORWARDED_FOR" in meta or "HTTP_X_REAL_IP" in meta or "HTTP_FORWARDED" in meta
        )
        client = self._seen.get((peer, forwarded, relayed))
        if client is None:
            client = self._find(parse_address(peer), forwarded, relayed or bool(forwarded))
            if len(self._seen) >= _MAX_CACHED:
                self._seen.clear()
            if len(peer) + len(forwarded) < 256:
                self._seen[peer, forwarded, relayed] = client
        return client

    def at(self, address: Address | None, itself: bool = True) -> Client:
        if address is None:
            return NOBODY
        counted: Address = getattr(address, "ipv4_mapped", None) or address
        text = str(counted)
        if counted.version == 4:
            subject = f"ip:{text}"
        else:
            subject = network_subject(
                ipaddress.IPv6Network((int(counted), self.ipv6_prefix), False)
            )
        exempt = itself and any(counted in network for network in self.exempt)
        return Client(counted, subject, itself, exempt, text)

    def _find(self, peer: Address | None, forwarded: str, relayed: bool) -> Client:
        if not self._trusts(peer, 0):
            local = peer is None or (relayed and any(peer in network for network in PRIVATE))
            if local:
                log_seldom(
                    "proxy",
                    "Requests come through a proxy (%s) that is not trusted, so all its visitors "
                    "count as one. Set THROTTLEKIT['TRUSTED_PROXIES'] to the number of proxies "
                    "in front of Django, or to a list of their networks.",
                    peer or "REMOTE_ADDR is empty",
                    every=math.inf,
                )
            return self.at(peer, not local)
        if not forwarded:
            if relayed or peer is None:
                message = "A trusted proxy sent no %s. See THROTTLEKIT['CLIENT_IP_HEADER']."
                log_seldom("header", message, self.header, every=math.inf)
            return self.at(peer, not relayed)
        # Each proxy appends its own peer, so only the right end is known to be true.
        for hops, entry in enumerate(reversed(forwarded.rsplit(",", _MAX_HOPS)), 1):
            if not (address := parse_address(entry)):
                return self.at(peer, False)
            peer = address
            if not self._trusts(peer, hops):
                break
        return self.at(peer)

    def _trusts(self, peer: Address | None, hops: int) -> bool:
        if isinstance(self.proxies, int):
            return hops < self.proxies
        # Only a process on this host can reach a unix socket.
        return any(peer is None or peer in network for network in self.proxies)
