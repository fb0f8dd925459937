"""OpenTelemetry metrics. They start when the project sets a meter provider."""

import sys
from collections.abc import Callable

from django_throttlekit.errors import log_seldom

_SECONDS = [0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1]

_Instrument = Callable[[float, dict[str, str]], None]


class Metrics:
    """No failure of the provider reaches a request."""

    on = False  # callers test this first, so that unused metrics cost nothing

    def look_for_provider(self) -> None:
        """We never import OpenTelemetry ourselves. The providers in its API do nothing."""
        api = sys.modules.get("opentelemetry.metrics")
        if self.on or api is None or not hasattr(api, "get_meter_provider"):  # it is mid-import
            return
        try:
            if type(api.get_meter_provider()).__module__.startswith("opentelemetry.metrics"):
                return
            meter = api.get_meter("django_throttlekit")
            counter, histogram = meter.create_counter, meter.create_histogram
            self._decisions = counter("throttlekit.decisions", "{decision}", "Decisions made.").add
            self._errors = counter("throttlekit.store.errors", "{error}", "Failed store calls.").add
            duration = ("throttlekit.store.duration", "s", "The time of a store call.")
            try:
                times = histogram(*duration, explicit_bucket_boundaries_advisory=_SECONDS)
            except TypeError:  # OpenTelemetry takes buckets from version 1.30
                times = histogram(*duration)
            self._times, self.on = times.record, True
        except Exception:
            log_seldom("metrics", "Metrics cannot be set up.", every=3600, trace=True)

    def decision(self, policy: str, outcome: str) -> None:
        _record(self._decisions, 1, policy=policy, outcome=outcome)

    def store_error(self, store: str) -> None:
        _record(self._errors, 1, store=store)

    def store_time(self, store: str, seconds: float) -> None:
        _record(self._times, seconds, store=store)


def _record(instrument: _Instrument, amount: float, **labels: str) -> None:
    try:
        instrument(amount, labels)
    except Exception:
        log_seldom("metrics", "A metric cannot be recorded.", every=3600, trace=True)
