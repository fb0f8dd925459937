"""Stored policies and overrides, as requests meet them."""

from datetime import timedelta

import pytest
from django.db import transaction
from rest_framework.authentication import SessionAuthentication
from rest_framework.authtoken.models import Token

from django_throttlekit import Policy, limiter, ratelimit
from django_throttlekit.core.clock import moment
from django_throttlekit.models import Denial, Override, StoredPolicy
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support import targets
from tests.project.views import Api, ok
from tests.support import left, statuses
from tests.support.servers import wait_for

pytestmark = pytest.mark.django_db
SITE = {"rate": "2/h", "paths": "/*"}


def override(action, subject, **more):
    return Override.objects.create(action=action, subject=subject, **more)


def test_a_stored_policy_applies_and_so_does_an_update(web):
    StoredPolicy.objects.create(name="new", rate="1/h", paths=["/ok/"])
    assert statuses(web, "/ok/", 2) == [200, 429]
    StoredPolicy.objects.update(rate="2/h")
    assert statuses(web, "/ok/", 2) == [200, 429]


def test_a_row_changes_only_the_fields_filled_in(configure, client):
    configure(site={**SITE, "method": "POST", "algorithm": "token_bucket", "burst": 1})
    StoredPolicy.objects.create(name="site", rate="3/h", algorithm="fixed_window")
    assert left(client.post("/ok/")) == 2
    assert not client.get("/ok/").has_header("RateLimit")


@pytest.mark.parametrize("change", [{"enabled": False}, {"dry_run": True}, {"rate": "9/h"}])
@pytest.mark.parametrize("name", ["site", "view", "task"])
def test_a_row_reaches_policies_from_settings_decorators_and_code(
    configure, mount, client, name, change
):
    configure(site={"rate": "0/h", "views": "ok"})
    mount(a=ratelimit("0/h", group="view")(ok))

    def passing():
        return [
            client.get("/ok/").status_code == 200,
            client.get("/a/").status_code == 200,
            limiter.hit(Policy("task", "0/h"), "a").allowed,
        ]

    row = StoredPolicy.objects.create(name=name, **change)
    assert passing() == [name == each for each in ("site", "view", "task")]
    row.delete()
    assert not any(passing())


@pytest.mark.parametrize(
    "bad",
    [
        {"rate": "lots"},
        {"key": "os.getpid"},
        {"rate": "os.getpid"},
        {"paths": {"a": 1}},
        {"tiers": [[]]},
        {"method": [{}]},
    ],
)
def test_an_invalid_row_is_skipped_logged_and_flagged_and_the_rest_go_on(
    configure, admin_client, caplog, bad
):
    configure(site={**SITE, "paths": "/ok/"})
    StoredPolicy.objects.create(name="site", **bad)
    StoredPolicy.objects.create(name="other", rate="1/h", paths=["/async/"])
    override("block", "ip:nonsense")
    assert (statuses(admin_client, "/ok/", 3), statuses(admin_client, "/async/", 2)) == (
        [200, 200, 429],
        [200, 429],
    )
    assert caplog.text.count("skipped") == 2
    assert (
        "invalid, and skipped" in admin_client.get("/admin/django_throttlekit/storedpolicy/").text
    )
    assert "Invalid, and skipped" in admin_client.get("/admin/django_throttlekit/override/").text


def test_a_worker_obeys_what_is_committed_and_ignores_what_is_rolled_back(production, client):
    assert statuses(client, "/ok/", 1) == [200]
    with transaction.atomic():
        StoredPolicy.objects.create(name="undone", rate="0/h", paths=["/ok/"])
        transaction.set_rollback(True)
    StoredPolicy.objects.create(name="kept", rate="0/h", paths=["/async/"])
    wait_for(lambda: client.get("/async/").status_code == 429, 2)
    assert statuses(client, "/ok/", 1) == [200]


def test_a_worker_finds_an_update_that_nothing_announced(production, client, monkeypatch):
    monkeypatch.setattr("django_throttlekit.runtime.loader.RELOAD", 0.2)
    StoredPolicy.objects.create(name="p", rate="999/s", paths=["/ok/"])
    assert current_runtime().loader.snapshot.rows == {}
    assert left(client.get("/ok/")) == 998
    StoredPolicy.objects.update(rate="0/s")
    wait_for(lambda: client.get("/ok/").status_code == 429, 5)


@pytest.mark.parametrize("path", ["/ok/", "/async/", "/api/", "/nowhere/"])
def test_a_block_is_403_or_with_an_end_429_even_where_no_policy_applies(
    configure, web, clock, path
):
    configure(site={**SITE, "paths": "/ok/"}, api={**SITE, "paths": "/api/", "key": "user"})
    block = override("block", "ip:127.0.0.0/24")
    response = web.get(path)
    assert (response.status_code, response.has_header("Retry-After")) == (403, False)
    block.expires_at = moment(clock.ms) + timedelta(hours=1)
    block.save()
    response = web.get(path)
    assert (response.status_code, response["Retry-After"]) == (429, "3600")
    clock.advance(3600)
    assert web.get(path).status_code in (200, 404)
    assert list(Denial.objects.values_list("outcome", "count")) == [("blocked", 2)]


def test_the_most_specific_override_wins(configure, client, admin_user):
    configure(site={**SITE, "key": ["user", "header:X-Key"]})
    client.force_login(admin_user)
    ladder = [
        ("ip:127.0.0.0/8", ""),
        ("ip:127.0.0.0/24", ""),
        ("ip:127.0.0.1", ""),
        ("ip:127.0.0.1", "site"),
        (f"user:{admin_user.pk}", ""),
        (targets.of_key("k").subject, ""),
    ]
    rows = [
        override("rate", subject, policy=policy, rate=f"{10 + i}/h")
        for i, (subject, policy) in reversed(list(enumerate(ladder)))
    ]
    override("block", "ip:127.0.0.1", policy="another")
    limits = []
    for row in rows:
        limits.append(client.get("/ok/", headers={"X-Key": "k"})["X-RateLimit-Limit"])
        row.delete()
    assert limits == ["15", "14", "13", "12", "11", "10"]


def test_of_equal_overrides_the_newest_wins_and_a_new_rate_keeps_what_was_spent(configure, client):
    configure(site=SITE)
    assert statuses(client, "/ok/", 3) == [200, 200, 429]
    override("rate", "ip:127.0.0.1", rate="3/h")
    assert statuses(client, "/ok/", 2) == [200, 429]
    override("allow", "ip:127.0.0.1")
    assert statuses(client, "/ok/", 2) == [200, 200]


def test_an_untrusted_proxy_never_matches_an_allow(configure, client):
    configure(site=SITE)
    override("allow", "ip:127.0.0.1")
    assert statuses(client, "/ok/", 3, headers={"X-Forwarded-For": "203.0.113.9"}) == [
        200,
        200,
        429,
    ]


def test_a_typed_value_and_an_ipv6_network_can_be_blocked(configure, client):
    configure(site={**SITE, "key": "post:username"})
    for target in targets.of_key("Ada"), targets.of_address("2001:DB8::7"):
        override("block", target.subject, alias=target.alias)
    assert [client.post("/ok/", {"username": name}).status_code for name in ("ADA ", "bob")] == [
        403,
        200,
    ]
    assert [
        client.get("/ok/", REMOTE_ADDR=ip).status_code for ip in ("2001:db8::9", "2001:db8:1::7")
    ] == [403, 200]


def test_a_token_user_can_be_blocked_on_any_view_with_our_throttle(client, admin_user):
    override("block", f"user:{admin_user.pk}")
    assert (
        client.get(
            "/api/", headers={"Authorization": f"Token {Token.objects.create(user=admin_user)}"}
        ).status_code
        == 403
    )
    assert client.get("/api/").status_code == 200


def test_a_block_on_a_dry_run_is_a_dry_run_and_a_block_on_all_is_not(configure, client):
    configure(site={**SITE, "dry_run": True})
    override("block", "ip:127.0.0.1", policy="site")
    assert statuses(client, "/ok/", 1) == [200]
    override("block", "ip:127.0.0.1")
    assert statuses(client, "/ok/", 1) == [403]


@pytest.mark.parametrize("path", ["/ok/", "/async/", "/nowhere/"])
def test_a_users_block_holds_on_every_url_and_adds_no_vary(configure, web, django_user_model, path):
    configure(site={**SITE, "paths": "/ok/"})
    ada, ben = (django_user_model.objects.create(username=name) for name in ("ada", "ben"))
    override("block", f"user:{ada.pk}")
    web.force_login(ada)
    assert statuses(web, path, 1) == [403]
    web.force_login(ben)
    response = web.get(path)
    assert (response.status_code in (200, 404), response.has_header("Vary")) == (True, False)


@pytest.mark.parametrize("key", ["user", lambda request: request.user])
@pytest.mark.parametrize("order", [1, -1])
def test_a_users_override_reaches_all_of_an_entry_points_policies_in_any_order(
    configure, web, admin_user, key, order
):
    configure(**dict([("site", SITE), ("own", {**SITE, "rate": "9/h", "key": key})][::order]))
    override("rate", f"user:{admin_user.pk}", rate="4/h")
    web.force_login(admin_user)
    assert statuses(web, "/ok/", 5) == [200] * 4 + [429]


@pytest.mark.parametrize(
    ("action", "rate", "hers"),
    [("block", "", [403] * 3), ("allow", "", [200] * 3), ("rate", "1/h", [200, 429, 429])],
)
def test_an_override_that_names_a_user_and_a_policy_by_address_applies_to_her_alone(
    configure, web, django_user_model, action, rate, hers
):
    configure(site=SITE)
    ada, ben = (django_user_model.objects.create(username=name) for name in ("ada", "ben"))
    override(action, f"user:{ada.pk}", policy="site", rate=rate)
    web.force_login(ada)
    assert statuses(web, "/ok/", 3) == hers
    web.force_login(ben)
    response = web.get("/ok/")
    assert (response.status_code, response.has_header("Vary")) == (200, False)


def test_a_session_that_is_no_longer_valid_gains_nothing_from_an_allow(
    configure, client, admin_user
):
    configure(site=SITE)
    override("allow", f"user:{admin_user.pk}", policy="site")
    client.force_login(admin_user)
    admin_user.set_password("another")
    admin_user.save()
    assert statuses(client, "/ok/", 3) == [200, 200, 429]


def test_a_block_under_a_policy_by_address_meets_a_token_and_bad_tokens_stay_limited(
    configure, web, admin_user
):
    configure(site={**SITE, "rate": "3/h"})
    override("block", f"user:{admin_user.pk}", policy="site")
    hers = {"Authorization": f"Token {Token.objects.create(user=admin_user)}"}
    assert statuses(web, "/api/", 1, headers=hers) + statuses(web, "/api/", 1) == [403, 200]
    assert statuses(web, "/api/", 2, headers={"Authorization": "Token bad"}) == [401, 429]


@pytest.mark.parametrize("policy", ["", "other"])
def test_the_session_is_not_read_for_a_policy_that_no_override_names(
    configure, client, admin_user, django_assert_num_queries, policy
):
    configure(site=SITE, other={"rate": "1/h"})
    override("allow", f"user:{admin_user.pk}", policy=policy)
    client.force_login(admin_user)
    with django_assert_num_queries(0):
        assert statuses(client, "/ok/", 1) == [200]


@pytest.mark.parametrize("order", [1, -1])
def test_an_override_that_loads_the_user_brings_her_others_in_any_order(
    configure, client, admin_user, order
):
    configure(**dict([("a", SITE), ("b", SITE)][::order]))
    override("allow", f"user:{admin_user.pk}")
    override("rate", f"user:{admin_user.pk}", policy="a", rate="9/h")
    client.force_login(admin_user)
    assert statuses(client, "/ok/", 3) == [200] * 3


@pytest.mark.parametrize("policy", ["", "guesses"])
@pytest.mark.parametrize("more", [{}, {"tiers": {"user": "2/h"}}])
def test_a_users_allow_buys_no_guesses_at_other_accounts(
    configure, client, admin_user, policy, more
):
    configure(
        guesses={**SITE, "key": "post:username", **more},
        site={**SITE, "rate": "9/h", "key": "user"},
    )
    override("allow", f"user:{admin_user.pk}", policy=policy)
    client.force_login(admin_user)
    assert statuses(client, "/ok/", 3, "post", data={"username": "ben"}) == [200, 200, 429]


@pytest.mark.parametrize("key", ["ip", "global"])
@pytest.mark.parametrize("algorithm", ["sliding_window", "token_bucket"])
def test_a_users_own_rate_neither_spends_nor_refills_what_strangers_share(
    configure, client, admin_client, admin_user, clock, key, algorithm
):
    configure(site={**SITE, "key": key, "algorithm": algorithm})
    override("rate", f"user:{admin_user.pk}", policy="site", rate="36000/h")
    theirs = []
    for _ in range(3):
        assert statuses(admin_client, "/ok/", 2) == [200, 200]
        clock.advance(1)
        theirs += statuses(client, "/ok/", 1)
    assert theirs == [200, 200, 429]


def test_a_users_own_rate_leaves_her_under_a_quota_that_all_share(
    configure, client, admin_client, admin_user
):
    configure(site={**SITE, "rate": "9/h, 3/month", "key": "global"})
    override("rate", f"user:{admin_user.pk}", policy="site", rate="99/h")
    assert statuses(client, "/ok/", 2) + statuses(admin_client, "/ok/", 2) == [200] * 3 + [429]


def test_the_later_look_for_a_blocked_user_repeats_no_callable_and_no_audit(configure, client):
    asked = []
    configure(site={**SITE, "dry_run": True, "cost": lambda request: asked.append(1) or 1})
    override("block", "ip:127.0.0.1", policy="site")
    override("block", "user:999", policy="site")
    assert statuses(client, "/api/", 1) == [200]
    assert (asked, [denial.count for denial in Denial.objects.all()]) == ([1], [1])


@pytest.mark.parametrize(
    "options",
    [
        {"tiers": {"user": "2/h"}},
        {"rate": lambda request: "2/h" if request.user.is_active else "1/h"},
        {"key": lambda request: request.user.username, "count_if": lambda response: True},
    ],
)
def test_a_users_allow_reaches_a_policy_that_loads_her(
    configure, admin_client, admin_user, options
):
    configure(site={**SITE, **options})
    override("allow", f"user:{admin_user.pk}")
    assert statuses(admin_client, "/ok/", 3) == [200] * 3


def test_a_users_own_rate_leaves_her_under_slots_that_all_share(
    configure, admin_client, admin_user
):
    configure(site={**SITE, "key": "global", "concurrency": 1})
    override("rate", f"user:{admin_user.pk}", policy="site", rate="99/h")
    with limiter.reserve("site"):
        assert statuses(admin_client, "/ok/", 1) == [429]
    assert statuses(admin_client, "/ok/", 1) == [200]


@pytest.mark.parametrize(("action", "policy"), [("allow", "site"), ("block", "")])
def test_a_strangers_override_leaves_an_address_that_a_policy_allows(
    configure, client, action, policy
):
    configure(site=SITE)
    override("block", "ip:127.0.0.0/8")
    override("allow", "ip:127.0.0.1", policy="site")
    override(action, "user:999", policy=policy)
    assert statuses(client, "/api/", 1) == [200]


def test_an_authenticator_that_asks_the_limiter_runs_once(
    configure, mount, admin_client, admin_user
):
    decisions = []

    class Limited(SessionAuthentication):
        def authenticate(self, request):
            decisions.append(limiter.hit("auth", request))
            return super().authenticate(request)

    mount(a=Api.as_view(authentication_classes=[Limited]))
    configure(auth={"rate": "999/h"})
    override("rate", f"user:{admin_user.pk}", policy="auth", rate="9999/h")
    assert (statuses(admin_client, "/a/", 1), len(decisions)) == ([200], 1)


@pytest.mark.parametrize("options", [{"key": "user"}, {"rate": lambda request: "2/h"}])
def test_a_visitors_session_is_read_once_under_a_policy_that_an_override_names(
    configure, client, django_assert_num_queries, options
):
    configure(site={**SITE, **options})
    override("allow", "user:999", policy="site")
    assert client.session.session_key
    with django_assert_num_queries(1):
        assert statuses(client, "/ok/", 1) == [200]


def test_a_block_beats_a_more_specific_rate(configure, client):
    configure(site=SITE)
    override("block", "ip:127.0.0.0/8")
    override("rate", "ip:127.0.0.1", policy="site", rate="9/h")
    assert statuses(client, "/ok/", 1) == [403]


@pytest.mark.parametrize("guards", [{"count_if": [401]}, {"key": "post:username"}])
def test_a_rate_for_all_policies_never_loosens_a_limit_on_guesses(configure, client, guards):
    configure(guesses={**SITE, **guards})
    override("rate", "ip:127.0.0.1", rate="999/h")
    assert statuses(client, "/ok/?status=401", 3) == [401, 401, 429]
    override("rate", "ip:127.0.0.1", rate="3/h", policy="guesses")
    assert statuses(client, "/ok/?status=401", 2) == [401, 429]


@pytest.mark.parametrize(("rate", "passing"), [("100/min", 3), ("100/min, 4/month", 4)])
def test_another_rate_keeps_the_quota_unless_it_names_one(configure, client, rate, passing):
    configure(site={**SITE, "rate": "1/min, 3/month"})
    override("rate", "ip:127.0.0.1", rate=rate)
    assert statuses(client, "/ok/", 5).count(200) == passing
