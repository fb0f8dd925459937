import sqlite3
from contextlib import closing

import pytest
from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import connection
from rest_framework.authtoken.views import obtain_auth_token

from django_throttlekit import Policy, ratelimit
from django_throttlekit.middleware import RateLimitMiddleware
from tests.project.views import Api, ok


def found():
    return [
        (m.id.removeprefix("throttlekit."), m.msg) for m in checks.run_checks(tags=["throttlekit"])
    ]


def test_a_project_with_no_configuration_passes():
    assert found() == []


def test_no_migration_is_missing(db):
    call_command("makemigrations", "--check", "--dry-run", verbosity=0)


@pytest.mark.parametrize(
    ("name", "value", "code", "fix"),
    [
        ("TRUSTED_PROXY", 1, "E001", "Did you mean 'TRUSTED_PROXIES'"),
        ("enabled", True, "E001", "Did you mean 'ENABLED'"),
        ("ENABLED", "maybe", "E002", "True or False"),
        ("CACHE", "redis", "E002", "alias in CACHES"),
        ("STATE_DIR", "state", "E002", "absolute path"),
        ("POLICIES", [], "E002", "Give a dict"),
        ("TRUSTED_PROXIES", True, "E002", "whole number"),
        ("TRUSTED_PROXIES", ["0.0.0.0/0"], "E002", "number of proxies"),
        ("CLIENT_IP_HEADER", "X-Real-IP", "E002", "TRUSTED_PROXIES"),
        ("IPV6_PREFIX", 129, "E002", "16 to 128"),
        ("EXEMPT", ["localhost"], "E002", "not an address"),
        ("TIER", "no.such.thing", "E006", "dotted path"),
        ("HEADERS", ["draft"], "E002", "ietf, x-ratelimit"),
        ("DENIED_VIEW", "tests.project.views.ok", "E002", "(request, decision)"),
        ("ON_STORE_ERROR", "open", "E002", "local, allow, deny"),
        ("STORE_TIMEOUT", 250, "E002", "seconds"),
        ("AUDIT", None, "E002", "True or False"),
        ("AUDIT_DAYS", 0, "E002", "from 1"),
    ],
)
def test_a_wrong_setting_names_itself_its_value_and_the_fix(
    settings, client, name, value, code, fix
):
    settings.THROTTLEKIT = {name: value}
    [(number, text)] = found()
    assert number == code
    assert text.startswith(f"THROTTLEKIT[{name!r}] = {value!r}: ")
    assert fix in text
    with pytest.raises(ImproperlyConfigured) as raised:
        client.get("/ok/")
    assert text in str(raised.value)


@pytest.mark.parametrize(
    ("options", "code", "fix"),
    [
        ({"methods": "POST"}, "E003", "Did you mean 'method'"),
        ({"rate": "1,00/day"}, "E004", "1000/day"),
        ({"key": "session:id"}, "E004", "header:NAME"),
        ({"key": "203.0.113.9"}, "E004", "override"),
        ({"key": "no.such.thing"}, "E006", "dotted path"),
        ({"key": lambda: 1}, "E006", "(group, request)"),
        ({"algorithm": "leaky"}, "E004", "token_bucket"),
        ({"cost": -1}, "E004", "whole number"),
        ({"method": "PSOT"}, "E004", "POST"),
        ({"paths": ["api/*"]}, "E004", "slash"),
        ({"paths": ["^/api/.*"]}, "E004", "glob"),
        ({"views": ["/login/"]}, "E004", "paths"),
        ({"views": ["sigin"]}, "E013", "Did you mean 'signin'"),
        ({"exclude": ["healthz"], "paths": "/*"}, "E013", "No URL has this name"),
        ({"tiers": ["pro"]}, "E004", "each tier"),
        ({"dry_run": "perhaps"}, "E004", "True or False"),
        ({"count_if": [4010]}, "E004", "4xx"),
        ({"count_if": []}, "E004", "4xx"),
        ({"penalty": "long"}, "E004", "30min"),
        ({"concurrency": 0}, "E004", "from 1"),
        ({"on_store_error": "fail"}, "E004", "local"),
        ({"burst": 5}, "E005", "token_bucket"),
        ({"buckets": 5}, "E005", "sliding_counter"),
        ({"rate": "1/s, 9/h", "algorithm": "gcra", "burst": 5}, "E005", "one rate"),
        ({"rate": "5/min", "algorithm": "calendar"}, "E005", "fixed_window"),
        (
            {"rate": "5/s", "algorithm": "sliding_counter", "buckets": 7},
            "E005",
            "whole milliseconds",
        ),
        ({"rate": "1000000000/365d", "algorithm": "gcra"}, "E005", "exactly"),
    ],
)
def test_a_wrong_option_names_itself_and_the_fix(configure, options, code, fix):
    configure(p={"rate": "5/min", **options})
    [(number, text)] = found()
    assert number == code
    assert text.startswith(f"THROTTLEKIT['POLICIES']['p'][{next(iter(options))!r}] = ")
    assert fix in text


def test_all_that_is_wrong_is_reported_at_once(configure):
    configure(a={}, b="5/min", AUDIT=3)
    assert sorted(code for code, _ in found()) == ["E002", "E002", "E005"]


def test_options_are_read_as_people_type_them():
    tidy = Policy(
        "p",
        "5/min",
        key=["ip", "header:X-Key"],
        algorithm="token_bucket",
        method=["POST", "PUT"],
        burst=9,
    )
    typed = Policy(
        " p ",
        "5 Per Min",
        key="IP, Header: x-key",
        algorithm=" Token Bucket",
        method="put; post",
        burst=" 9",
    )
    assert (typed.limits[0].counter, typed.limits[0].capacity) == (tidy.limits[0].counter, 9)


@pytest.mark.parametrize(
    ("other", "code"),
    [
        ("corsheaders.middleware.CorsMiddleware", "E010"),
        ("django.contrib.auth.middleware.AuthenticationMiddleware", "E011"),
        ("django.middleware.locale.LocaleMiddleware", "E011"),
    ],
)
def test_the_order_of_the_middleware_is_checked(settings, configure, other, code):
    configure(p={"rate": "5/min", "views": "ok", "key": "user"})
    ours = settings.MIDDLEWARE[-1]
    settings.MIDDLEWARE = [ours, other]
    [(number, text)] = found()
    assert (number, f"below {other}" in text) == (code, True)
    settings.MIDDLEWARE = [other, ours]
    assert found() == []


def test_paths_need_the_middleware(configure, no_middleware):
    configure(p={"rate": "5/min", "paths": "/*"})
    assert [code for code, _ in found()] == ["E009"]


def test_a_drf_view_under_a_per_user_policy_needs_our_throttle(configure, mount):
    mount(token=obtain_auth_token)
    configure(p={"rate": "5/min", "paths": "/*", "key": "user"})
    [(code, text)] = found()
    assert (code, "ObtainAuthToken" in text) == ("E012", True)
    configure(p={"rate": "5/min", "paths": "/*", "key": "user", "exclude": "token"})
    assert found() == []


def test_decorators_are_checked_too(configure, mount):
    configure(shared={"rate": "9/min"})
    mount(
        a=ratelimit(policy="nowhere")(ok),
        b=ratelimit("5/min", key="no.such.key")(ok),
        c=ratelimit("5/min", group="shared")(ok),
    )
    assert sorted(code for code, _ in found()) == ["E006", "E008", "W001"]


@pytest.mark.parametrize(
    ("count", "words"),
    [
        (1, "the view v0."),
        (4, "the views v0, v1, v2 and v3."),
        (13, "the views v0, v1, v10 and 10 others."),
    ],
)
def test_a_missing_policy_gets_one_warning_that_names_a_few_views(mount, count, words):
    views = {f"v{n}": ratelimit(policy="gone")(ok) for n in range(count)}
    mount(other=ratelimit(policy="lost")(ok), **views)
    gone, lost = sorted(found())
    assert (gone[0], lost[0]) == ("W001", "W001")
    assert "'gone'" in gone[1]
    assert words in gone[1]
    assert "the view other." in lost[1]


def test_a_leftover_setting_gets_a_warning_that_names_ours(settings):
    settings.RATELIMIT_USE_CACHE = "limits"
    [(code, text)] = found()
    assert (code, "THROTTLEKIT['CACHE']" in text) == ("W002", True)


def test_an_unknown_default_cache_gets_a_warning(settings):
    settings.CACHES = {"default": {"BACKEND": "tests.support.backend.ForeignCache"}}
    assert [code for code, _ in found()] == ["W003"]


@pytest.mark.parametrize(
    ("changes", "code"), [({"key": "no.such.key"}, "E006"), ({"cost": 5}, "E008")]
)
def test_what_a_decorator_changes_in_a_named_policy_is_checked(configure, mount, changes, code):
    configure(api={"rate": "9/min", "paths": "/*"})
    mount(a=ratelimit(policy="api", **changes)(ok))
    assert [number for number, _ in found()] == [code]


def test_what_cannot_do_what_it_seems_to_is_pointed_out(settings, configure, mount):
    settings.THROTTLE_KIT = {}
    configure(api={"rate": "1/min", "cost": 5, "exclude": "/admin/*"})
    mount(
        a=ratelimit(ok),
        b=type("Own", (Api,), {"throttle_scope": "api", "throttle_classes": []}).as_view(),
    )
    assert sorted(code for code, _ in found()) == ["E004", "W002", "W004", "W004", "W004"]


def asked():
    every = checks.run_checks(tags=["throttlekit"], include_deployment_checks=True)
    return [m.id.removeprefix("throttlekit.") for m in every]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ["W005"]),
        ({"USE_X_FORWARDED_HOST": True}, ["W005"]),
        ({"REST_FRAMEWORK": {"NUM_PROXIES": None}}, ["W005"]),
        ({"NINJA_NUM_PROXIES": 1, "ALLAUTH_TRUSTED_PROXY_COUNT": 2}, ["W005"]),
        ({"NINJA_NUM_PROXIES": 1, "ALLAUTH_TRUSTED_PROXY_COUNT": 1}, []),
        ({"REST_FRAMEWORK": {"NUM_PROXIES": 0}}, []),
        ({"THROTTLEKIT": {"TRUSTED_PROXIES": 0}}, []),
        ({"THROTTLEKIT": {"ENABLED": False}}, []),
    ],
)
def test_check_deploy_asks_about_proxies_until_a_count_is_given(
    settings, on_redis, given, expected
):
    for name, value in given.items():
        setattr(settings, name, value)
    assert (found(), asked()) == ([], expected)


@pytest.mark.parametrize("cache", [None, "default"], ids=["one host", "one process"])
def test_check_deploy_names_a_store_that_hosts_do_not_share(configure, cache):
    configure(TRUSTED_PROXIES=0, CACHE=cache)
    assert (found(), asked()) == ([], ["W006"])


@pytest.mark.parametrize("app", ["django_throttlekit", "django_throttlekit.apps.ThrottlekitConfig"])
def test_the_app_cannot_be_a_tenants(settings, app):
    settings.TENANT_APPS = ["django.contrib.auth", app]
    [(code, text)] = found()
    assert (code, "SHARED_APPS" in text) == ("E015", True)


@pytest.mark.parametrize("package", ["django_ratelimit", "ratelimit"])
def test_a_leftover_middleware_gets_a_warning(settings, package):
    settings.MIDDLEWARE = [f"{package}.middleware.RatelimitMiddleware", *settings.MIDDLEWARE]
    assert [code for code, _ in found()] == ["W007"]


def test_a_callable_above_the_authentication_middleware_gets_a_warning(settings, configure):
    configure(p={"rate": "5/min", "paths": "/*", "key": lambda request: request.user})
    settings.MIDDLEWARE = settings.MIDDLEWARE[::-1]
    assert [code for code, _ in found()] == ["W008"]


def test_a_policy_that_is_wrong_is_not_also_called_missing(configure, mount):
    configure(p={"rate": "lots"})
    mount(a=ratelimit(policy="p")(ok))
    assert [code for code, _ in found()] == ["E004"]


def test_the_middleware_refuses_to_load_without_the_app(production, monkeypatch):
    monkeypatch.setattr(apps, "is_installed", lambda name: False)
    with pytest.raises(ImproperlyConfigured, match="INSTALLED_APPS"):
        RateLimitMiddleware(ok)


def test_a_database_that_cannot_ignore_conflicts_is_named_as_unsupported(monkeypatch):
    monkeypatch.setattr(connection.features, "supports_ignore_conflicts", False)
    [(code, text)] = found()
    assert (code, "DATABASES['default']" in text, "unsupported" in text) == ("W009", True, True)


@pytest.mark.parametrize(
    ("file", "options", "expected"),
    [
        (None, {}, []),
        ("DELETE", {}, []),
        ("WAL", {}, ["W010"]),
        ("WAL", {"transaction_mode": "DEFERRED"}, ["W010"]),
        ("WAL", {"transaction_mode": "immediate"}, []),
        (None, {"init_command": "PRAGMA synchronous=1; pragma journal_mode = 'wal'"}, ["W010"]),
    ],
)
def test_sqlite_in_wal_mode_needs_a_transaction_mode(
    monkeypatch, tmp_path, file, options, expected
):
    name = tmp_path / "db"
    if file:
        with closing(sqlite3.connect(name)) as database:
            database.execute(f"PRAGMA journal_mode = {file}")
    monkeypatch.setitem(connection.settings_dict, "NAME", name)
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", options)
    assert [code for code, _ in found()] == expected
    assert list(tmp_path.iterdir()) == ([name] if file else [])


def test_a_namespace_that_is_excluded_need_not_exist(settings):
    policy = {"rate": "5/min", "paths": ["/*"], "exclude": ["backoffice:*"]}
    settings.THROTTLEKIT = {"POLICIES": {"site": policy}}
    assert checks.run_checks(tags=["throttlekit"]) == []
