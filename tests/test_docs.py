"""Runs the recipes and samples as they are printed."""

import re
from importlib import import_module

import pytest
from django.contrib.auth.models import Group
from rest_framework.authtoken.models import Token

from django_throttlekit import conf
from django_throttlekit.models import Denial, StoredPolicy
from django_throttlekit.policies.options import OPTIONS
from tests.support import statuses
from tests.support.samples import load, run, samples
from tests.support.site import ROOT

pytestmark = pytest.mark.django_db
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_plans_and_one_customers_override(recipe, client, django_user_model):
    blocks = recipe("Plans with a monthly quota")
    ada = django_user_model.objects.create(username="ada")
    token = {"Authorization": f"Token {Token.objects.create(user=ada)}"}
    assert statuses(client, "/api/", 61, headers=token) == [200] * 60 + [429]
    ada.groups.add(Group.objects.create(name="pro"))
    assert re.findall(r"r=(\d+)", client.get("/api/", headers=token)["RateLimit"]) == [
        "539",
        "499939",
    ]
    run(blocks["sh"])
    assert re.findall(r"r=(\d+)", client.get("/api/", headers=token)["RateLimit"]) == [
        "1938",
        "899938",
    ]


def test_bad_tokens(recipe, client):
    recipe("Bad tokens")
    assert set(statuses(client, "/api/", 60)) == {200}
    assert statuses(client, "/api/", 51, headers={"Authorization": "Token bad"}) == [401] * 50 + [
        429
    ]


def test_a_dry_run_is_watched_and_then_enforced(recipe, client):
    recipe("Roll out with a dry run")
    assert set(statuses(client, "/ok/", 101)) == {200}
    assert list(Denial.objects.values_list("policy", "outcome")) == [("stricter", "dry_run")]
    StoredPolicy.objects.create(name="stricter", dry_run=False)
    assert statuses(client, "/ok/", 101) == [200] * 100 + [429]


def test_the_manuals_commands_and_its_sample_test(
    configure, django_user_model, client, settings, throttlekit_clock
):
    configure(api={"rate": "5/min", "key": "user"})
    django_user_model.objects.create(username="ada")
    run(samples("docs/admin.md", "The command")["sh"])
    load(samples("docs/testing.md")["test_limits.py"]).test_the_limit_recovers(
        client, settings, throttlekit_clock
    )


def test_the_readmes_settings_are_those_of_the_guides():
    def read(*code):
        return load("INSTALLED_APPS, MIDDLEWARE = [], []\n" + "".join(code))

    sections = [
        ("docs/tutorial.md", "Add the app"),
        ("docs/logins.md", "Protect logins"),
        ("docs/under-attack.md", "A crowd of crawlers"),
    ]
    guides = read(*(samples(*section)["settings.py"] for section in sections))
    readme = read(samples("README.md")["settings.py"])
    assert readme.THROTTLEKIT["POLICIES"] == guides.THROTTLEKIT["POLICIES"]
    assert readme.AUTHENTICATION_BACKENDS == guides.AUTHENTICATION_BACKENDS


def test_the_reference_is_complete():
    source = "".join(path.read_text() for path in ROOT.glob("django_throttlekit/**/*.py"))
    for page, names in (
        ("settings", conf._READERS),
        ("policies", OPTIONS),
        ("checks", re.findall(r'"([EW]0\d\d)"', source)),
    ):
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [name for name in names if f"`{name}`" not in text] == []


def test_the_api_page_names_everything_that_is_public():
    text = (ROOT / "docs/api.md").read_text()
    modules = ["", ".limiter", ".drf", ".ninja", ".channels", ".auth", ".testing"]
    names = [
        name for each in modules for name in import_module(f"django_throttlekit{each}").__all__
    ]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(.]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
