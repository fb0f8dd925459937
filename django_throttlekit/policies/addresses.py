"""Parses addresses and networks, and finds the client's address behind proxies."""

import ipaddress
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
# Prefixes whose last 32 bits are an IPv4 address: NAT64's (RFC 6052), the translated form
# (RFC 2765) and the compatible one (RFC 4291).
_IPV4_SUFFIXED = [ipaddress.IPv6Network(n) for n in ("64:ff9b::/96", "::ffff:0:0:0/96", "::/96")]
_LOCAL_NAT64 = ipaddress.IPv6Network("64:ff9b:1::/48")  # RFC 8215

_WITH_PORT = re.compile(r"\[(.*)\](?::[\w.-]+)?|([^:]*):[\w.-]+")
# A parameter of a `Forwarded` element (RFC 7239), whose value may be a quoted string.
_PARAMETER = re.compile(r'(?:^|;)\s*+([^\s=;]++)\s*+=\s*+(?:"((?:\\.|[^"\\])*+)"|([^;]*+))')
# An element of a list, written backwards. A quote inside a quoted string follows a backslash.
_REVERSED_ELEMENT = re.compile(r'((?:"(?:"\\|[^"])*+"|[^",])*+)(,|\Z)')
# CloudFront always adds a port to this header, and puts no brackets around IPv6.
_CLOUDFRONT = "HTTP_CLOUDFRONT_VIEWER_ADDRESS"
_MAX_HOPS, _MAX_CACHED, _MAX_CACHED_TEXT = 32, 4096, 256


def is_private(address: Address) -> bool:
    return any(address in network for network in PRIVATE)


def parse_address(text: str) -> Address | None:
    """An address, which may have a port or be an element of `Forwarded`. None if it is not one."""
    if "=" in text:
        found = _PARAMETER.findall(text)
        text = next((quoted or bare for name, quoted, bare in found if name.lower() == "for"), "")
    text = text.strip()[:200]
    if match := _WITH_PORT.fullmatch(text):
        text = match[1] or match[2] or ""
    try:
        address = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def from_the_right(header: str) -> Iterator[Address | None]:
    """The entries of a forwarding header, the last first. None stands for a malformed one.

    It is read backwards, so that a quote which a client leaves open cannot swallow what the
    proxies append.
    """
    backwards, position = header[::-1], 0
    while match := _REVERSED_ELEMENT.match(backwards, position):
        yield parse_address(match[1][::-1])
        if not match[2]:
            return
        position = match.end()
    yield None


def counted_as(address: Address) -> Address:
    """The IPv4 client that an IPv6 address stands for, or else the address itself."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    if address.ipv4_mapped:
        return address.ipv4_mapped
    inner = address.teredo[1] if address.teredo else address.sixtofour
    # A local prefix may be shorter than 96 bits. Then the 32 bits before the last are in use.
    local = address in _LOCAL_NAT64 and not any(address.packed[8:12])
    if local or any(address in network for network in _IPV4_SUFFIXED):
        inner = ipaddress.IPv4Address(address.packed[12:])
    # No translator speaks for a private address, and a stranger must not pass for a local peer.
    return inner if inner and inner.packed[0] and not is_private(inner) else address


def parse_network(value: object, ipv6_prefix: int | None = None) -> Network:
    """Parse a network or an address. `ipv6_prefix` widens an address to what it is counted by."""
    text, slash, length = "".join(str(value).split()).partition("/")
    address = parse_address(text)
    if address is None:
        raise ValueError(value)
    if not slash:
        address = counted_as(address) if ipv6_prefix else address
        length = str(32 if address.version == 4 else ipv6_prefix or 128)
    elif address.version == 4 and "::" in text:
        length = str(int(length) - 96)
    return ipaddress.ip_network(f"{address}/{length}", strict=False)


def is_network(text: str) -> bool:
    """Whether `parse_network` can read the text."""
    with suppress(ValueError):
        return bool(parse_network(text))
    return False


def network_subject(network: Network) -> str:
    return f"ip:{network.network_address if network.num_addresses == 1 else network}"


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientAddress:
    address: Address | None = None
    # (length in bits, integer) of the address, and of any IPv6 form that it arrived in.
    # An override may name either.
    numbers: tuple[tuple[int, int], ...] = ()
    text: str = ""
    subject: str = "ip:unknown"
    # Whether the address is surely the client's own. Only then may it match EXEMPT or an allow.
    itself: bool = False
    # Whether many visitors may share the address, because it is unknown or is a proxy's.
    # Until proxies are declared a private peer can claim this, so it must never lift every limit.
    shared: bool = True
    exempt: bool = False
    via_trusted_proxy: bool = False  # the request came from a proxy that the project has declared
    is_proxy: bool = False  # the address is that proxy's own, or may be an undeclared one's

    @property
    def is_visitor(self) -> bool:
        """Whether a ban on the address would hit this client, and no proxy's other visitors."""
        return self.itself and not (self.shared or self.is_proxy)


NOBODY = ClientAddress()


class _ProxyWatch:
    """Notices when a proxy's address stands for more than one visitor."""

    def __init__(self) -> None:
        self.shared_proxy: str | None = None
        self._first_visitors: dict[str, str] = {}

    def note(self, proxy: str, visitor: str) -> None:
        if len(self._first_visitors) >= _MAX_CACHED:
            self._first_visitors.clear()
        visitor = visitor[-_MAX_CACHED_TEXT:]
        if self._first_visitors.setdefault(proxy, visitor) != visitor:
            self.shared_proxy = proxy


@dataclass(frozen=True, slots=True)
class Addressing:
    proxies: int | tuple[Network, ...] | None = None  # None if the project has not said
    header: str = "HTTP_X_FORWARDED_FOR"
    ipv6_prefix: int = 64
    exempt: tuple[Network, ...] = ()
    proxy_sign: bool = False  # whether other settings show that there is a proxy
    in_development: bool = False  # so a private peer is the developer, and no proxy
    _seen: dict[object, ClientAddress] = field(default_factory=dict, init=False, compare=False)
    _proxy_watch: _ProxyWatch = field(default_factory=_ProxyWatch, init=False, compare=False)

    @property
    def shared_proxy(self) -> str | None:
        """The subject of a proxy that this worker has seen several visitors share, if any."""
        return self._proxy_watch.shared_proxy

    def client(self, meta: Mapping[str, Any]) -> ClientAddress:
        peer, forwarded = meta.get("REMOTE_ADDR") or "", meta.get(self.header) or ""
        relayed = (
            forwarded
            or meta.get("HTTP_X_FORWARDED_FOR")
            or meta.get("HTTP_X_REAL_IP")
            or meta.get("HTTP_FORWARDED")
            or ""
        )
        proxied = "HTTP_X_FORWARDED_PROTO" in meta
        client = self._seen.get((peer, forwarded, relayed, proxied))
        if client is None:
            client = self._find(parse_address(peer), forwarded, relayed, proxied)
            if client.shared and relayed:
                self._proxy_watch.note(client.subject, relayed)
            if len(self._seen) >= _MAX_CACHED:
                self._seen.clear()
            if len(peer) + len(relayed) < _MAX_CACHED_TEXT:
                self._seen[peer, forwarded, relayed, proxied] = client
        return client

    def at(
        self,
        address: Address | None,
        itself: bool = True,
        shared: bool = False,
        is_proxy: bool = False,
    ) -> ClientAddress:
        if address is None:
            return NOBODY
        counted = counted_as(address)
        addresses = (counted,) if counted is address else (counted, address)
        text = str(counted)
        if counted.version == 4:
            subject = f"ip:{text}"
        else:
            subject = network_subject(
                ipaddress.IPv6Network((int(counted), self.ipv6_prefix), False)
            )
        return ClientAddress(
            address=counted,
            numbers=tuple((each.max_prefixlen, int(each)) for each in addresses),
            text=text,
            subject=subject,
            itself=itself,
            shared=shared,
            is_proxy=is_proxy,
            exempt=itself and any(a in network for network in self.exempt for a in addresses),
        )

    def _find(
        self, peer: Address | None, forwarded: str, relayed: str, proxied: bool
    ) -> ClientAddress:
        """Work out the client's address from the peer's and the forwarding headers.

        `forwarded` is the configured header, and `relayed` is that or any other forwarding header.
        `proxied` says that X-Forwarded-Proto is set, which shows a proxy that sends no address.
        """
        if self._trusts(peer, 0):
            client = self._behind_trusted(peer, forwarded, relayed)
            # A server such as uvicorn may have put the visitor in the peer's place already.
            is_visitor = client.address != peer or bool(forwarded and peer and not is_private(peer))
            return replace(client, via_trusted_proxy=True, is_proxy=not is_visitor)
        if peer and not (relayed and is_private(peer)):
            return self._direct(peer, relayed, proxied)
        if self.proxies is None:
            return self._behind_undeclared(peer, forwarded, relayed)
        if self.proxies or peer is None:
            _warn_of_proxy(peer)
        return self.at(peer, itself=False)

    def _direct(self, peer: Address, relayed: str, proxied: bool) -> ClientAddress:
        """The peer as the client. Until proxies are declared, it may yet be one."""
        if self.proxies is not None:
            return self.at(peer)
        if is_private(peer):  # a proxy need not add any header
            return self.at(peer, shared=proxied, is_proxy=not self.in_development)
        forwards = bool(relayed) and next(from_the_right(relayed)) != peer  # as a CDN does
        return self.at(peer, is_proxy=forwards)

    def _behind_trusted(self, peer: Address | None, forwarded: str, relayed: str) -> ClientAddress:
        if not forwarded:
            if relayed or peer is None:
                message = "A trusted proxy sent no %s. See THROTTLEKIT['CLIENT_IP_HEADER']."
                log_seldom("header", message, self.header, every=math.inf)
            return self.at(peer, itself=not relayed, shared=bool(relayed))
        if self.header == _CLOUDFRONT and "]" not in forwarded:
            forwarded = forwarded.rsplit(":", 1)[0]
        # Each proxy appends its own peer, so only the right end is known to be true.
        for hops, address in enumerate(from_the_right(forwarded), 1):
            if address is None or hops > _MAX_HOPS:
                return self.at(peer, itself=False, shared=True)
            peer = address
            if not self._trusts(peer, hops):
                break
        return self.at(peer)

    def _behind_undeclared(
        self, peer: Address | None, forwarded: str, relayed: str
    ) -> ClientAddress:
        """The client of a unix socket or a private peer that says it forwards for another."""
        entries = from_the_right(relayed)
        last = next(entries)
        if forwarded and last and (peer is None or self.proxy_sign):
            # A private address that itself forwards for another is a second proxy.
            peer, last = last, next(entries, None) if is_private(last) else None
        # A server such as uvicorn may have put the last entry in the peer's place already.
        shared = peer is None or last not in (None, peer)
        if shared:
            _warn_of_proxy(peer)
        return self.at(peer, itself=False, shared=shared)

    def _trusts(self, peer: Address | None, hops: int) -> bool:
        if not isinstance(self.proxies, tuple):
            return hops < (self.proxies or 0)
        # Only a process on this host can reach a unix socket.
        return any(peer is None or peer in network for network in self.proxies)


def _warn_of_proxy(peer: Address | None) -> None:
    log_seldom(
        "proxy",
        "Requests come through a proxy (%s) that is not trusted, so all its visitors count as "
        "one. Set THROTTLEKIT['TRUSTED_PROXIES'] to the number of proxies in front of Django, "
        "or to a list of their networks.",
        peer or "REMOTE_ADDR is empty",
        every=math.inf,
    )
