"""The admin and the example in Chromium. Set SCREENSHOTS to a directory to keep pictures."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import need
from tests.support.servers import wait_for
from tests.support.site import Example, Site

POLICIES = {
    "site": {"rate": "300/min", "paths": ["/ok/"]},
    "api": {"rate": "60/min, 10000/month", "key": "user", "tiers": {"pro": "600/min"}},
    "stricter-site": {"rate": "100/min", "paths": ["/ok/"], "dry_run": True},
}
A_MADE_UP_DAY = """
import random
from datetime import timedelta
from django.contrib.auth.models import User
from django.utils import timezone
User.objects.create_superuser("admin", password="pw")
dice = random.Random(3)
for ago in range(5, 1400, 4):
    at, attack = timezone.now() - timedelta(minutes=ago), 380 < ago < 520
    policy, subject = dice.choice([("api", "user:1"),
        ("site", f"ip:198.51.100.{dice.randrange(4)}"),
        ("stricter-site", f"ip:192.0.2.{dice.randrange(30)}")])
    if attack and dice.random() < 0.7:
        policy, subject = "site", "ip:203.0.113.77"
    Denial(policy=policy, subject=subject, first_at=at, last_at=at,
        count=dice.randint(1, 160 if attack else 25),
        outcome="dry_run" if policy == "stricter-site" else "denied").save()
"""


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=need("chromium"), args=[loopback_only])
        yield browser.new_page(viewport={"width": 1360, "height": 800})
        browser.close()


def shoot(page, name):
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(directory, f"{name}.png"), full_page=True)


def test_an_operator_edits_a_policy_trips_it_finds_the_denial_and_resets_the_subject(page):
    problems = []
    page.on(
        "console",
        lambda message: "Content Security Policy" in message.text and problems.append(message.text),
    )
    page.on("pageerror", lambda error: problems.append(error))
    with Site(workers=2, DEBUG=True, THROTTLEKIT={"POLICIES": POLICIES}) as site:
        site.shell(A_MADE_UP_DAY)
        admin, customer = f"http://127.0.0.1:{site.port}/admin/django_throttlekit/", "203.0.113.9"
        page.goto(admin + "storedpolicy/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill("pw")
        page.keyboard.press("Enter")

        page.get_by_role("link", name="site", exact=True).click()
        page.get_by_label("Rate:").fill("2 per hour")
        shoot(page, "policy")
        page.keyboard.press("Enter")
        expect(page.locator("#policies")).to_contain_text("At most 2 in any hour.")
        shoot(page, "policies")
        site.everywhere("/ok/", 429, 20, ip=customer)

        page.goto(admin + "explanation/")
        page.get_by_label("Path").fill("/ok/")
        page.get_by_label("Address").fill(customer)
        page.keyboard.press("Enter")
        expect(page.locator("#explanation")).to_contain_text("0 of 2 left")
        shoot(page, "explain")

        wait_for(lambda: site.query("SELECT 1 FROM django_throttlekit_denial WHERE rate = '2/h'"))
        page.goto(admin + "denial/")
        page.locator("#searchbar").fill("hunter2")
        page.keyboard.press("Enter")
        page.wait_for_url(lambda url: "?q=key" in url and "hunter2" not in url)
        page.locator("#searchbar").fill(customer)
        page.keyboard.press("Enter")
        expect(page.locator("#result_list")).to_contain_text("2/h")
        shoot(page, "denials")
        page.locator("#action-toggle").check()
        page.locator("select[name=action]").select_option("reset_subjects")
        page.locator("button[name=index]").click()
        expect(page.locator(".messagelist")).to_contain_text("Reset 1 subject.")
        wait_for(lambda: site.request("/ok/", customer).status == 200, 2)

        page.goto(admin + "dashboard/")
        expect(page.locator("#store")).to_contain_text("Healthy")
        expect(page.locator(".tk-chart")).to_have_css("height", "170px")
        shoot(page, "dashboard")
        page.emulate_media(color_scheme="dark")
        page.get_by_role("link", name="Last 24 hours").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator(".tk-periods [aria-current]")).to_have_text("Last 7 days")
        shoot(page, "dashboard-dark")
    assert problems == []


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
