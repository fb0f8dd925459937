"""OpenTelemetry metrics. They start when the project sets a meter provider."""

import sys
import time
from functools import cache
from typing import Any

_SECONDS = [0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1]

on = False  # callers test this first, so that unused metrics cost nothing


def look_for_provider() -> None:
    """We never import OpenTelemetry ourselves. Its API's own providers are stand-ins."""
    global on
    if find := getattr(sys.modules.get("opentelemetry.metrics"), "get_meter_provider", None):
        on = not type(find()).__module__.startswith("opentelemetry.metrics")


@cache
def _instruments() -> tuple[Any, Any, Any]:
    meter = sys.modules["opentelemetry.metrics"].get_meter("django_throttlekit")
    return (
        meter.create_counter("throttlekit.decisions", "{decision}", "Decisions made."),
        meter.create_counter("throttlekit.store.errors", "{error}", "Store calls that failed."),
        meter.create_histogram(
            "throttlekit.store.duration",
            "s",
            "The time of a store call.",
            explicit_bucket_boundaries_advisory=_SECONDS,
        ),
    )


def decision(policy: str, outcome: str) -> None:
    _instruments()[0].add(1, {"policy": policy, "outcome": outcome})


def store_error(store: str) -> None:
    _instruments()[1].add(1, {"store": store})


def store_time(store: str, started: float) -> None:
    _instruments()[2].record(time.perf_counter() - started, {"store": store})
