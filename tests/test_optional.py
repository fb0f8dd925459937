"""The libraries that we work with, and without."""

import os
import subprocess
import sys

import pytest
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.utils import extend_schema
from drf_spectacular.validation import validate_schema
from rest_framework.decorators import api_view

from django_throttlekit import ratelimit
from tests.support.servers import free_port

BARE = """
import sys
sys.modules.update(dict.fromkeys({missing}))
import django
from django.conf import settings
from django.core import checks
from django_throttlekit import Policy, limiter
settings.configure(INSTALLED_APPS=["django_throttlekit"], **{settings})
django.setup()
assert not checks.run_checks()
{before}
print([limiter.hit(Policy("p", "1/h"), "s3cret").allowed for _ in range(2)])
{after}
"""


def run(tmp_path, settings=None, before="", after="", keep=()):
    env = {**os.environ, "XDG_STATE_HOME": str(tmp_path)}
    missing = {"redis", "django_redis", "rest_framework", "hiredis"}.difference(keep)
    code = BARE.format(missing=missing, settings=settings or {}, before=before, after=after)
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_it_works_with_django_alone_and_its_counters_outlive_the_process(tmp_path):
    after = "print({'opentelemetry', 'prometheus_client'} & sys.modules.keys())"
    assert run(tmp_path, after=after) == ["[True, False]", "set()"]
    assert run(tmp_path) == ["[False, False]"]


def test_a_process_with_no_database_does_not_wait_for_one_as_it_stops(tmp_path):
    after = """
from django_throttlekit.runtime import writer
writer.DRAIN = 3600
print(limiter.hit(Policy("quota", "5/month"), "a").remaining)
"""
    assert run(tmp_path, after=after)[1] == "4"


def test_production_loads_no_test_machinery(tmp_path):
    after = "print({'django.test', 'unittest'} & sys.modules.keys())"
    assert run(tmp_path, after=after)[1] == "set()"


def test_a_site_on_redis_loads_the_fallback_and_the_ledger_only_when_it_needs_them(
    tmp_path, redis_server
):
    cache = redis_server.cache("django.core.cache.backends.redis.RedisCache")
    stores = [f"stores.{name}" for name in ("embedded", "memcached", "cache", "database")]
    parts = [*stores, "quotas.ledger"]
    loaded = f"print([part for part in {parts} if 'django_throttlekit.' + part in sys.modules])"
    after = f"""
import django_throttlekit.decorators, django_throttlekit.middleware
{loaded}
limiter.hit(Policy("quota", "5/month"), "a")
{loaded}
import redis
redis.Redis(port={redis_server.port}).config_set("min-replicas-to-write", 1)
print(limiter.hit(Policy("p", "1/h"), "b").allowed)
redis.Redis(port={redis_server.port}).config_set("min-replicas-to-write", 0)
{loaded}
"""
    assert run(tmp_path, {"CACHES": {"default": cache}}, after=after, keep=["redis"]) == [
        "[True, False]",
        "[]",
        "['quotas.ledger']",
        "True",
        "['stores.embedded', 'quotas.ledger']",
    ]


def dead_cache():
    backend = "django.core.cache.backends.memcached.PyMemcacheCache"
    return {"CACHES": {"default": {"BACKEND": backend, "LOCATION": f"127.0.0.1:{free_port()}"}}}


PRINT_REGISTRY = """
for metric in prometheus_client.REGISTRY.collect():
    for name, labels, value, *_ in metric.samples:
        if name.startswith("throttlekit") and name.endswith(("_total", "_count")):
            print(name, *labels.values(), value if "decisions" in name else value > 0)
"""


def test_prometheus_has_the_three_metrics_and_keeps_them_when_settings_change(tmp_path):
    after = """
from django_throttlekit.runtime.lifetime import discard_runtime
discard_runtime()
limiter.hit(Policy("p", "1/h"), "another")
"""
    printed = run(tmp_path, dead_cache(), "import prometheus_client", after + PRINT_REGISTRY)
    assert sorted(printed[1:]) == [
        "throttlekit_decisions_total p allowed 2.0",
        "throttlekit_decisions_total p denied 1.0",
        "throttlekit_store_duration_seconds_count embedded True",
        "throttlekit_store_duration_seconds_count memcached True",
        "throttlekit_store_errors_total memcached True",
    ]


def test_the_default_registry_is_left_to_opentelemetrys_exporter(tmp_path):
    """Prometheus rejects a scrape that has a metric twice."""
    before = "import prometheus_client; sys.modules['opentelemetry.exporter.prometheus'] = sys"
    assert run(tmp_path, before=before, after=PRINT_REGISTRY) == ["[True, False]"]


def test_metrics_count_decisions_and_name_no_subject(tmp_path):
    before = """
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider, export
reader = export.InMemoryMetricReader()
metrics.set_meter_provider(MeterProvider([reader]))
"""
    after = """
for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
    for point in metric.data.data_points:
        print(metric.name, *point.attributes.values(), getattr(point, "value", "timed"))
"""
    assert sorted(run(tmp_path, dead_cache(), before, after)[1:]) == [
        "throttlekit.decisions p allowed 1",
        "throttlekit.decisions p denied 1",
        "throttlekit.store.duration embedded timed",
        "throttlekit.store.duration memcached timed",
        "throttlekit.store.errors memcached 1",
    ]


@pytest.mark.parametrize("broken", ["create_histogram", "create_counter", "record"])
def test_metrics_never_fail_a_request(tmp_path, broken):
    """Before 1.30, OpenTelemetry's `create_histogram` takes no buckets."""
    before = f"""
from opentelemetry import metrics
from opentelemetry.sdk.metrics import Meter, MeterProvider
from opentelemetry.sdk.metrics._internal.instrument import _Histogram
make = Meter.create_histogram
if {broken!r} == "create_histogram":
    Meter.create_histogram = lambda meter, name, unit="", description="": make(meter, name)
else:
    setattr(Meter if {broken!r} == "create_counter" else _Histogram, {broken!r}, None)
metrics.set_meter_provider(MeterProvider())
"""
    after = "from django_throttlekit.runtime.lifetime import *; print(current_runtime().metrics.on)"
    expected = ["[True, False]", str(broken != "create_counter")]
    assert run(tmp_path, before=before, after=after) == expected


def test_only_throttled_operations_show_the_429_in_the_schema(configure, mount):
    def documented(view):
        return extend_schema(request=None, responses={200: str})(api_view(["GET", "POST"])(view))

    configure(
        site={"rate": "5/min", "views": "routed"},
        trial={"rate": "1/min", "paths": "/*", "dry_run": True},
    )
    mount(
        routed=documented(lambda request: None),
        decorated=documented(ratelimit("5/min", method="POST")(lambda request: None)),
        free=documented(lambda request: None),
    )
    schema = SchemaGenerator().get_schema(public=True)
    validate_schema(schema)
    operations = {
        (path, m): o["responses"] for path, item in schema["paths"].items() for m, o in item.items()
    }
    assert {key for key, responses in operations.items() if "429" in responses} == {
        ("/routed/", "get"),
        ("/routed/", "post"),
        ("/decorated/", "post"),
    }
    assert "RateLimit" in operations["/routed/", "get"]["200"]["headers"]
    assert "Retry-After" in operations["/routed/", "get"]["429"]["headers"]
