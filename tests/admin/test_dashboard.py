import html
import re
from datetime import datetime, timedelta

import pytest

from django_throttlekit import Policy, limiter, ratelimit
from django_throttlekit.audit import summaries
from django_throttlekit.models import Override
from tests.project.views import ok
from tests.support import statuses

pytestmark = pytest.mark.django_db
DASHBOARD = "/admin/django_throttlekit/dashboard/"
NONE = Policy("none", "0/h")


@pytest.fixture
def a_day(configure, mount, client, clock):
    configure(trial={"rate": "0/h", "dry_run": True}, quiet={"rate": "1/h", "dry_run": True})
    mount(a=ratelimit("0/h", block=False, group="soft")(ok))
    Override.objects.create(action="block", subject="ip:192.0.2.9")
    limiter.hit(NONE, "long ago")
    clock.advance(2 * 86400 + 17 * 60)
    limiter.hit(NONE, "a")
    clock.advance(22 * 3600)
    limiter.hit(NONE, "a")
    clock.advance(3600 + 59 * 60)
    for subject in "aab":
        limiter.hit(NONE, subject)
    limiter.hit("trial", "a")
    assert statuses(client, "/a/", 2) == [200, 200]
    assert client.get("/ok/", REMOTE_ADDR="192.0.2.9").status_code == 403


def checked_links(admin_client, response):
    """The dashboard's links to denials, each of which must open rows that add up to its figure."""
    links = set(re.findall(r'href="([^"]*denial/\?[^"]*)">(\d+)</a>', response.text))
    for url, figure in links:
        rows = admin_client.get(html.unescape(url)).context["cl"].queryset
        assert sum(row.count for row in rows) == int(figure), url
    return links


@pytest.mark.parametrize(("period", "denied"), [("hour", 4), ("day", 6), ("week", 7)])
@pytest.mark.parametrize("few", [1, summaries.FEW])
def test_every_figure_opens_the_rows_that_add_up_to_it(
    a_day, admin_client, monkeypatch, period, denied, few
):
    monkeypatch.setattr(summaries, "FEW", few)
    response = admin_client.get(DASHBOARD, {"period": period})
    chart = response.context["chart"]
    assert [chart[kind].requests for kind in ("refused", "dry_run", "flagged")] == [denied, 1, 2]
    assert len(checked_links(admin_client, response)) >= 10


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Australia/Lord_Howe"])
@pytest.mark.parametrize("few", [1, summaries.FEW])
def test_no_denial_is_lost_or_doubled_when_local_clocks_go_back(
    settings, admin_client, monkeypatch, clock, zone, few
):
    settings.USE_TZ, settings.TIME_ZONE = False, zone
    monkeypatch.setattr(summaries, "FEW", few)
    change = {"Europe/Berlin": "2026-10-25T01:00Z", "Australia/Lord_Howe": "2026-04-04T15:00Z"}
    clock.set(datetime.fromisoformat(change[zone]) - timedelta(hours=2))
    for denials in range(1, 13):
        clock.advance(20 * 60)
        limiter.hit(NONE, "a")
        response = admin_client.get(DASHBOARD)
        assert response.context["chart"]["refused"].requests == denials
    assert checked_links(admin_client, response)


def test_the_chart_is_drawn_the_same_in_any_language(a_day, settings, admin_client):
    settings.LANGUAGE_CODE, settings.USE_THOUSAND_SEPARATOR = "de", True
    response = admin_client.get(DASHBOARD)
    assert 'height="57.14"' in response.text
    assert [(row["policy"], row["clients"]) for row in response.context["trials"]] == [
        ("trial", 1),
        ("quiet", 0),
    ]


def test_it_shows_the_denied_share(configure, admin_client, client):
    configure(site={"rate": "3/h", "paths": "/ok/"})
    statuses(client, "/ok/", 4)
    assert ">25.0%<" in admin_client.get(DASHBOARD).text


def test_it_shows_who_is_nearest_their_quota_now(admin_client, django_user_model, clock):
    api = Policy("api", "10/month")
    ada, bob, cy = (django_user_model.objects.create(username=n) for n in ("ada", "bob", "cy"))
    limiter.hit(api, cy, 10)
    clock.advance(31 * 86400)
    limiter.hit(api, ada, 3)
    limiter.hit(api, bob, 9)
    response = admin_client.get(DASHBOARD)
    assert [re.sub("<.*?>", "", link) for link, _ in response.context["nearest"]] == ["bob", "ada"]
    assert "9 of 10" in response.text


@pytest.mark.parametrize("by", ["plan", "tier", "override"])
def test_the_nearest_quotas_have_the_present_limit_after_an_upgrade(
    configure, admin_client, django_user_model, by
):
    ada, bob, cy = (django_user_model.objects.create(username=n) for n in ("ada", "bob", "cy"))
    rates = {"free": "10/month", "pro": "100/month", "unlimited": None}
    tier_of = dict.fromkeys([ada, bob, cy], "free")
    options = {
        "plan": {"plan": lambda user: rates[tier_of[user]]},
        "tier": {"tiers": rates},
        "override": {"rate": rates["free"]},
    }
    configure(members={"key": "user", **options[by]}, TIER=lambda request: tier_of[request.user])
    for user, cost in (ada, 10), (bob, 5), (cy, 10):
        limiter.hit("members", user, cost, tier="free")
    tier_of.update({ada: "pro", cy: "unlimited"})
    if by == "override":
        Override.objects.create(action="rate", subject=f"user:{ada.pk}", rate=rates["pro"])
        Override.objects.create(action="allow", subject=f"user:{cy.pk}")
    nearest = admin_client.get(DASHBOARD).context["nearest"]
    assert [(row.limit, row.share) for _, row in nearest] == [(10, 0.5), (100, 0.1)]


def test_shed_requests_are_an_outcome_of_their_own(configure, admin_client, client, clock):
    configure(search={"rate": "1/h", "max_wait": "200ms", "paths": "/ok/"}, TRUSTED_PROXIES=1)

    def answer(waited):
        sent = {"X-Request-Start": f"t={clock.time() - waited}", "X-Forwarded-For": "192.0.2.1"}
        return client.get("/ok/", headers=sent).status_code

    assert [answer(waited) for waited in (0, 0, 5, 5, 5)] == [200, 429, 503, 503, 503]
    response = admin_client.get(DASHBOARD)
    [row] = response.context["policies"]
    for figures in response.context["chart"], row:
        assert (figures["refused"].requests, figures["shed"].requests) == (1, 3)
    assert [figure.requests for _, figure in response.context["subjects"]] == [1]
    assert any("outcome=shed" in url for url, _ in checked_links(admin_client, response))


def test_max_wait_is_flagged_under_asgi(configure, web, admin_user):
    configure(search={"max_wait": "200ms", "paths": "/ok/"}, AUDIT=False)
    web.force_login(admin_user)
    page = web.get("/admin/django_throttlekit/storedpolicy/")
    assert ("Use concurrency" in page.text) == hasattr(page, "asgi_request")
