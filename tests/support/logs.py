"""The same made-up requests, as each kind of access log would have them."""

import json
import random
from datetime import UTC, datetime, timedelta, timezone
from typing import NamedTuple

REFERER, FORWARDED = "https://example.com/", "198.51.100.1, 198.51.100.2"


class Request(NamedTuple):
    time: datetime
    ip: str
    method: str
    target: str
    status: int
    agent: str


def _requests():
    dice = random.Random(3)
    for second in range(150):
        yield Request(
            datetime.fromtimestamp(1_800_000_000 + second, UTC),
            dice.choice(["203.0.113.9", "203.0.113.9", "2001:db8::1"]),
            dice.choice(["GET", "GET", "GET", "POST"]),
            dice.choice(["/%C3%A9/?q=1", "/%C3%A9/a?q=2", "/%C3%A9/b?q=1", "/other/"]),
            dice.choice([200, 200, 200, 404]),
            dice.choice(["curl/8.5", 'A "b" {c} [d] \\']),
        )


REQUESTS = list(_requests())


def as_combined(r):
    agent = r.agent.replace("\\", r"\x5C").replace('"', r"\x22")
    return (
        f'{r.ip} - - [{r.time:%d/%b/%Y:%H:%M:%S %z}] "{r.method} {r.target} HTTP/1.1" {r.status} 5 '
        f'"{REFERER}" "{agent}" "{FORWARDED}"'
    )


def as_nginx_json(r, **changes):
    fields = {
        "time_iso8601": r.time.astimezone(timezone(timedelta(hours=2))).isoformat(),
        "remote_addr": r.ip,
        "remote_user": "",
        "request": f"{r.method} {r.target} HTTP/1.1",
        "status": str(r.status),
        "request_time": "0.004",
        "http_referer": REFERER,
        "http_user_agent": r.agent,
        "http_x_forwarded_for": FORWARDED,
    }
    return json.dumps(fields | changes)


def _in_parts(r, **time):
    path, _, query = r.target.partition("?")
    parts = {"request_method": r.method, "uri": path, "args": query, "status": r.status}
    return as_nginx_json(r, request="", time_iso8601="", **parts, **time)


def as_caddy(r, ts=None):
    headers = {"User-Agent": [r.agent], "Referer": [REFERER], "X-Forwarded-For": [FORWARDED]}
    request = {"remote_ip": r.ip, "method": r.method, "uri": r.target, "headers": headers}
    return json.dumps(
        {
            "ts": ts or r.time.timestamp() + 0.250001,
            "logger": "http.log.access.log0",
            "request": request,
            "status": r.status,
        }
    )


def as_caddy_console(r, time="{:%Y/%m/%d %H:%M:%S}.250", level="INFO"):
    fields = json.loads(as_caddy(r))
    del fields["ts"]
    logger = fields.pop("logger")
    return "\t".join([time.format(r.time), level, logger, "handled request", json.dumps(fields)])


def as_traefik(r, **changes):
    fields = {
        "ClientAddr": f"[{r.ip}]:4431" if ":" in r.ip else f"{r.ip}:4431",
        "ClientHost": FORWARDED,  # the X-Forwarded-For, if one was sent
        "DownstreamStatus": r.status,
        "OriginStatus": 0,
        "RequestMethod": r.method,
        "RequestPath": r.target,
        "StartUTC": f"{r.time:%Y-%m-%dT%H:%M:%S}.000000001Z",
        "request_Referer": REFERER,
        "request_User-Agent": r.agent,
        "time": "2027-01-01T00:00:00Z",
    }
    return json.dumps(fields | changes)


def as_alb(r):
    time = f"{r.time:%Y-%m-%dT%H:%M:%S.%f}Z"
    return (
        f"h2 {time} app/site/1a2b {r.ip}:4431 10.0.0.7:80 0.001 0.02 0.000 {r.status} - 90 400 "
        f'"{r.method} https://example.com:443{r.target} HTTP/2.0" {json.dumps(r.agent)} - - - '
        f'"Root=1-2-3" "example.com" "-" 0 {time} "forward" "-" "-"'
    )


def _behind(prefix, write=as_combined):
    return lambda r: prefix + write(r)


def _in_docker(write):
    return lambda r: json.dumps(
        {"log": write(r) + "\n", "stream": "stdout", "time": "2027-01-01T00:00:00.123456789Z"}
    )


FORMATS = {
    "nginx json": as_nginx_json,
    "nginx json, time_local": lambda r: _in_parts(r, time_local=f"{r.time:%d/%b/%Y:%H:%M:%S %z}"),
    "nginx json, msec": lambda r: _in_parts(r, msec=f"{r.time.timestamp():.3f}"),
    "caddy": as_caddy,
    "caddy, milliseconds": lambda r: as_caddy(r, r.time.timestamp() * 1000),
    "caddy, nanoseconds": lambda r: as_caddy(r, int(r.time.timestamp()) * 10**9),
    "caddy, exponent": lambda r: as_caddy(r, "TS").replace('"TS"', f"{r.time.timestamp():.9e}"),
    "caddy, rfc3339": lambda r: as_caddy(r, f"{r.time:%Y-%m-%dT%H:%M:%S}.000000001Z"),
    "caddy, wall time": lambda r: as_caddy(r, f"{r.time:%Y/%m/%d %H:%M:%S}"),
    "caddy console": as_caddy_console,
    "caddy console in colour": lambda r: as_caddy_console(r, level="\x1b[34mINFO\x1b[0m"),
    "caddy console, exponent": lambda r: as_caddy_console(r, f"{r.time.timestamp():.9e}"),
    "caddy console, common_log": lambda r: as_caddy_console(r, "{:%d/%b/%Y:%H:%M:%S %z}"),
    "compose, caddy console": _behind("caddy-1  | ", as_caddy_console),
    "traefik": as_traefik,
    "traefik, only the host": lambda r: as_traefik(r, ClientAddr=None, ClientHost=r.ip),
    "alb": as_alb,
    "virtual host": _behind("example.com:443 "),
    "virtual host by address": _behind("10.0.0.1:443 "),
    "compose": _behind("web-1  | "),
    "compose in colour": _behind("\x1b[36mweb-1  | \x1b[0m"),
    "compose with times": _behind("web-1  | 2027-01-01T00:00:00.123456789Z "),
    "compose, caddy": _behind("caddy-1  | ", as_caddy),
    "json-file": _in_docker(as_combined),
    "json-file, nginx json": _in_docker(as_nginx_json),
    "syslog": _behind("Jan  5 08:00:00 10.0.0.1 nginx[71]: "),
    "syslog, rfc 5424": _behind("<190>1 2027-01-05T08:00:00Z 10.0.0.1 nginx - - - "),
    "grep": _behind("access.log.1:"),
}
