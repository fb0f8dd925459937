"""OpenTelemetry metrics. They start when the project loads the SDK; we never load it ourselves."""

import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

SDK = "opentelemetry.sdk.metrics"
_SECONDS = [0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1]


@cache
def _instruments() -> tuple[Any, Any, Any]:
    from opentelemetry.metrics import get_meter

    meter = get_meter("django_throttlekit")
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


def wanted() -> bool:
    return SDK in sys.modules


def decision(policy: str, outcome: str) -> None:
    _instruments()[0].add(1, {"policy": policy, "outcome": outcome})


def store_error(store: str) -> None:
    if wanted():
        _instruments()[1].add(1, {"store": store})


def timer(store: str) -> Callable[[], None] | None:
    """A function to call when the store has answered."""
    if SDK not in sys.modules:
        return None
    started = time.perf_counter()
    return lambda: _instruments()[2].record(time.perf_counter() - started, {"store": store})
