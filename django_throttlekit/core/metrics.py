"""Our three metrics, in OpenTelemetry and in prometheus_client, once the project uses either.

We import neither library ourselves.
"""

import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import NamedTuple

from django_throttlekit.core.forks import ForkSafeLock
from django_throttlekit.errors import log_seldom

_SECONDS = [0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1]
_DECISIONS, _ERRORS, _TIMES = "Decisions made.", "Failed store calls.", "The time of a store call."

_Instrument = Callable[[float, dict[str, str]], None]
_setting_up = ForkSafeLock()


class Instruments(NamedTuple):
    decisions: _Instrument
    errors: _Instrument
    times: _Instrument


class Metrics:
    """No failure of a library reaches a request."""

    on = False  # callers test this first, so that unused metrics cost nothing

    def __init__(self) -> None:
        self._by_library: dict[str, Instruments] = {}

    def look_for_provider(self) -> None:
        """Start to record in each library that the project has set up since the last look."""
        for name, set_up in _LIBRARIES.items():
            if name in self._by_library or not (library := sys.modules.get(name)):
                continue
            try:
                with _setting_up:
                    if instruments := set_up(library):
                        # A new dict, since requests are reading the old one.
                        self._by_library, self.on = {**self._by_library, name: instruments}, True
            except Exception:
                log_seldom("metrics", "Metrics cannot be set up.", every=3600, trace=True)

    def decision(self, policy: str, outcome: str) -> None:
        for instruments in self._by_library.values():
            _record(instruments.decisions, 1, policy=policy, outcome=outcome)

    def store_error(self, store: str) -> None:
        for instruments in self._by_library.values():
            _record(instruments.errors, 1, store=store)

    def store_time(self, store: str, seconds: float) -> None:
        for instruments in self._by_library.values():
            _record(instruments.times, seconds, store=store)


def _record(instrument: _Instrument, amount: float, **labels: str) -> None:
    try:
        instrument(amount, labels)
    except Exception:
        log_seldom("metrics", "A metric cannot be recorded.", every=3600, trace=True)


def _in_opentelemetry(api: ModuleType) -> Instruments | None:
    if not hasattr(api, "get_meter_provider"):  # another thread is still importing it
        return None
    if type(api.get_meter_provider()).__module__.startswith("opentelemetry.metrics"):
        return None  # the API's own providers do nothing
    meter = api.get_meter("django_throttlekit")
    decisions = meter.create_counter("throttlekit.decisions", "{decision}", _DECISIONS)
    errors = meter.create_counter("throttlekit.store.errors", "{error}", _ERRORS)
    duration = ("throttlekit.store.duration", "s", _TIMES)
    try:
        times = meter.create_histogram(*duration, explicit_bucket_boundaries_advisory=_SECONDS)
    except TypeError:  # OpenTelemetry takes buckets from version 1.30
        times = meter.create_histogram(*duration)
    return Instruments(decisions.add, errors.add, times.record)


def _in_prometheus(client: ModuleType) -> Instruments | None:
    is_imported = hasattr(client, "Histogram") and hasattr(client, "REGISTRY")
    return _register(client) if is_imported else None


@cache  # a registry takes each name once, and outlives our runtime
def _register(client: ModuleType) -> Instruments:
    # OpenTelemetry's exporter puts the same names in the default registry. Multiprocess mode
    # reads files and no registry, so it has our figures either way.
    registry = None if "opentelemetry.exporter.prometheus" in sys.modules else client.REGISTRY
    ours = {"namespace": "throttlekit", "registry": registry}
    decisions = client.Counter("decisions", _DECISIONS, ["policy", "outcome"], **ours)
    errors = client.Counter("store_errors", _ERRORS, ["store"], **ours)
    times = client.Histogram("store_duration_seconds", _TIMES, ["store"], buckets=_SECONDS, **ours)
    return Instruments(
        decisions=lambda amount, labels: decisions.labels(**labels).inc(amount),
        errors=lambda amount, labels: errors.labels(**labels).inc(amount),
        times=lambda amount, labels: times.labels(**labels).observe(amount),
    )


_LIBRARIES = {"opentelemetry.metrics": _in_opentelemetry, "prometheus_client": _in_prometheus}
