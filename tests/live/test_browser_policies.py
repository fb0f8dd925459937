"""The policy form and list in Chromium, with two workers and two operators."""

from playwright.sync_api import expect

from tests.live.test_browser import browser, open_policy, page, press, signed_in  # noqa: F401
from tests.support.servers import wait_for

POLICIES = {
    "api": {"rate": "60/min", "tiers": {"user": "600/min"}, "paths": ["/ok/"]},
    "plans": {"plan": "tests.support.forms.by_the_minute", "paths": ["/async/"]},
}


def save(tab, **typed):
    for name, text in typed.items():
        tab.locator(f"#id_{name}").fill(text)
    press(tab, "Save")


def type_what_people_type(tab, site):
    tab.goto(site.admin + "storedpolicy/add/")
    save(tab, name="api", rate="no limit", key="post:email ip", paths="example.com/x/")
    for fix in "named api. Open it", 'write "unlimited"', '"post:email, ip"', "Write '/x/'":
        expect(tab.locator("#storedpolicy_form")).to_contain_text(fix)
    save(tab, name="new", rate="5/min", key="ip", paths="/x/", penalty="15min 1h 1day", ban="1day")
    expect(tab.locator("#policies")).to_contain_text("each time: 15min, 1h, 1day.")
    expect(tab.locator("#policies")).to_contain_text("blocked everywhere for 1day.")


def add_tiers_side_by_side(tab, other, site):
    for each in tab, other:
        open_policy(each, site, "api")
    save(other, tiers="user: 600/min\nteam: 200/min")
    save(tab, tiers="user: 600/min\nfree: 5/min")
    expect(tab.get_by_label("Tiers")).to_have_value("user: 600/min\nteam: 200/min\nfree: 5/min")
    save(tab)
    expect(tab.locator("#policies")).to_contain_text("team: 200/min; free: 5/min")


def save_after_a_revert(tab, other, site):
    for each in tab, other:
        open_policy(each, site, "api")
    other.get_by_role("link", name="Revert to settings").click()
    press(other, "Revert to settings")
    save(tab, rate="7/min")
    expect(tab.locator("#storedpolicy_form")).to_contain_text("Nothing was saved")
    tab.locator("#history summary").click()
    expect(tab.get_by_text("Reverted api.")).to_be_visible()
    expect(tab.get_by_text("Tiers: added team: 200/min.")).to_be_visible()
    save(tab)
    expect(tab.locator(".messagelist")).to_contain_text("Rate: changed from 60/min to 7/min.")


def break_a_plan(tab, site):
    def says_so():
        tab.goto(site.admin + "storedpolicy/")
        return tab.locator("#policies .tk-failing").count()

    open_policy(tab, site, "plans")
    tab.get_by_label("Algorithm").select_option("calendar")
    save(tab)
    wait_for(lambda: site.request("/async/").status == 503)
    wait_for(says_so)
    expect(tab.locator("#policies")).to_contain_text("For 600/min, use fixed_window.")


def test_an_edit_does_what_it_says(page, browser):  # noqa: F811
    with signed_in(page, {"POLICIES": POLICIES}) as site:
        with browser.new_context(storage_state=page.context.storage_state()) as colleague:
            other = colleague.new_page()
            add_tiers_side_by_side(page, other, site)
            save_after_a_revert(page, other, site)
        type_what_people_type(page, site)
        break_a_plan(page, site)
