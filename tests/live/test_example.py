import json
import re
from datetime import datetime
from ipaddress import ip_address

import pytest
import urllib3
from playwright.sync_api import expect

from django_throttlekit import Policy, limiter
from tests.live.test_browser import browser, page, shoot  # noqa: F401 (fixtures)
from tests.support.servers import wait_for
from tests.support.site import Example

FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.mark.parametrize(("server", "store"), [("gunicorn", "embedded"), ("uvicorn", "redis")])
def test_it_shows_plans_and_logins(redis_server, server, store):
    with Example(
        server, 2, env={"REDIS_URL": redis_server.url} if store == "redis" else {}
    ) as site:
        printed = site.manage("prepare").stdout
        free, pro = (
            {"Authorization": f"Token {token}"} for token in re.findall(r"token (\w+)", printed)
        )
        assert site.flood("/api/books/", 15, headers=free) == {200: 10, 429: 5}
        assert site.flood("/api/books/", 15, headers=pro) == {200: 15}

        def login(name, password):
            return site.request(
                "/api/token/", None, "POST", f"username={name}&password={password}", FORM
            ).status

        assert [login("free", "guess") for _ in range(6)] == [400] * 5 + [429]
        assert login("admin", re.search(r"password (\S+)", printed)[1]) == 200
        assert site.request("/search/?q=dracula").body == b'{"found": ["Dracula"]}'
    assert bool(redis_server.stored()) == (store == "redis")


def test_its_schema_validates_and_shows_the_429():
    with Example(workers=1) as site:
        schema = site.manage(
            "spectacular", "--validate", "--fail-on-warn", "--format", "openapi-json"
        ).stdout
    for path, method in ("/api/books/", "get"), ("/api/token/", "post"):
        assert (
            "Retry-After"
            in json.loads(schema)["paths"][path][method]["responses"]["429"]["headers"]
        )


def test_a_client_that_obeys_retry_after_is_never_refused_twice_in_a_row():
    with Example(workers=2) as site, urllib3.PoolManager(retries=urllib3.Retry(5)) as http:
        responses = [
            http.request("GET", f"http://127.0.0.1:{site.port}/search/") for _ in range(14)
        ]
    assert {response.status for response in responses} == {200}
    assert max(len(response.retries.history) for response in responses) == 1


@pytest.mark.parametrize("algorithm", ["sliding_window", "token_bucket"])
def test_replay_of_its_gunicorn_log_agrees_with_the_limiter(clock, algorithm):
    with Example(workers=2, arguments=["--access-logfile", "access.log"]) as site:
        site.flood("/", 400)
        site.stop()
        trial = ["--rate", "40/s, 90/min", "--algorithm", algorithm, "--json"]
        [replayed] = json.loads(site.manage("throttlekit", "replay", "access.log", *trial).stdout)[
            "policies"
        ]
        stamps = re.findall(r"\[(.*?)\]", (site.dir / "access.log").read_text())
    policy, denied = Policy("p", "40/s, 90/min", algorithm=algorithm), 0
    for at in sorted(datetime.strptime(stamp, "%d/%b/%Y:%H:%M:%S %z") for stamp in stamps):
        clock.set(at.timestamp())
        denied += not limiter.hit(policy, ip_address("127.0.0.1"))
    assert (replayed["requests"], replayed["denied"]) == (len(stamps), denied)
    assert denied > 200


def test_a_members_meters_follow_the_plan_and_the_stream(page):  # noqa: F811
    with Example(workers=1) as site:
        password = re.search(r"password (\S+)", site.manage("prepare").stdout)[1]
        for name, minute, month, budget in ("free", 10, 1000, 50), ("pro", 600, 500000, 100):
            page.goto(f"http://127.0.0.1:{site.port}/login/")
            page.get_by_label("Username").fill(name)
            page.get_by_label("Password").fill(password)
            page.get_by_role("button", name="Sign in").click()
            page.get_by_role("button", name="Suggest a book").click()
            expect(page.locator("section").first).to_contain_text(re.compile("[89] of 10 left"))
            search, api, stream, usage = (page.locator("section").nth(n) for n in range(1, 5))
            search.get_by_role("button").click()
            expect(search).to_contain_text(re.compile(r"[67] of 8 left"))
            api.get_by_role("button").click()
            expect(api).to_contain_text(f"{minute - 1} of {minute} left")
            expect(usage).to_contain_text(f"1 of {month:,}")
            stream.get_by_role("button").click()
            expect(usage).not_to_contain_text(re.compile(rf"\b0 of {budget:,}"), timeout=20_000)
            words = len(stream.locator("pre").inner_text().split()) - 1  # less the status
            expect(usage).to_contain_text(f"{words} of {budget:,}")
            page.set_viewport_size({"width": 360, "height": 800})
            shoot(page, f"example-360-{name}")
            assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_member_goes_into_overage_and_tops_up(page):  # noqa: F811
    with Example(workers=2) as site:
        password = re.search(r"password (\S+)", site.manage("prepare").stdout)[1]
        site.shell(
            "from django.contrib.auth.models import User\n"
            "from django_throttlekit import limiter\n"
            "assert limiter.hit('words', User.objects.get(username='pro'), 130)"
        )
        page.goto(f"http://127.0.0.1:{site.port}/login/")
        page.get_by_label("Username").fill("pro")
        page.get_by_label("Password").fill(password)
        page.get_by_role("button", name="Sign in").click()
        usage = page.locator("#usage")
        expect(usage).to_contain_text("130 of 100 30 in overage")
        page.get_by_role("button", name="Top up 100 words").click()
        expect(usage).to_contain_text("130 of 200 70 of credit left")
        expect(usage).not_to_contain_text("in overage")
        shoot(page, "example-credit")


def test_a_visitor_who_acts_like_a_scanner_is_banned_and_told_the_wait_in_words(page):  # noqa: F811
    with Example(workers=1) as site:
        page.goto(f"http://127.0.0.1:{site.port}/")
        scanner, other = page.locator("#ban"), page.locator("section").first
        for text in "1 of 2 left", "0 of 2 left", "Refused":
            scanner.get_by_role("button").click()
            expect(scanner.locator("output")).to_contain_text(text)
        wait_for(lambda: site.request("/healthz").status == 429, 3)
        other.get_by_role("button").click()
        expect(other.locator("output")).to_have_text(re.compile(r"Try again in 1?\d seconds"))
        shoot(page, "example-ban")
        assert page.evaluate("[1, 300, 43200, 1252849].map(inWords)") == [
            "in 1 second",
            "in 5 minutes",
            "in 12 hours",
            "in 15 days",
        ]
