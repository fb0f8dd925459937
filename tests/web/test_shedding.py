"""`max_wait`: who is shed, by which header, and what a wrong clock does."""

from uuid import uuid4

import pytest
from django.http import HttpResponse
from django.urls import path
from ninja import NinjaAPI

from django_throttlekit import Policy, limiter, ratelimit
from django_throttlekit.audit import totals_report
from django_throttlekit.models import Denial, Override, StoredPolicy
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.runtime.queue_time import started_at
from tests.project.views import Api, ok

pytestmark = pytest.mark.django_db
SEARCH, VISITOR = {"paths": ["/ok/"], "max_wait": "200ms"}, "203.0.113.9"


@pytest.fixture
def send(configure, client, clock):
    """send(wait) is a request that has waited so many seconds, and finds the worker busy."""

    def request(wait, at="/ok/", idle=False, browser=client, **headers):
        clock.advance(1 if idle else 0.001)
        stamp = {} if wait is None else {"X-Request-Start": f"t={clock.time() - wait:.3f}"}
        return browser.get(at, headers={"X-Forwarded-For": VISITOR, **stamp, **headers})

    configure(search=SEARCH, TRUSTED_PROXIES=1)
    return request


def statuses(send, *waits, **options):
    return [send(wait, **options).status_code for wait in waits]


def test_a_request_that_has_waited_too_long_gets_a_quick_503(send, web, caplog):
    assert statuses(send, 5, 0.2, 0.201, 0, browser=web) == [200, 200, 503, 200]
    shed = send(5)
    assert (shed["Retry-After"], shed["Cache-Control"]) == ("1", "no-store")
    assert shed.json()["violated-policies"] == ["search"]
    rows = Denial.objects.values_list("policy", "outcome", "count")
    assert list(rows) == [("search", "shed", 2)]
    assert not caplog.records  # an error in `django.request` would mail the admins each time


def test_a_clients_own_stamp_before_the_proxys_is_ignored():
    assert started_at("t=1800003600.000, t=1800000000.123") == 1_800_000_000_123


def test_a_page_that_is_served_without_its_shed_part_is_charged(configure, mount, send):
    part = ratelimit(max_wait="200ms")(ok)
    mount(page=lambda request: part(request) and HttpResponse())
    configure(api={"paths": ["/page/"], "rate": "3/h"}, TRUSTED_PROXIES=1)
    assert statuses(send, 1, 1, 1, 1, at="/page/") == [200, 200, 200, 429]


def test_it_makes_no_store_call(send, monkeypatch):
    send(0)
    monkeypatch.setattr(current_runtime().stores, "run", None)
    assert statuses(send, 0, 1) == [200, 503]


@pytest.mark.parametrize(
    "header", ["t=1800000000.123", "1800000000123", "t=1800000000123000", " T=1800000000123 D=5"]
)
def test_each_proxys_way_to_write_the_time_is_read(header):
    assert started_at(header) == 1_800_000_000_123


@pytest.mark.parametrize(
    "header", ["", "t=", "t=nan", "-1", "t=12", "9" * 5000, "t=1e12", "٣" * 10]
)
def test_an_unreadable_header_sheds_nothing(send, header):
    assert statuses(send, None, None, **{"X-Request-Start": header}) == [200, 200]


@pytest.mark.parametrize("proxies", [None, 0, ["10.0.0.0/8"]])
def test_only_a_trusted_proxy_is_believed(send, configure, proxies):
    configure(search=SEARCH, TRUSTED_PROXIES=proxies)
    assert statuses(send, 5, 5) == [200, 200]
    [flag] = totals_report.flags(current_runtime().config.policies.values())["search"]
    assert "X-Request-Start" in flag


@pytest.mark.parametrize("error", [-60, 0, 60])
def test_a_wrong_clock_sheds_no_calm_request_and_spares_no_late_one(send, error):
    assert statuses(send, error, error, error + 0.01, idle=True) == [200] * 3
    assert statuses(send, error + 0.1, error + 0.3) == [200, 503]


def test_a_worker_that_starts_in_a_crowd_does_not_learn_the_queue_as_zero(send):
    assert statuses(send, 3, idle=True) + statuses(send, 3, 3, 0.1) == [200, 503, 503, 200]


def test_a_new_worker_on_a_calm_site_sheds_nothing_behind_a_slow_clock(send, clock):
    assert statuses(send, 60, 60.05, 60, 60.3) == [200, 200, 200, 503]
    assert statuses(send, 60, 60, idle=True) == [200, 200]
    clock.advance(10)
    assert statuses(send, 60, idle=True) + statuses(send, 60.1) == [200, 200]


def test_a_worker_that_starts_in_a_very_long_queue_sheds_it_after_five_seconds(send, mount, clock):
    mount(slow=lambda request: clock.advance(5) or HttpResponse())
    assert statuses(send, 50) + statuses(send, 50, at="/slow/") == [200, 200]
    assert statuses(send, 50, 1, 0.1) == [503, 503, 200]


def test_stalls_in_a_crowd_do_not_raise_the_zero(send):
    statuses(send, 0, 0, idle=True)
    for _stall in range(3):
        assert statuses(send, 0.19) + statuses(send, 0.22, idle=True) == [200, 200]
        assert statuses(send, 0.22) == [503]


def test_a_clock_that_jumps_is_learned_from_two_idle_requests(send):
    assert statuses(send, 0, 60) == [200, 503]
    assert statuses(send, 60, 60, idle=True) + statuses(send, 60.1, 60.3) == [200, 200, 200, 503]


def test_a_slow_view_that_is_not_covered_keeps_the_worker_busy(send, mount, clock):
    mount(slow=lambda request: clock.advance(2) or HttpResponse())
    send(0)
    assert statuses(send, 0, at="/slow/") + statuses(send, 2) == [200, 503]


def test_a_tier_of_none_an_allow_and_exempt_lift_it(send, configure, admin_client):
    configure(search={**SEARCH, "tiers": {"user": None}}, TRUSTED_PROXIES=1, EXEMPT=["192.0.2.1"])
    Override.objects.create(action="allow", subject="ip:192.0.2.2")
    assert statuses(send, 1, 1) + statuses(send, 1, browser=admin_client) == [200, 503, 200]
    for address in "192.0.2.1", "192.0.2.2":
        assert statuses(send, 1, **{"X-Forwarded-For": address}) == [200]


def test_a_dry_run_only_records(send):
    StoredPolicy.objects.create(name="search", dry_run=True)
    assert statuses(send, 1, 1) == [200, 200]
    assert Denial.objects.get().outcome == "dry_run"


@pytest.mark.parametrize("kind", ["view", "drf", "ninja"])
def test_a_shed_request_spends_nothing_at_any_entry_point(send, configure, mount, kind, rf):
    configure(site={"rate": "5/h", "paths": "/*", "key": "global"}, TRUSTED_PROXIES=1)
    shedding = ratelimit(max_wait="200ms", message="We are busy.")
    api = NinjaAPI(urls_namespace=uuid4().hex)
    api.get("/")(shedding(lambda request: {}))
    view = type("Shed", (Api,), {"get": shedding(lambda self, request: ok(request))}).as_view()
    mount(path("ninja/", api.urls), view=shedding(ok), drf=view)
    assert statuses(send, 0, 1, at=f"/{kind}/") == [200, 503]
    assert send(1, at=f"/{kind}/").json()["detail"] == "We are busy."
    assert limiter.usage("site")[0].used == 1


@pytest.mark.parametrize("wait", [200, "soon", "0ms"])
def test_a_wrong_wait_is_refused(wait):
    with pytest.raises(ValueError, match="max_wait"):
        Policy("search", max_wait=wait)
