"""Follows docs/tutorial.md in a new project, with Chromium, and then the pages that build on it."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.live.test_browser import browser, page, press  # noqa: F401
from tests.projects.project import Project, Runserver
from tests.support.samples import samples
from tests.support.servers import wait_for
from tests.support.site import ROOT

TUTORIAL = "docs/tutorial.md"


def run(project, line):
    return project.run(*shlex.split(line))


def bold(words):
    """The name of a link or button, which the tutorial must spell as the page does."""
    assert f"**{words}**" in (ROOT / TUTORIAL).read_text()
    return words


@pytest.fixture
def project(tmp_path, monkeypatch):
    _install, start, _cd = samples(TUTORIAL, "Make a site")["sh"].splitlines()
    project = Project(Path(sys.executable).parent, tmp_path, "mysite/settings.py")
    run(project, start)
    project.root /= "mysite"
    for name in "settings.py", "urls.py":
        project.append(name, samples(TUTORIAL)[name])
    migrate, create_user, _serve = samples(TUTORIAL, "Go over the limit")["sh"].splitlines()
    run(project, migrate)
    monkeypatch.setenv("DJANGO_SUPERUSER_PASSWORD", "pw")
    run(project, f"{create_user} --no-input --username=admin --email=admin@example.com")
    return project


def test_from_a_new_project_to_a_denial_that_is_lifted(project, page):  # noqa: F811
    with Runserver(project) as site:
        home = f"http://127.0.0.1:{site.port}"
        assert [page.goto(f"{home}/contact/").status for _ in range(4)] == [200] * 3 + [429]
        expect(page.locator("body")).to_contain_text("Too many requests")
        headers, shown = site.request("/contact/").headers, samples(TUTORIAL)["console"]
        printed = dict(re.findall(r"(?m)^([\w-]+): (\d+)$", shown))
        assert 3500 < int(headers["Retry-After"]) <= 3600 > int(printed.pop("Retry-After"))
        assert {name: headers[name] for name in printed} == printed

        page.goto(f"{home}/admin/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill("pw")
        press(page, "Log in")
        ours = page.get_by_role("table", name=bold("Rate limits"))
        ours.get_by_role("link", name=bold("Denials"), exact=True).click()
        address = page.locator("#result_list").get_by_role("link", name="127.0.0.1").first
        wait_for(lambda: page.reload() and address.count())
        address.click()
        expect(page.locator("#standing")).to_contain_text("contact")
        press(page, bold("Reset their counters"))
        wait_for(lambda: site.request("/contact/").status == 200, 3)

        page.goto(f"{home}/admin/")
        ours.get_by_role("link", name=bold("Policies"), exact=True).click()
        page.locator("#policies").get_by_role("link", name="contact", exact=True).click()
        page.get_by_label(f"{bold('Rate')}:", exact=True).fill("10/h")
        press(page, "Save")
        wait_for(lambda: site.request("/contact/").headers["X-RateLimit-Limit"] == "10", 3)


def test_the_checklists_commands_and_the_sample_test_pass(project):
    project.append("settings.py", 'THROTTLEKIT["TRUSTED_PROXIES"] = 0')
    project.append("settings.py", 'SILENCED_SYSTEM_CHECKS = ["mail.E001"]')  # from Django 6.1
    lines = samples("docs/going-live.md")["sh"].splitlines()
    check, doctor = (run(project, line) for line in lines)
    assert re.findall(r"throttlekit\.(W\d+)", check.stderr) == ["W006"]  # as the checklist says
    assert "embedded" in doctor.stdout
    project.append("tests.py", samples("docs/testing.md")["tests.py"])
    assert project.own_tests() == 1
