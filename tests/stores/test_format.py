"""Counters that a released version stored must keep opening. Never edit these values."""

import sqlite3
from contextlib import closing

import pytest

from django_throttlekit import Policy, limiter
from django_throttlekit.runtime import testparts

# Three spent by "a" at START, under "10/day": each counter's key, and its state in Python and Lua.
FORMAT_1 = {
    ("sliding_window", "cost 1"): (
        "{key:f9dccd3c5217bca28f2a81388669a7dd}Jjnu8laFezv7",
        "0100ac821da301000004030000000000000000ac821d00ac821d00ac821d",
        "0100ac821da3010000040300000000000000000000000300000000ac821d00ac821d00ac821d",
    ),
    ("sliding_counter", "cost 1"): (
        "{key:f9dccd3c5217bca28f2a81388669a7dd}sCwDPaHT53EY",
        "010090da1da301000000505c18a30100000000000000000000000000000000000000000000000000"
        "00000000000000000000000000000000000000000000000000000000000000000000000000000000"
        "00000000000000000000000000000000000300000000000000",
        "010090da1da301000000505c18a30100000000000000000000000000000000000000000000000000"
        "00000000000000000000000000000000000000000000000000000000000000000000000000000000"
        "00000000000000000000000000000000000300000000000000",
    ),
    ("fixed_window", "cost 1"): (
        "{key:f9dccd3c5217bca28f2a81388669a7dd}JmGOI2Wn8Ww1",
        "010038cb1ba30100000300000000000000",
        "010038cb1ba30100000300000000000000",
    ),
    ("anchored_window", "cost 1"): (
        "{key:f9dccd3c5217bca28f2a81388669a7dd}atT2pwy9hVhM",
        "0100ac821da30100000300000000000000",
        "0100ac821da30100000300000000000000",
    ),
    ("token_bucket", "cost 1"): (
        "{key:f9dccd3c5217bca28f2a81388669a7dd}i_jP8-bLkeVi",
        "0100d2e719a301000000505c18a30100000014730f00000000",
        "0100d2e719a301000000505c18a30100000014730f00000000",
    ),
    ("calendar", "cost 1"): (
        "{key:f9dccd3c5217bca28f2a81388669a7dd}LoS5fZSFd6sm",
        "010038cb1ba30100000300000000000000",
        "010038cb1ba30100000300000000000000",
    ),
    ("sliding_window", "cost 3"): (
        "{key:f9dccd3c5217bca28f2a81388669a7dd}Jjnu8laFezv7",
        "0100ac821da301000010030000000000000000ac821da30100000000000000000000",
        "0100ac821da3010000100300000000000000000000000100000000ac821da30100000000000000000000",
    ),
}
stored = pytest.mark.parametrize("case", FORMAT_1, ids=str)


def remaining(case):
    return limiter.peek(Policy("p", "10/day", algorithm=case[0]), "a", cost=0).remaining


@stored
def test_the_embedded_store_opens_format_1(use_store, clock, case):
    store, (key, state, _) = use_store("embedded").store, FORMAT_1[case]
    assert remaining(case) == 10
    with closing(sqlite3.connect(store.path)) as db, db:
        db.execute("REPLACE INTO counter VALUES (?, ?, ?)", (key, 2**50, bytes.fromhex(state)))
    assert remaining(case) == 7


@stored
def test_redis_opens_format_1(on_redis, clock, monkeypatch, case):
    monkeypatch.setattr(testparts, "scope", testparts.Scope())
    key, _, state = FORMAT_1[case]
    on_redis.call("SET", f"tk:{key}", bytes.fromhex(state))
    assert remaining(case) == 7


# A day's quota with a balance, as release 1.1 stored it: what was used, and what was granted.
QUOTA_KEY = FORMAT_1["calendar", "cost 1"][0]
WITH_BALANCE = {
    (3, 0): "010038cb1ba3010000030000000000000000000000000000000000000000000000000000000000000000dc"
    "a416a3010000",
    (
        12,
        5,
    ): "010038cb1ba30100000c0000000000000005000000000000000000000000000000000000000000000000dc"
    "a416a3010000",
}


@pytest.mark.parametrize(("used", "granted"), WITH_BALANCE)
@pytest.mark.parametrize("kind", ["embedded", "redis"])
def test_a_quota_with_a_balance_opens_whole(request, clock, monkeypatch, kind, used, granted):
    state = bytes.fromhex(WITH_BALANCE[used, granted])
    if kind == "redis":
        server = request.getfixturevalue("on_redis")
        monkeypatch.setattr(testparts, "scope", testparts.Scope())
        server.call("SET", f"tk:{QUOTA_KEY}", state)
    else:
        embedded = request.getfixturevalue("use_store")("embedded").store
        assert remaining(["calendar"]) == 10
        with closing(sqlite3.connect(embedded.path)) as db, db:
            db.execute("REPLACE INTO counter VALUES (?, ?, ?)", (QUOTA_KEY, 2**50, state))
    assert remaining(["calendar"]) == 10 + granted - used
