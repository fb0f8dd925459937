"""Reads one line of an access log: combined, AWS ALB or JSON, behind any prefix."""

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
_REQUEST_LINE = re.compile(_REQUEST)
_ANY_REQUEST = re.compile(r'([^"]*+)"[A-Z]++ \S++ HTTP/')
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ESCAPE = re.compile(rb"\\x([0-9A-Fa-f]{2})|\\(.)")
_UTF_16 = re.compile(r"(?:[ -~]\0{1,3}){8}")

_LOCAL_TIME = re.compile(r"(\d\d?)/(\w{3})/(\d{4}):([\d:.]+) *(\S*)")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_EPOCH = re.compile(r"(\d{10})(?:\.?(\d{1,3})[\d.]*)?")  # seconds, or any finer unit
_LAST_TIME = 10**13

# The names that a JSON line may give each field, in order of preference.
JSON_NAMES = {
    "time": ("msec", "time_iso8601", "time_local", "ts", "@timestamp", "timestamp", "time"),
    "address": ("remote_addr", "remote_ip", "client_ip", "ip"),
    "method": ("request_method", "method"),
    "target": ("request_uri", "uri", "path", "url", "request"),
    "status": ("status", "status_code", "response_status"),
    "query": ("args", "query_string"),
    "referer": ("http_referer", "http_referrer", "referer", "referrer"),
    "agent": ("http_user_agent", "user_agent"),
    "forwarded": ("http_x_forwarded_for", "x_forwarded_for"),
}
# A server may quote a number or not, so numbers are read as text.
_JSON = json.JSONDecoder(parse_int=str, parse_float=lambda n: f"{float(n):.16g}", strict=False)
_NO_ADDRESS = gettext_lazy("its lines have no client IP address, as in the log of runserver")


class Unreadable(ValueError):
    """A line of a known kind that cannot be replayed. The message says why."""


class Entry(NamedTuple):
    time: int
    peer: str  # empty for a unix socket
    method: str
    path: str
    query: str
    status: int
    referer: str | None
    agent: str | None
    forwarded: str | None  # the X-Forwarded-For that the server received


def parse(line: str) -> Entry | None:
    """The request in a line, or None if the line is of no known kind."""
    if "\x1b" in line:
        line = _COLOUR.sub("", line)
    if match := _COMBINED.search(line):
        return _entry(_peer_in(line[: match.start()]), *_fields(match))
    if record := _json_in(line):
        return _from_json(record)
    if match := _ALB.search(line):
        stamp, client, status, method, target, agent = _fields(match)
        return _entry(_peer(client), stamp, method, target, status, None, agent, None)
    _explain(line)
    return None


def _entry(
    peer: str | None,
    stamp: str,
    method: str,
    target: str,
    status: str,
    referer: str | None,
    agent: str | None,
    forwarded: str | None,
) -> Entry:
    if peer is None:
        raise Unreadable(_NO_ADDRESS)
    path, _mark, query = target.partition("?")
    if "://" in path and path[:1] != "/":
        path = "/" + path.split("/", 3)[-1] if path.count("/") > 2 else "/"
    time = _time(stamp)
    return Entry(
        time, peer, method.upper(), unquote(path), query, int(status), referer, agent, forwarded
    )


def _explain(line: str) -> None:
    """Raise Unreadable if it is plain what keeps a line from being read."""
    if _UTF_16.match(line):
        raise Unreadable(_("it is in UTF-16 or UTF-32. Save it as UTF-8"))
    if line == "{" or line.startswith("[{"):
        raise Unreadable(_("its JSON is not one object a line. Convert it with jq -c"))
    if match := _ANY_REQUEST.match(line):
        head = match[1]
        if not any(map(_peer, head.split())):
            raise Unreadable(_NO_ADDRESS)
        if not re.search(r"\d\d:\d\d:\d\d", head):
            raise Unreadable(_("its lines have no time, as in the log of uvicorn"))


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
    return None if parse_address(text) is None else text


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
    try:
        record: dict[str, object] = _JSON.decode(line[line.index("{") :])
    except (ValueError, RecursionError):
        return None
    return record


def _from_json(record: dict[str, object]) -> Entry | None:
    if isinstance(wrapped := record.get("log"), str):  # by Docker's json-file driver
        return parse(wrapped.strip(PADDING))
    # Caddy's error and debug lines repeat a request that has an access line too.
    logger = str(record.get("logger"))
    if logger.startswith("http.") and not logger.startswith("http.log.access"):
        return None
    if isinstance(request := record.get("request"), dict):
        record = {**_caddy_headers(request.get("headers")), **record, **request}
    texts = {name.lower(): text for name, text in record.items() if text and isinstance(text, str)}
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
    target = found["target"]
    if "?" not in target and found.get("query", "-") != "-":
        target += "?" + found["query"]
    return _entry(
        _peer(found["address"]),
        found["time"],
        found["method"],
        target,
        found["status"],
        found.get("referer"),
        found.get("agent"),
        found.get("forwarded"),
    )


def _caddy_headers(headers: object) -> dict[str, str]:
    """Caddy lists each header's values. Give them the names of nginx's variables."""
    return {
        "http_" + name.replace("-", "_"): ", ".join(map(str, values))
        for name, values in (headers.items() if isinstance(headers, dict) else ())
        if isinstance(values, list)
    }
