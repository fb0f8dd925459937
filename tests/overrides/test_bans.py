"""`ban`, `limiter.block` and `limiter.unblock`."""

import io
from ipaddress import ip_address, ip_network

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser
from django.core.management import call_command
from django.db import transaction

from django_throttlekit import Policy, RateLimited, limiter, ratelimit
from django_throttlekit.models import Override, StoredPolicy
from django_throttlekit.overrides import bans
from django_throttlekit.policies.addresses import Addressing
from django_throttlekit.runtime.lifetime import current_runtime
from tests.project.views import ok
from tests.support import statuses
from tests.support.servers import wait_for

pytestmark = pytest.mark.django_db
PROBES, SCANNER = {"paths": ["/.env"], "rate": "2/h", "ban": "1day"}, "203.0.113.9"
PARTNER = Policy("partner", "20/s", key="global")


@pytest.fixture
def probe(configure, client):
    def ask(times=3, ip=SCANNER, **more):
        return statuses(client, "/.env", times, REMOTE_ADDR=ip, **more)

    configure(probes=PROBES)
    return ask


@pytest.fixture
def visit(client):
    return lambda ip=SCANNER, **more: client.get("/ok/", REMOTE_ADDR=ip, **more).status_code


def test_a_scanner_is_banned_everywhere_until_the_ban_ends(probe, visit, clock):
    assert (probe(2), visit(), probe(2)) == ([404, 404], 200, [429, 429])
    assert (visit(), visit("203.0.113.10")) == (429, 200)
    ban = Override.objects.get()
    assert (ban.action, ban.subject, ban.policy) == ("block", f"ip:{SCANNER}", "")
    clock.advance(86400)
    assert visit() == 200
    call_command("throttlekit", "prune", stdout=io.StringIO())
    assert not Override.objects.exists()


@pytest.mark.parametrize(
    "lift",
    [
        lambda: limiter.unblock(ip_address(SCANNER)),
        lambda: call_command("throttlekit", "unblock", "--ip", SCANNER, stdout=io.StringIO()),
        lambda: Override.objects.get().delete(),
    ],
)
def test_lifting_a_ban_resets_its_counter(probe, visit, lift):
    probe()
    lift()
    assert (visit(), probe()) == (200, [404, 404, 429])


def test_the_refusal_that_starts_a_ban_tells_its_length(probe, client):
    probe(2)
    assert client.get("/.env", REMOTE_ADDR=SCANNER)["Retry-After"] == "86400"


def test_a_ban_names_no_policy_that_merely_matches(configure, probe, client):
    configure(probes=PROBES, site={"rate": "300/min", "paths": ["/*"]})
    probe()
    assert client.get("/ok/", REMOTE_ADDR=SCANNER).json()["violated-policies"] == []


def test_a_network_and_a_user_can_be_banned(configure, probe, visit, client, admin_user):
    configure(probes={**PROBES, "key": "ip/24"})
    probe()
    assert (visit("203.0.113.200"), visit("203.0.114.1")) == (429, 200)
    configure(probes={**PROBES, "key": "user"})
    client.force_login(admin_user)
    probe(ip="192.0.2.1")
    assert visit("192.0.2.2") == 429


def test_a_decorator_and_a_stored_policy_can_ban(configure, mount, client, visit):
    mount(trap=ratelimit("0/h", ban="1h")(ok))
    StoredPolicy.objects.create(name="wp", rate="0/h", paths=["/wp-login.php"], ban="1h")
    for ip, at in (SCANNER, "/trap/"), ("192.0.2.1", "/wp-login.php"):
        assert (client.get(at, REMOTE_ADDR=ip).status_code, visit(ip)) == (429, 429)


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "none", "Sec-Purpose": "prefetch"},
        {"Sec-Fetch-Site": "same-origin", "Sec-Fetch-Dest": "image"},
    ],
)
def test_a_page_cannot_get_its_readers_banned(probe, visit, headers):
    assert (probe(5, headers=headers), visit()) == ([404] * 5, 200)
    assert probe(headers={"Sec-Fetch-Site": "none", "Sec-Fetch-Dest": "document"})[-1] == 429


def test_a_request_that_calls_itself_embedded_still_spends_a_quota(configure, probe):
    configure(probes={**PROBES, "rate": "2/h, 3/month"})
    assert probe(4, headers={"Sec-Fetch-Site": "cross-site"}) == [404, 404, 404, 429]


@pytest.mark.parametrize("more", [{"dry_run": True}, {"rate": "2/month"}])
def test_only_an_enforced_window_bans(configure, probe, more):
    configure(probes={**PROBES, **more})
    probe()
    assert not Override.objects.exists()


@pytest.mark.parametrize(
    ("proxies", "headers"),
    [(None, {"X-Forwarded-For": SCANNER}), (0, {"X-Forwarded-For": SCANNER}), (1, {})],
)
def test_a_proxys_address_is_never_banned(configure, probe, proxies, headers):
    configure(probes=PROBES, TRUSTED_PROXIES=proxies)
    assert probe(ip="10.0.0.1", headers=headers)[-1] == 429
    assert not Override.objects.exists()


@pytest.mark.parametrize("peer", ["127.0.0.1", "10.0.0.1", "172.17.0.1", "fd00::1"])
def test_in_production_a_private_peer_may_be_a_proxy_until_proxies_are_declared(peer):
    assert not Addressing().client({"REMOTE_ADDR": peer}).is_visitor
    assert Addressing(proxies=0).client({"REMOTE_ADDR": peer}).is_visitor


def test_a_test_can_see_its_own_client_banned(probe, visit):
    assert (probe(ip="127.0.0.1")[-1], visit("127.0.0.1")) == (429, 429)


@pytest.mark.parametrize(
    ("proxies", "forwarded", "is_banned"),
    [
        (None, "192.0.2.1", False),  # a CDN that nobody has declared
        (0, "192.0.2.1", True),
        (None, SCANNER, True),  # uvicorn has put the visitor in the peer's place
        (1, SCANNER, True),
    ],
)
def test_a_public_peer_that_forwards(configure, probe, proxies, forwarded, is_banned):
    configure(probes=PROBES, TRUSTED_PROXIES=proxies)
    assert probe(headers={"X-Forwarded-For": forwarded})[-1] == 429
    assert Override.objects.exists() == is_banned


def test_nobody_is_banned_on_the_word_of_an_outage(on_redis, probe):
    with on_redis.frozen():
        assert probe()[-1] == 429
    assert not Override.objects.exists()


def test_past_the_limit_on_bans_the_policy_only_refuses(probe, visit, monkeypatch):
    monkeypatch.setattr(bans, "MAX_BANS", 2)
    assert [probe(ip=f"192.0.2.{n}")[-1] for n in range(3)] == [429] * 3
    assert [visit(f"192.0.2.{n}") for n in range(3)] == [429, 429, 200]


@pytest.mark.parametrize("key", ["header:X-Key", "global", ["ip", "user"], lambda request: "x"])
def test_a_ban_needs_a_key_that_a_client_cannot_choose(key):
    with pytest.raises(ValueError, match="policy of its own"):
        Policy("probes", "2/h", key=key, ban="1h")


@pytest.mark.parametrize("option", ["rate", "plan"])
def test_a_ban_needs_a_fixed_rate(option):
    with pytest.raises(ValueError, match="a fixed rate"):
        Policy("probes", key="user", ban="1h", **{option: lambda who: "2/h"})


def test_in_production_a_ban_is_saved_off_the_request(production, probe, visit):
    probe()
    wait_for(lambda: visit() == 429, 3)


def test_code_can_block_and_unblock(configure, client, visit, admin_user, clock):
    client.force_login(admin_user)
    for subject in ip_address(SCANNER), ip_network("203.0.113.0/24"), admin_user:
        limiter.block(subject, "1h", note="Scraping")
        assert (visit(), Override.objects.get().note) == (429, "Scraping")
        assert (limiter.unblock(subject), limiter.unblock(subject), visit()) == (True, False, 200)
    async_to_sync(limiter.ablock)(admin_user, " Forever ")
    assert visit() == 403
    assert async_to_sync(limiter.aunblock)(admin_user)


def test_a_block_under_one_policy_leaves_the_others(configure):
    configure(a={"rate": "5/h", "key": "header:X-Key"}, b={"rate": "5/h", "key": "header:X-Key"})
    limiter.block("secret", 0.5, "a")
    assert [limiter.hit(name, "secret").allowed for name in "ab"] == [False, True]
    assert (limiter.unblock("secret", "b"), limiter.unblock("secret", "a")) == (False, True)


def test_a_block_goes_with_its_transaction(configure, visit):
    with transaction.atomic():
        limiter.block(ip_address(SCANNER), 60)
        transaction.set_rollback(True)
    assert visit() == 200


@pytest.mark.parametrize(
    "arguments",
    [
        (ip_address(SCANNER), None),
        (ip_address(SCANNER), -1),
        (ip_address(SCANNER), "soon"),
        (AnonymousUser(), 60),
        (SCANNER, 60),
        ("203.0.113.0/24", 60),
        ("", 60),
        (None, 60),
        (None, 60, Policy("by address", "1/s")),
        ("a", 60, "no such policy"),
    ],
)
def test_a_block_that_cannot_be_meant_is_refused(configure, arguments):
    with pytest.raises(ValueError):
        limiter.block(*arguments)
    assert not Override.objects.exists()


@pytest.mark.parametrize("duration", [0, 0.0, "0"])
def test_a_pause_of_no_time_does_nothing(configure, duration):
    limiter.block(None, duration, PARTNER)
    assert limiter.hit(PARTNER)


def test_a_pause_is_waited_out_and_leaves_one_row(configure, clock, monkeypatch):
    monkeypatch.setattr(limiter.time, "sleep", clock.advance)
    for _ in range(3):
        began = clock.time()
        limiter.block(None, "4", PARTNER)
        with pytest.raises(RateLimited):
            limiter.reserve(PARTNER, timeout=3)
        with limiter.reserve(PARTNER, timeout=10):
            assert 4 <= clock.time() - began < 4.1
    assert Override.objects.count() == 1


def test_in_production_this_worker_pauses_at_once(production):
    assert limiter.hit(PARTNER)
    current_runtime().loader.close()  # so no poll can be what tells it
    limiter.block(None, 30, PARTNER)
    assert not limiter.hit(PARTNER)
