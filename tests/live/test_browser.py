"""The admin and the example in Chromium. Set SCREENSHOTS to a directory to keep pictures."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.project import settings
from tests.support.programs import need
from tests.support.servers import Redis, wait_for
from tests.support.site import Example, Site

OURS = "/admin/django_throttlekit/"
GUARDED = ["django_throttlekit.auth.LoginGuard", "django.contrib.auth.backends.ModelBackend"]
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
# Starting Python is slow, so one shell both migrates and fills the database.
USERS = """
from django.core.management import call_command
call_command("migrate", verbosity=0)
from django.contrib.auth.models import User
User.objects.create_superuser("admin", password="pw")
for number in 1, 2:
    User.objects.create_user(f"member{number}", password="right")
"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        # Where there is no GPU, Chromium would emulate one, which costs more than plain drawing.
        options = [loopback_only, "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=need("chromium"), args=options)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """It fails its test on a script's error, or on anything that the site's policy forbids."""
    problems, page = [], browser.new_page(viewport={"width": 1280, "height": 800})
    page.on("console", lambda said: "Content Security" in said.text and problems.append(said.text))
    page.on("pageerror", lambda error: problems.append(error))
    yield page
    page.close()
    assert problems == []


def shoot(page, name, height=5000):
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(
            path=Path(directory, f"{name}.png"),
            full_page=True,
            clip={"x": 0, "y": 0, "width": 5000, "height": height},
        )


@contextmanager
def signed_in(page, ours, workers=2, prepare="", **more):
    with Site(workers=workers, migrate=False, DEBUG=True, THROTTLEKIT=ours, **more) as site:
        site.shell(USERS + prepare)
        site.admin = f"http://127.0.0.1:{site.port}{OURS}"
        page.goto(site.admin + "client/")
        page.locator("[name=username]").fill("admin")
        page.locator("[name=password]").fill("pw")
        page.keyboard.press("Enter")
        page.wait_for_url(site.admin + "client/")
        yield site


def press(page, name, within=None):
    with page.expect_navigation():
        (within or page).get_by_role("button", name=name, exact=True).click()


def look_up(page, site, text, until):
    """Workers write denials in the background, so the page may need another look."""

    def seen():
        if not page.url.startswith(site.admin + "client/"):
            page.goto(site.admin + "client/")
        page.get_by_label("Find a client").fill(text)
        press(page, "Find")
        return until in page.locator("#standing").inner_text()

    wait_for(seen)


def free_a_locked_out_member(page, site, number):
    def log_in(password):
        body = f"username=member{number}&password={password}"
        return site.request("/signin/", f"192.0.2.{number}", "POST", body, FORM)

    assert [log_in("wrong").status for _ in range(5)] + [log_in("right").status] == [200] * 5 + [
        429
    ]
    look_up(page, site, f"Member{number}", until=f"is refused now at 192.0.2.{number}")
    press(page, "Reset their counters")
    wait_for(lambda: log_in("right").body == b"welcome")


def find_and_lift_a_block(page, site, number):
    address = f"203.0.{number}.9"
    look_up(page, site, f"203.0.{number}.0/24", until="Counted as")
    page.get_by_label("Note").fill("A scraper")
    press(page, "Save the override")
    site.everywhere("/async/", 429, 20, ip=address)
    look_up(page, site, address, until=f"by a block on 203.0.{number}.0/24")
    press(page, "Lift", page.locator("#overrides"))
    site.everywhere("/async/", 200, 20, ip=address)


def open_policy(page, site, name):
    page.goto(site.admin + "storedpolicy/")
    page.locator("#policies").get_by_role("link", name=name, exact=True).click()


def add_a_tier(page, site, number):
    def limit(tier):
        return site.request("/ok/", "192.0.2.99", headers={"X-Tier": tier}).headers[
            "X-RateLimit-Limit"
        ]

    open_policy(page, site, "api")
    tiers = page.get_by_label("Tiers")
    tiers.fill(f"{tiers.input_value()}\nteam{number}: 200/min")
    press(page, "Save")
    wait_for(lambda: limit(f"team{number}") == "200")
    assert (limit("pro"), limit("free")) == ("600", "60")


def refuse_everything_and_undo_it(page, site, number):
    page.goto(site.admin + "storedpolicy/add/")
    page.get_by_label("Name").fill(f"closed{number}")
    page.get_by_label("Rate:").fill("0/min")
    page.get_by_label("Paths").fill("/*")
    page.route("**/static/**", lambda route: route.abort())  # they would be refused too
    press(page, "Save")
    site.everywhere("/async/", 429, 20)
    open_policy(page, site, f"closed{number}")
    page.get_by_label("Enabled").uncheck()
    press(page, "Save")
    site.everywhere("/async/", 200, 20)
    page.unroute("**/static/**")


def go_back_and_save_again(page, site):
    page.goto(site.admin + "storedpolicy/add/")
    page.get_by_label("Name:").fill("new")
    page.get_by_label("Paths:").fill("/async/")
    for rate in 5, 0:
        page.get_by_label("Rate:").fill(f"{rate}/h")
        press(page, "Save")
        expect(page.locator(".messagelist")).to_contain_text("Saved new.")
        page.go_back()
        expect(page.get_by_label("Name:")).to_have_value("new")
    site.everywhere("/async/", 429, 20)


JOBS = free_a_locked_out_member, find_and_lift_a_block, add_a_tier, refuse_everything_and_undo_it
SHOP = {
    "TIER": "tests.project.tiers.from_header",
    "POLICIES": {"api": {"rate": "60/min", "tiers": {"pro": "600/min"}, "paths": ["/ok/"]}},
}


def test_an_operators_jobs_on_sqlite_and_the_embedded_store(page):
    with signed_in(page, SHOP, AUTHENTICATION_BACKENDS=GUARDED) as site:
        for job in JOBS:
            job(page, site, 1)
        go_back_and_save_again(page, site)


def test_an_operators_jobs_on_postgres_with_redis_and_with_redis_stopped(page, postgres):
    with Redis() as redis:
        servers = {
            "DATABASES": {"default": postgres.database()},
            "CACHES": {"default": redis.cache()},
        }
        with signed_in(page, SHOP, AUTHENTICATION_BACKENDS=GUARDED, **servers) as site:
            for job in JOBS:
                job(page, site, 1)
            redis.stop()
            for job in JOBS:
                job(page, site, 2)
                expect(page.locator(".messagelist")).to_contain_text("store is down")


ADA = """
from rest_framework.authtoken.models import Token
ada = User.objects.create_user("ada", password="right", first_name="Ada", last_name="Lovelace")
Token.objects.create(user=ada, key="a" * 40)
"""
TOKEN = {"Authorization": "Token " + "a" * 40}
BILLED = {"POLICIES": {"api": {"rate": "3/h, 5/month", "key": "user", "paths": ["/api/"]}}}


def said(page):
    return page.locator(".messagelist")


def test_reset_grant_and_erase_on_postgres_with_redis(page, postgres, redis_server):
    def served(count):
        return site.flood("/api/", count, ip="192.0.2.1", headers=TOKEN)[200]

    def shows(section, text):
        wait_for(lambda: page.reload() and text in page.locator(section).inner_text())

    database = {**postgres.database(), "ATOMIC_REQUESTS": True}
    servers = {"DATABASES": {"default": database}, "CACHES": {"default": redis_server.cache()}}
    with signed_in(page, BILLED, 3, ADA, **servers) as site:
        assert served(12) == 3
        look_up(page, site, "Ada Lovelace", until="ada is refused now by the policy “api”")
        press(page, "Reset their counters")
        expect(page.locator("#limits")).to_contain_text("3 of 5 used")
        wait_for(lambda: served(1))
        wait_for(lambda: served(1))
        assert served(12) == 0

        page.locator("#grant").get_by_label("Amount").fill("10")
        page.locator("#grant").get_by_label("Lasts").select_option("Until it is spent")
        press(page, "Grant")
        wait_for(lambda: served(1))
        shows("#grants", "9 of 10 left")
        press(page, "Reset quota")
        expect(page.locator("#limits")).to_contain_text("0 of 14 used")
        shows("#erase", "forgets the 6 used")
        expect(page.locator("#erase")).to_contain_text("takes away 9 of unspent credit")
        press(page, "Revoke")
        expect(said(page)).to_contain_text("Took back 9")

        page.get_by_label("I know that this cannot be undone").check()
        assert served(12) == 0  # these denials are still in the workers
        press(page, "Erase")
        expect(said(page)).to_contain_text("Erased.")
        expect(page.locator("#history p")).to_have_count(1)
        site.stop()  # which writes all that the workers hold
        tables = "Denial, QuotaUsage, QuotaGrant"
        assert site.shell(f"print([table.objects.count() for table in ({tables})])") == "[0, 0, 0]"


ABUSE = {
    "POLICIES": {
        "trial": {"rate": "99/h", "paths": ["/ok/"], "dry_run": True},
        "probes": {"rate": "1/h", "paths": ["/.env"], "ban": "1day"},
        "api": {"rate": "9/month", "key": "user", "paths": ["/api/"]},
    }
}


def search_denials(page, site, text, until):
    def seen():
        page.goto(site.admin + "denial/")
        page.locator("#searchbar").fill(text)
        press(page, "Search")
        return until in page.locator("#changelist").inner_text()

    wait_for(seen)


def explain(page, site, method, path, value):
    page.goto(site.admin + "explanation/")
    page.get_by_label("Method").select_option(method)
    page.get_by_label("Path").fill(path)
    page.get_by_label("Address").fill("192.0.2.1")
    page.get_by_label("Key's value").fill(value)
    press(page, "Explain")
    return page.locator("#explanation")


def free_a_login_from_its_denial(page, site):
    def log_in(password):
        return site.request(
            "/signin/", "192.0.2.1", "POST", f"username=ada&password={password}", FORM
        )

    assert [log_in("wrong").status for _ in range(6)][-1] == 429
    search_denials(page, site, "Ada Lovelace", until="192.0.2.1 + ada as typed")
    answer = explain(page, site, "POST", "/signin/", "ada")
    for text in "would be denied", "ada as typed", "counted apart":
        expect(answer).to_contain_text(text)
    search_denials(page, site, "ada", until="login:client")
    page.locator("input.action-select").first.check()
    page.locator("select[name=action]").select_option("reset_subjects")
    page.locator("button[name=index]").click()
    expect(said(page)).to_contain_text("Reset 1 subject.")
    wait_for(lambda: log_in("right").body == b"welcome")


def lift_a_ban(page, site):
    assert [site.request("/.env", "203.0.113.9").status for _ in range(2)] == [404, 429]
    site.everywhere("/ok/", 429, 20, ip="203.0.113.9")
    search_denials(page, site, "203.0.113.9", until="All policies\nGET ok/")
    look_up(page, site, "ada", until="ask for their address")
    page.goto(site.admin + "override/")
    expect(page.locator("#result_list .field-what")).to_have_text("Ban")
    look_up(page, site, "203.0.113.9", until="by a ban on 203.0.113.9")
    shoot(page, "ban")
    press(page, "Lift")
    site.everywhere("/ok/", 200, 20, ip="203.0.113.9")


def log_out_under_a_harsh_limit(page, site):
    page.goto(site.admin + "storedpolicy/add/")
    page.get_by_label("Name").fill("closed")
    page.get_by_label("Rate:").fill("0/min")
    page.get_by_label("Paths").fill("/*")
    page.route("**/static/**", lambda route: route.abort())  # they would be refused too
    press(page, "Save")
    site.everywhere("/async/", 429, 20)
    assert page.goto(f"http://127.0.0.1:{site.port}/admin").ok
    press(page, "Log out")
    expect(page.locator("h1")).to_have_text("Logged out")


def test_the_pages_name_who_is_refused_and_by_what(page):
    common = ["django.middleware.common.CommonMiddleware", *settings.MIDDLEWARE]
    with signed_in(page, ABUSE, 2, ADA, AUTHENTICATION_BACKENDS=GUARDED, MIDDLEWARE=common) as site:
        page.get_by_label("Find a client").fill("Grace Hopper")
        press(page, "Find")
        expect(page.locator("#no-match")).to_contain_text("No match")
        shoot(page, "no-match")
        expect(explain(page, site, "GET", "/api/", "wrong")).to_contain_text("answers 401")
        for job in free_a_login_from_its_denial, lift_a_ban, log_out_under_a_harsh_limit:
            job(page, site)


SHOWCASE = {
    "POLICIES": {
        "site": {"rate": "300/min", "paths": ["/ok/"]},
        "api": {"rate": "10000/month", "key": "user"},
        "search": {"rate": "20/h", "key": "user"},
        "catalogue": {"max_wait": "200ms", "paths": ["/items/*"]},
        "stricter-site": {"rate": "100/min", "paths": ["/ok/"], "dry_run": True},
    }
}
PAGES = {
    "dashboard": "dashboard/",
    "client": "client/?subject=user:4",
    "denials": "denial/?outcome=refused",
    "policies": "storedpolicy/",
    "policy": "storedpolicy/add/?name=api",
    "overrides": "override/",
    "override": "override/add/",
    "explain": "explanation/",
}
IN_THE_README = {"dashboard": 1085, "client": 1100}  # and the heights to which they are cut
TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
# What a page must not have: a scroll bar for the whole of it, or an input without a border.
FAULTS = """() => [
    ...document.documentElement.scrollWidth > innerWidth ? ["the page is too wide"] : [],
    ...[...document.querySelectorAll("#content :is(input[type=text], textarea)")]
        .filter(input => input.offsetWidth && getComputedStyle(input).borderTopWidth == "0px")
        .map(input => input.name),
    ...[...document.querySelectorAll("#content .results")]
        .filter(table => innerWidth > 1000 && table.scrollWidth > table.clientWidth)
        .map(() => "columns are cut off"),
]"""


@pytest.mark.parametrize("theme", ["django", "unfold"])
def test_every_page_fits_a_desk_and_a_phone(page, theme):
    # django-unfold's own scripts need a looser Content-Security-Policy than our test site's.
    unfold = {
        "INSTALLED_APPS": ["unfold", *settings.INSTALLED_APPS],
        "MIDDLEWARE": settings.MIDDLEWARE[1:],
    }
    prepare = "from tests.support import showcase; showcase.fill()"
    with signed_in(page, SHOWCASE, 1, prepare, **(unfold if theme == "unfold" else {})) as site:
        faults = {}
        for scheme in ["light", "dark"] if os.environ.get("SCREENSHOTS") else ["light"]:
            page.emulate_media(color_scheme=scheme)
            for name, url in PAGES.items():
                assert page.goto(site.admin + url).ok
                if name == "explain":
                    page.get_by_label("Path").fill("/ok")
                    page.get_by_label("Address").fill("203.0.113.77")
                    press(page, "Explain")
                for width in 390, 1280:
                    page.set_viewport_size({"width": width, "height": 800})
                    page.evaluate(TWO_FRAMES)  # in which a theme's scripts follow the new size
                    shoot(page, f"{theme}-{scheme}-{width}-{name}")
                    faults[name, width] = page.evaluate(FAULTS)
                if (theme, scheme) == ("django", "light") and name in IN_THE_README:
                    shoot(page, name, IN_THE_README[name])
        assert {where: found for where, found in faults.items() if found} == {}

        page.goto(site.admin + PAGES["denials"])
        page.locator("input.action-select").first.check()
        page.locator("select[name=action]").select_option("reset_subjects")
        page.locator("button[name=index]").click()
        expect(page.locator("body")).to_contain_text("Reset 1 subject.")


def test_a_visitor_to_the_example_watches_a_limit_run_out_and_recover(page):
    with Example(workers=2) as site:
        page.clock.install()
        page.goto(f"http://127.0.0.1:{site.port}/")
        section = page.locator("section").first
        for text in [f"{n} of 5 left" for n in range(4, -1, -1)] + ["Refused"]:
            section.get_by_role("button").click()
            expect(section.locator("output")).to_contain_text(text)
        shoot(page, "example")
        page.clock.run_for(11_000)
        expect(section.locator("output")).to_contain_text("Ready again")
