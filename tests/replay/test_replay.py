import bz2
import gc
import gzip
import io
import json
import lzma
import random
import resource
import sqlite3
import sys
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest
from django.core.management import CommandError, call_command

from django_throttlekit import ratelimit
from django_throttlekit.models import Denial, StoredPolicy
from django_throttlekit.replay import counters
from django_throttlekit.replay.formats import JSON_NAMES, parse
from django_throttlekit.replay.tally import Tally
from django_throttlekit.runtime.lifetime import current_runtime
from tests.conftest import START
from tests.project.views import ok
from tests.support.logs import (
    FORMATS,
    FORWARDED,
    REFERER,
    REQUESTS,
    as_caddy,
    as_caddy_console,
    as_combined,
    as_nginx_json,
    as_traefik,
)

pytestmark = pytest.mark.django_db

REQUEST = REQUESTS[0]


def line(second, ip="203.0.113.9", target="/ok/", status=200, zone=UTC, method="GET"):
    stamp = datetime.fromtimestamp(START + second, zone).strftime("%d/%b/%Y:%H:%M:%S %z")
    return f'{ip} - - [{stamp}] "{method} {target} HTTP/1.1" {status} 512 "-" "Agent \\"x\\" 1.0"'


def traffic(**options):
    dice = random.Random(1)
    addresses = ["203.0.113.9"] * 5 + ["192.0.2.1", "2001:db8::1", "2001:db8::2"]
    return [line(second // 2, dice.choice(addresses), **options) for second in range(400)]


@pytest.fixture
def replay(tmp_path):
    def run(*logs, arguments="--rate 20/min --json", **streams):
        for index, log in enumerate(logs):
            data = (
                log if isinstance(log, bytes) else "".join(f"{entry}\n" for entry in log).encode()
            )
            (tmp_path / f"{index}.log").write_bytes(data)
        out, names = io.StringIO(), [str(tmp_path / f"{index}.log") for index in range(len(logs))]
        call_command("throttlekit", "replay", *names, *arguments.split(), stdout=out, **streams)
        return json.loads(out.getvalue()) if "--json" in arguments else out.getvalue()

    return run


def test_it_reports_who_would_be_denied_and_what_would_spare_them(replay):
    log = [line(0, f"10.0.{n // 250}.{n % 250}") for n in range(995)]
    log += [line(second, f"192.0.2.{n}") for n in range(5) for second in range(30 if n else 50)]
    [policy] = replay(log)["policies"]
    assert [policy[name] for name in ("requests", "denied", "clients", "clients_denied")] == [
        1165,
        70,
        1000,
        5,
    ]
    assert policy["worst"][0] == {
        "subject": "ip:192.0.2.0",
        "requests": 50,
        "denied": 30,
        "peaks": [50],
    }
    [rate] = policy["rates"]
    assert (rate["spares_99"], rate["spares_99_9"]) == ("1/min", "30/min")
    assert [row["clients"] for row in rate["histogram"]] == [995, 0, 0, 0, 4, 1]
    text = replay(log, arguments="--rate 20/min")
    assert "Would deny 70 of 1165 requests, from 5 of 1000 clients." in text
    assert f"1 {'#' * 40} 995" in text
    assert not (Denial.objects.exists() or current_runtime().stores.primary.store.counters)


@pytest.mark.parametrize(
    "algorithm", ["sliding_window", "sliding_counter", "fixed_window", "anchored_window"]
)
def test_the_limit_that_it_suggests_is_the_lowest_that_denies_nobody(replay, algorithm):
    def result(rate):
        return replay(traffic(), arguments=f"--rate {rate} --algorithm {algorithm} --json")[
            "policies"
        ][0]

    quota = int(result("1/min")["rates"][0]["spares_99_9"].removesuffix("/min"))
    assert (result(f"{quota}/min")["denied"], result(f"{quota - 1}/min")["denied"] > 0) == (0, True)


def shuffled(lines):
    dice = random.Random(2)
    return [
        text
        for _, text in sorted(
            (index + dice.uniform(0, 60), text) for index, text in enumerate(lines)
        )
    ]


CLEAN = "\n".join(traffic()).encode()
VARIANTS = {
    "windows": [b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n") + b"\r\n\x1a"],
    "blank lines": [b"\n" + CLEAN.replace(b"\n", b" \n\n\t\n")],
    "stray bytes": [
        b"\0" * 200_000
        + CLEAN.replace(b"Agent", b"\xff\0Ag\xe9nt").replace(b"\n2001", b"\n\xfe2001")
    ],
    "ipv6 spellings": [
        CLEAN.replace(b"2001:db8::1", b"2001:0DB8:0:0:0:0:0:1").replace(
            b"192.0.2.1", b"::ffff:192.0.2.1"
        )
    ],
    "another offset": [traffic(zone=timezone(timedelta(hours=-5.5)))],
    "common format": [[text.split(' "-"')[0] for text in traffic()]],
    "a user and extra fields": [[text.replace("- -", "- ada l") + " 0.003" for text in traffic()]],
    "gzip": [gzip.compress(CLEAN)],
    "unordered": [shuffled(traffic())],
    "several files": [traffic()[300:], traffic()[:300:2], traffic()[1:300:2]],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_log_as_it_is_really_saved_gives_the_clean_result(replay, variant):
    assert replay(*VARIANTS[variant]) == replay(CLEAN)


SAVED = {
    "plain": lambda data: data,
    "windows": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
    "old mac": lambda data: b"\r" + data.replace(b"\n", b"\r"),
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_report_of_the_combined_one_however_it_is_saved(replay, kind):
    def report(data):
        options = "--rate 2/min --key ip,header:User-Agent,get:q --paths /é/* --method GET"
        return replay(data, arguments=f"{options} --count-if 200 --json")

    expected = report("\n".join(map(as_combined, REQUESTS)).encode())
    assert expected["policies"][0]["denied"] > 10
    data = "\n".join(map(FORMATS[kind], REQUESTS)).encode()
    for name, save in SAVED.items():
        assert report(save(data)) == expected, name


@pytest.mark.parametrize(
    "write", [as_combined, as_nginx_json, as_caddy, as_caddy_console, as_traefik]
)
def test_the_referer_and_the_forwarded_header_are_read(write):
    entry = parse(write(REQUEST))
    assert (entry.referer, entry.forwarded) == (REFERER, FORWARDED)


@pytest.mark.parametrize(
    ("head", "peer"),
    [
        ("203.0.113.9 - 192.0.2.1 - x", "203.0.113.9"),
        ("203.0.113.9 example.com -", "203.0.113.9"),
        ("203.0.113.9 ident ada lovelace", "203.0.113.9"),
        ("10.0.0.1:443 203.0.113.9 - ada", "203.0.113.9"),
        ("example.com:443 unix: - -", ""),
        ("web-1  |  - -", ""),
        ("- ada", ""),
    ],
)
def test_neither_a_prefix_nor_a_users_name_is_taken_for_the_client(head, peer):
    assert parse(line(0).replace("203.0.113.9 - -", head)).peer == peer


def test_the_manual_lists_the_names_that_json_may_use():
    manual = (Path(__file__).parents[2] / "docs/replay.md").read_text()
    for field, names in JSON_NAMES.items():
        assert f"| {field} | `{'`, `'.join(names)}` |" in manual


def test_a_request_that_caddy_also_logs_as_an_error_counts_once(replay):
    log = ['{"level":"info","ts":1800000000.5,"msg":"serving initial configuration"}']
    log += [as_caddy(REQUEST).replace("log.access", "log.error"), as_caddy(REQUEST)]
    log += [as_caddy_console(REQUEST).replace("log.access", "log.error")]
    assert replay(log)["requests"] == 1


def test_it_reads_standard_input(replay, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(CLEAN))))
    assert replay(arguments="- --rate 20/min --json") == replay(CLEAN)


def test_logs_in_any_order_and_any_number_give_the_result_of_one_sorted_log(replay):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, hard))
    try:
        assert replay(*([text] for text in reversed(traffic()))) == replay(CLEAN)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert replay(traffic()[::-1])["policies"] == replay(CLEAN)["policies"]


@pytest.mark.parametrize("terminal", [True, False])
def test_it_shows_progress_only_on_a_terminal_and_then_clears_it(replay, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    replay(CLEAN, stderr=screen)
    shown = ["", "Read 0 requests...", "Replayed 0 of 400 requests...", ""]
    assert screen.getvalue().split("\r\x1b[K") == (shown if terminal else [""])


def test_a_full_disk_is_named(replay, monkeypatch):
    def connect(name, real=sqlite3.connect):
        db = real(name)
        db.execute("PRAGMA max_page_count = 3")
        return db

    monkeypatch.setattr(sqlite3, "connect", connect)
    with pytest.raises(CommandError, match=r"disk is full.*TMPDIR"):
        replay(CLEAN)


@pytest.mark.parametrize(
    "options",
    [
        "--rate 20/day",
        "--rate 3/s,20/min --penalty 30s",
        "--rate 20/min --algorithm token_bucket",
        "--rate 20/month --count-if 200",
        "--rate 5/10s --count-if 404",
    ],
)
def test_counters_that_go_to_disk_give_the_same_figures(replay, monkeypatch, options):
    dice = random.Random(4)
    log = [
        line(n // 8, f"10.0.0.{dice.randrange(9)}", status=dice.choice([200, 404, 404]))
        for n in range(900)
    ]
    in_memory = replay(log, arguments=f"{options} --json")
    assert in_memory["policies"][0]["denied"]
    monkeypatch.setattr(counters, "IN_MEMORY", 3)
    assert replay(log, arguments=f"{options} --json") == in_memory


def test_memory_does_not_grow_with_the_clients_in_a_long_window(replay, monkeypatch):
    def blocks_held(clients):
        log = (line(0, target=f"/ok/?client={n}") for n in range(clients))
        [policy] = replay(log, arguments="--rate 1000/day --key get:client --json")["policies"]
        assert policy["clients"] == clients
        return held.pop()

    def summary(self, real=Tally.summary):
        gc.collect()
        held.append(sys.getallocatedblocks())
        return real(self)

    held = []
    monkeypatch.setattr(Tally, "summary", summary)
    monkeypatch.setattr(counters, "IN_MEMORY", 100)
    few, many = blocks_held(1000), blocks_held(6000)
    assert many - few < 2500


def test_it_counts_by_network_and_by_route(replay):
    def worst(key):
        [policy] = replay(log, arguments=f"--rate 1/min --key {key} --json")["policies"]
        return {client["subject"]: client["denied"] for client in policy["worst"]}

    addresses = ["192.0.2.1", "192.0.2.200", "192.0.3.1", "2001:db8:0:1::1", "2001:db8:0:2::1"]
    log = [line(0, ip, f"/items/{n}/") for n, ip in enumerate(addresses)] + [line(0)]
    assert worst("ip/24") == {"ip:192.0.2.0/24": 1}
    assert worst("ip/24/48") == {"ip:192.0.2.0/24": 1, "ip:2001:db8::/48": 1}
    [(subject, denied)] = worst("route").items()
    assert ("items" in subject, denied) == (True, 4)


def test_a_policy_with_a_plan_is_named_as_undecidable(configure, replay):
    configure(api={"paths": "/*", "plan": lambda address: "1/min"})
    found = replay([line(0)] * 2, arguments="--json")
    reason = "a log does not say which plan a client was on"
    assert {"policy": "api", "reason": reason} in found["undecidable"]
    assert not found["policies"]


def test_a_policy_by_cookie_is_named_as_undecidable(configure, replay):
    configure(carts={"rate": "1/min", "paths": "/*", "key": "cookie:cart"})
    found = replay([line(0)] * 2, arguments="--json")
    reason = "its key (cookie:cart) is not in a log"
    assert {"policy": "carts", "reason": reason} in found["undecidable"]
    assert not found["policies"]


def test_a_view_may_change_the_options_of_a_named_policy(configure, mount, replay):
    configure(shared={"rate": "1/min"})
    mount(a=ratelimit(policy="shared", method="GET")(ok))
    [policy] = replay([line(0, target="/a/")] * 3, arguments="--json")["policies"]
    assert (policy["policy"], policy["denied"]) == ("shared", 2)


def test_a_request_that_a_view_refuses_spends_none_of_a_quota(configure, mount, replay):
    configure(quota={"rate": "2/month", "paths": "/*"})
    mount(a=ratelimit("1/min", group="view")(ok))
    log = [line(second, target="/a/") for second in (0, 1, 2, 100, 200)]
    denied = {p["policy"]: p["denied"] for p in replay(log, arguments="--json")["policies"]}
    assert denied == {"quota": 1, "view": 2}


def test_unreadable_and_late_lines_are_counted_and_named(replay):
    log = [line(900), "", "junk", line(2000), *["x" * 100_000] * 6, line(0)]
    found = replay(log)
    assert (found["requests"], found["unreadable"], found["late"]) == (3, 7, 1)
    assert [place.rpartition(":")[2] for place in found["first_unreadable"]] == [
        "3",
        "5",
        "6",
        "7",
        "8",
    ]


RUNSERVER = '[10/Oct/2026 13:55:36] "GET /ok/ HTTP/1.1" 200 2'
UVICORN = 'INFO:     127.0.0.1:50312 - "GET /ok/ HTTP/1.1" 200 OK'
REFUSED = {
    "another format": (["2026-10-10 13:55:36 10.0.0.1 GET /ok/ - 443"], "not an access log.*JSON"),
    "runserver": (["Watching for file changes", RUNSERVER], "no client IP address.*13:55:36"),
    "runserver in colour": ([RUNSERVER.replace('"G', '"\x1b[33mG')], "no client IP address"),
    "host names": ([line(0, "client.example.com")], "no client IP address"),
    "uvicorn": (["INFO:     Started server process [7]", UVICORN], "no time, as"),
    "no time zone": ([line(0).replace(" +0000", "")], "time zone"),
    "year 9999": ([as_nginx_json(REQUEST, time_iso8601="9999-12-31T23:59:59-12:00")], "no time"),
    "json without address": ([as_nginx_json(REQUEST, remote_addr="")], "no address.*remote_addr"),
    "json without time": (['{"ip": "203.0.113.9"}'] * 20_000, "no time.*time_iso8601"),
    "json without status": ([as_nginx_json(REQUEST, status="ok")], "no status"),
    "json of other types": (['{"request": {"headers": 1, "remote_ip": []}}'], "no address"),
    "json array": ([json.dumps([json.loads(as_caddy(REQUEST))])], "one object a line"),
    "indented json": ([json.dumps(json.loads(as_nginx_json(REQUEST)), indent=2)], "one object a"),
    "deep json": (['{"a":' * 12_000], "not an access log"),
    "utf-16": (CLEAN.decode().encode("utf-16"), "UTF-16.*UTF-8"),
    "utf-16 json": (as_caddy(REQUEST).encode("utf-16-be"), "UTF-16.*UTF-8"),
    "cut gzip": (gzip.compress(CLEAN)[:300], "Cannot read"),
    "damaged bz2": (bz2.compress(CLEAN)[:20] + CLEAN, "Cannot read"),
    "damaged xz": (lzma.compress(CLEAN)[:20] + CLEAN, "Cannot read"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_log_that_cannot_be_replayed_is_refused_with_the_cause(replay, case):
    log, reason = REFUSED[case]
    with pytest.raises(CommandError, match=reason):
        replay(log)


def test_a_logs_text_cannot_drive_the_terminal(replay):
    with pytest.raises(CommandError) as refusal:
        replay(["\x1b]0;title\x07\x9b2J %(name)s"])
    assert str(refusal.value).isprintable()
    hostile = as_nginx_json(REQUEST, http_user_agent="\x1b[2J\ud800", request="GET /\ud800 HTTP/2")
    report = replay([hostile] * 2, arguments="--rate 1/min --key header:User-Agent")
    assert "Would deny 1 of 2" in report
    assert report.replace("\n", "").isprintable()


def test_it_runs_the_projects_policies_and_names_those_that_a_log_cannot_decide(
    configure, mount, replay
):
    configure(
        site={"rate": "5/min", "paths": "/*", "exclude": "async"},
        tokens={"rate": "1/h", "paths": "/api/*", "count_if": 401},
        search={"rate": "1/h", "views": "async", "key": "get:q"},
        login={"rate": "1/h", "paths": "/*", "key": "post:username"},
        unused={"rate": "1/h", "paths": "/never"},
        EXEMPT="192.0.2.0/24",
    )
    StoredPolicy.objects.create(name="site", rate="3/min")
    mount(a=ratelimit("1/min", group="form", method="POST")(ok))
    log = [line(0, target="/a/", method="POST")] * 4 + [line(0, "192.0.2.1")] * 9
    log += [line(100, target="/api/", status=status) for status in (200, 401, 200)]
    log += [line(200, target=f"/%61sync/?q={q}") for q in "aab"]
    found = replay(log, arguments="--json")
    results = {
        policy["policy"]: (policy["requests"], policy["denied"]) for policy in found["policies"]
    }
    assert results == {"site": (7, 1), "form": (3, 2), "tokens": (3, 1), "search": (3, 1)}
    assert {"policy": "login", "reason": "its key (post:username) is not in a log"} in found[
        "undecidable"
    ]
    assert "unused" in found["unmatched"]


@pytest.mark.parametrize(("proxies", "clients"), [(0, 1), (1, 1), (2, 3)])
def test_a_proxys_log_of_the_forwarded_header_is_trusted_as_django_would(
    configure, replay, proxies, clients
):
    configure(TRUSTED_PROXIES=proxies)
    [policy] = replay([f'{line(0)} "192.0.2.{n}"' for n in range(3)])["policies"]
    assert policy["clients"] == clients


@pytest.mark.parametrize("ip", ["127.0.0.1", "172.17.0.1", "::1", "fd00::1", "-", "172.217.0.1"])
def test_a_log_of_one_local_address_points_to_the_proxy(replay, ip):
    report = replay([line(0, ip)] * 2, arguments="--rate 1/min")
    assert "Would deny 1 of 2" in report
    assert ("One local address" in report) == (ip != "172.217.0.1")


CLOUDFLARE = {"TRUSTED_PROXIES": 1, "CLIENT_IP_HEADER": "CF-Connecting-IP"}


@pytest.mark.parametrize(
    "write",
    [
        lambda ip: as_caddy(REQUEST).replace('"Referer"', f'"Cf-Connecting-Ip": ["{ip}"], "R"'),
        lambda ip: as_nginx_json(REQUEST, http_cf_connecting_ip=ip),
        lambda ip: as_traefik(REQUEST, **{"request_Cf-Connecting-Ip": ip}),
    ],
)
def test_clients_are_told_apart_by_the_header_that_the_site_uses(configure, replay, write):
    configure(**CLOUDFLARE)
    log = [write(f"192.0.2.{n}") for n in range(6)]
    [policy] = replay(log, arguments="--rate 2/min --json")["policies"]
    assert (policy["clients"], policy["denied"]) == (6, 0)


@pytest.mark.parametrize("write", [as_combined, as_caddy, as_traefik])
def test_a_log_without_that_header_cannot_decide_a_limit_by_address(configure, replay, write):
    configure(**CLOUDFLARE)
    log = [write(REQUEST)] * 6
    said = replay(log, arguments="--rate 2/min")
    assert "cannot decide trial: this log lacks the header CF-Connecting-IP" in said
    assert "Would deny" not in said
    for option in "--logged-address", "--key global":
        assert "Would deny 4 of 6" in replay(log, arguments=f"--rate 2/min {option}")


def test_it_cannot_decide_max_wait_and_says_what_it_leaves_out_of_a_ban(configure, replay):
    configure(
        crowd={"max_wait": "200ms", "paths": "/*"},
        scanners={"rate": "1/min", "ban": "1day", "paths": "/*"},
    )
    said = replay([line(0)] * 2, arguments="")
    assert "cannot decide crowd: a log does not say how long a request waited" in said
    assert "would also ban a client for 1day. No figure here includes" in said
