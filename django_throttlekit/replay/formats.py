"""Reads one line of an access log: combined, AWS ALB, JSON or Caddy's console, after any prefix."""

import json
import re
from datetime import datetime
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import unquote

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.policies.addresses import parse_address

PADDING = " \t\r\n\0\x1a\ufeff"  # a log truncated in place starts with NULs

_REQUEST = r"([A-Za-z-]++) (\S+?)(?: HTTP/[\d.]+)?"
_QUOTED = r'[ \t]+"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
_COMBINED = re.compile(
    rf'\[([^\[\]]{{19,35}}+)\][ \t]+"{_REQUEST}"[ \t]+(\d{{3}})[ \t]+\S+'
    rf"(?:{_QUOTED}{_QUOTED}(?:{_QUOTED})?)?"
)
# The time, the balancer, client:port, the target, three durations, two statuses and two sizes.
_ALB = re.compile(
    r"(\d{4}-\d\d-\d\dT[\d:.]++Z) \S++ (\S+):\d++ (?:\S++ ){4}(\d{3}) (?:\S++ ){3}"
    rf'"{_REQUEST}"(?:{_QUOTED})?'
)
# In Caddy's console format, the time, the level and the logger stand before the JSON.
_CADDY_CONSOLE = re.compile(r"((?:[\d/]{10} )?\S+(?: [+-]\d{4})?)\s+[A-Za-z]+\s+(http\.\S+)")
_REQUEST_LINE = re.compile(_REQUEST)
_ANY_REQUEST = re.compile(r'([^"]*+)"[A-Z]++ \S++ HTTP/')
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ESCAPE = re.compile(rb"\\x([0-9A-Fa-f]{2})|\\(.)")
_UTF_16 = re.compile(r"(?:[ -~]\0{1,3}){8}")

_LOCAL_TIME = re.compile(r"(\d\d?)/(\w{3})/(\d{4}):([\d:.]+) *(\S*)")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_EPOCH = re.compile(r"(\d{10})(?:\.?(\d{1,3})[\d.]*)?")  # seconds, or any finer unit
_CADDY_WALL_TIME = re.compile(r"(\d{4})/(\d\d)/(\d\d) ([\d:.]+)")  # in UTC, by default
_LAST_TIME = 10**13
FORWARDED_FOR = "x_forwarded_for"

# The names that a JSON line may give each field, in order of preference, as `json_name` has them.
JSON_NAMES = {
    "time": (
        "msec",
        "time_iso8601",
        "time_local",
        "ts",
        "@timestamp",
        "timestamp",
        "startutc",
        "startlocal",
        "time",
    ),
    "address": ("remote_addr", "remote_ip", "client_ip", "ip", "clientaddr", "clienthost"),
    "method": ("request_method", "method", "requestmethod"),
    "target": ("request_uri", "uri", "path", "url", "request", "requestpath"),
    "status": ("status", "status_code", "response_status", "downstreamstatus"),
    "query": ("args", "query_string"),
    "referer": ("http_referer", "http_referrer", "referer", "referrer", "request_referer"),
    "agent": ("http_user_agent", "user_agent", "request_user_agent"),
}
# A server may quote a number or not, so numbers are read as text.
_JSON = json.JSONDecoder(parse_int=str, parse_float=lambda n: f"{float(n):.16g}", strict=False)
_NO_ADDRESS = gettext_lazy("its lines have no client IP address, as in the log of runserver")


class Unreadable(ValueError):
    """A line that cannot be replayed. The message says why, and is empty if that is not known."""


class Entry(NamedTuple):
    time: int
    peer: str  # empty for a unix socket
    method: str
    path: str
    query: str
    status: int
    referer: str | None
    agent: str | None
    forwarded: str | None  # the header that names the client, as the server received it


def json_name(name: str) -> str:
    """A field's or a header's name, in the one spelling that is compared."""
    return name.lower().replace("-", "_")


def parse(line: str, header: str = FORWARDED_FOR) -> Entry:
    """The request in a line. Raises Unreadable.

    `header` is the `json_name` of the header in which proxies name the client.
    """
    if "\x1b" in line:
        line = _COLOUR.sub("", line)
    if match := _COMBINED.search(line):
        entry = _entry(_peer_in(line[: match.start()]), *_fields(match))
        return entry if header == FORWARDED_FOR else entry._replace(forwarded=None)
    if record := _json_in(line):
        return _from_json(record, header)
    if match := _ALB.search(line):
        time, client, status, method, target, agent = _fields(match)
        return _entry(_peer(client), time, method, target, status, agent=agent)
    raise Unreadable(_fault_in(line))


def _entry(
    peer: str | None,
    time: str,
    method: str,
    target: str,
    status: str,
    referer: str | None = None,
    agent: str | None = None,
    forwarded: str | None = None,
) -> Entry:
    if peer is None:
        raise Unreadable(_NO_ADDRESS)
    path, _mark, query = target.partition("?")
    if "://" in path and path[:1] != "/":
        path = "/" + path.split("/", 3)[-1] if path.count("/") > 2 else "/"
    when, forwarded = _time(time), None if forwarded in ("", "-") else forwarded
    return Entry(
        when, peer, method.upper(), unquote(path), query, int(status), referer, agent, forwarded
    )


def _fault_in(line: str) -> str:
    """What keeps a line of no known kind from being read, if that is plain."""
    if _UTF_16.match(line):
        return _("it is in UTF-16 or UTF-32. Save it as UTF-8")
    if line == "{" or line.startswith("[{"):
        return _("its JSON is not one object a line. Convert it with jq -c")
    if match := _ANY_REQUEST.match(line):
        head = match[1]
        if not any(map(_peer, head.split())):
            return str(_NO_ADDRESS)
        if not re.search(r"\d\d:\d\d:\d\d", head):
            return _("its lines have no time, as in the log of uvicorn")
    return ""


def _fields(match: re.Match[str]) -> tuple[str, ...]:
    if "\\" not in match.string:
        return match.groups()
    return tuple(field and _unescaped(field) for field in match.groups())


def _unescaped(text: str) -> str:
    r"""nginx writes a quote as \x22 and Apache as \", and both write other bytes in hex."""
    raw = _ESCAPE.sub(
        lambda escape: escape[2] or bytes([int(escape[1], 16)]), text.encode(errors="ignore")
    )
    return raw.decode(errors="ignore")


@lru_cache(4096)
def _time(text: str) -> int:
    if match := _EPOCH.fullmatch(text):
        return int(match[1] + (match[2] or "").ljust(3, "0"))
    try:
        # Not strptime, whose month names follow the locale.
        if match := _LOCAL_TIME.fullmatch(text):
            day, month, year, clock, offset = match.groups()
            text = f"{year}-{_MONTHS.index(month.lower()) + 1:02}-{day:0>2}T{clock}{offset}"
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment and moment.tzinfo and 0 < (time := round(moment.timestamp() * 1000)) < _LAST_TIME:
        return time
    raise Unreadable(_("its lines have no time with a date and a time zone"))


@lru_cache(4096)
def _peer(text: str) -> str | None:
    if text in ("-", "unix:", "@"):
        return ""
    address = parse_address(text)
    return None if address is None else str(address)  # without its port


@lru_cache(4096)
def _peer_in(head: str) -> str | None:
    """The client in what precedes a combined line's time: any prefix, client, identity, user.

    A prefix may hold the server's address, and a user's name whatever the client sent. So the
    client is the first address that the usual identity, a dash, follows.
    """
    words = head.split()
    for word, following in pairwise(words):
        # grep puts a file's name and a colon before the line.
        if following == "-" and (peer := _peer(word) or _peer(word.partition(":")[2])):
            return peer
    if words[-2:-1] == ["-"] and (len(words) == 2 or words[-3].endswith(("|", ":"))):
        return ""  # on a unix socket, gunicorn leaves the client out
    # Else the identity is not a dash, or the client is a socket or a host's name.
    return _peer(words[-3 if "-" in words else 0]) if len(words) > 2 else None


def _json_in(line: str) -> dict[str, object] | None:
    head, brace, rest = line.partition("{")
    try:
        record: dict[str, object] = _JSON.decode(brace + rest) if brace else {}
    except (ValueError, RecursionError):
        return None
    if record and (match := _CADDY_CONSOLE.search(head[-200:])):
        return {"ts": match[1], "logger": match[2], **record}
    return record


def _from_json(record: dict[str, object], header: str) -> Entry:
    if isinstance(wrapped := record.get("log"), str):  # by Docker's json-file driver
        return parse(wrapped.strip(PADDING), header)
    # Caddy's error and debug lines repeat a request that has an access line too.
    logger = str(record.get("logger"))
    if logger.startswith("http.") and not logger.startswith("http.log.access"):
        raise Unreadable
    if isinstance(request := record.get("request"), dict):
        record = {**_caddy_headers(request.get("headers")), **record, **request}
        record["ts"] = _caddy_time(record.get("ts"))
    texts = {
        json_name(name): text for name, text in record.items() if text and isinstance(text, str)
    }
    found = {
        field: texts[name]
        for field, names in JSON_NAMES.items()
        for name in reversed(names)
        if name in texts
    }
    if match := _REQUEST_LINE.fullmatch(texts.get("request", "")):
        found["method"], found["target"] = match.groups()
    if not re.fullmatch(r"[0-9]{1,3}", found.get("status", "")):
        found.pop("status", None)
    for field in "address", "time", "target", "method", "status":
        if field not in found:
            reason = _("its JSON lines have no %(field)s, under any of the names %(names)s")
            raise Unreadable(reason % {"field": field, "names": ", ".join(JSON_NAMES[field])})
    address, query = found.pop("address"), found.pop("query", "-")
    if "?" not in found["target"] and query != "-":
        found["target"] += "?" + query
    peer = _peer(address)
    # nginx names a header after its variable, and Traefik puts "request_" before it.
    names = f"http_{header}", header, f"request_{header}"
    forwarded = next((texts[name] for name in names if name in texts), None)
    if header == FORWARDED_FOR and _peer(texts.get("clienthost", address)) != peer:
        forwarded = texts["clienthost"]  # Traefik puts that header here, if it was sent
    return _entry(peer, **found, forwarded=forwarded)


def _caddy_time(stamp: object) -> object:
    """Rewrite the two forms of a time that only Caddy has."""
    if match := _CADDY_WALL_TIME.fullmatch(str(stamp)):
        return match.expand(r"\1-\2-\3T\4Z")
    return f"{float(str(stamp)):.16g}" if re.fullmatch(r"\d\.\d+e\+\d+", str(stamp)) else stamp


def _caddy_headers(headers: object) -> dict[str, str]:
    """Caddy lists each header's values. Give them the names of nginx's variables."""
    return {
        f"http_{name}": ", ".join(map(str, values))
        for name, values in (headers.items() if isinstance(headers, dict) else ())
        if isinstance(values, list)
    }
