"""Bans, pauses, `limit_reached` and Prometheus's metrics, across four gunicorn workers."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.site import Site

SCANNER, VISITOR = "203.0.113.9", "198.51.100.7"
POLICIES = {
    "probes": {"rate": "2/h", "paths": ["/.env"], "ban": "1day"},
    "partner": {"rate": "100000/min", "key": "global", "paths": ["/items/*"]},
    "tight": {"rate": "5/h", "paths": ["/async/"]},
}


def watched_site(**more):
    return Site(ROOT_URLCONF="tests.live.watched", THROTTLEKIT={"POLICIES": POLICIES}, **more)


@pytest.fixture(scope="module", params=["SQLite", "PostgreSQL and Redis"])
def site(request):
    servers = {}
    if request.param != "SQLite":
        servers = {
            "DATABASES": {"default": request.getfixturevalue("postgres").database()},
            "CACHES": {
                "default": request.getfixturevalue("shared_redis").cache(KEY_PREFIX="abuse")
            },
        }
    with watched_site(**servers) as running:
        running.everywhere("/ok/", 200, 20)
        yield running


def test_a_ban_and_its_lifting_reach_every_worker_within_three_seconds(site):
    for _offence in range(2):
        assert [site.request("/.env", SCANNER).status for _ in range(3)] == [404, 404, 429]
        site.everywhere("/ok/", 429, 3, ip=SCANNER)
        assert site.flood("/ok/", 32, ip=VISITOR) == {200: 32}
        assert site.request(f"/unblock/{SCANNER}/").body == b"True"
        site.everywhere("/ok/", 200, 3, ip=SCANNER)


@pytest.mark.parametrize(("proxies", "is_banned"), [(None, False), (0, True)])
def test_a_peer_that_may_be_a_silent_proxy_is_banned_only_once_proxies_are_declared(
    proxies, is_banned
):
    settings = {"POLICIES": POLICIES, "TRUSTED_PROXIES": proxies}
    with Site(workers=1, THROTTLEKIT=settings) as site:
        last = [site.request("/.env") for _ in range(3)][-1]
        assert (last.status, int(last.headers["Retry-After"]) == 86400) == (429, is_banned)
        assert ("will not ban 127.0.0.1" in site.log()) != is_banned


def test_a_pause_holds_at_once_in_its_worker_and_in_the_others_within_two_seconds(site):
    site.everywhere("/items/1/", 200, 20)
    assert site.request("/pause/").body == b"False"
    site.everywhere("/items/1/", 429, 2)


def test_limit_reached_is_sent_once_across_workers(site):
    assert site.flood("/async/", 100, ip=VISITOR) == {200: 5, 429: 95}
    site.everywhere("/async/", 429, 20, ip=VISITOR)
    assert site.log().count(f"ip:{VISITOR} reached a limit") == 1


@pytest.mark.parametrize("arguments", [[], ["--preload"]], ids=["plain", "preload"])
def test_prometheus_gets_the_sum_of_all_workers(monkeypatch, tmp_path, arguments):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    with watched_site(arguments=arguments) as site:
        assert site.flood("/async/", 200) == {200: 5, 429: 195}
        site.everywhere("/ok/", 200, 20)
        scrapes = [site.request("/metrics/").body.decode() for _ in range(8)]
    for scrape in scrapes:
        found = {
            (sample.name, sample.labels.get("outcome")): sample.value
            for family in text_string_to_metric_families(scrape)
            for sample in family.samples
        }
        assert found["throttlekit_decisions_total", "allowed"] == 5
        assert found["throttlekit_decisions_total", "denied"] == 195
        assert found["throttlekit_store_duration_seconds_count", None] > 5
    assert len(list(tmp_path.glob("counter_*"))) > 1  # a file for each worker that has counted
