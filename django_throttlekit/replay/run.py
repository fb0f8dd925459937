"""Runs each log entry through the policies that the middleware and its view would apply."""

from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple

from django_throttlekit.core import clock
from django_throttlekit.core.rates import short_duration
from django_throttlekit.core.types import Op
from django_throttlekit.engine.judge import judge
from django_throttlekit.engine.outcome import NO_OUTCOME, NOT_ASKED, Applied, Outcome, Planned
from django_throttlekit.engine.plan import plan
from django_throttlekit.engine.reservation import goes_back
from django_throttlekit.policies import inventory
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Snapshot
from django_throttlekit.replay.counters import ReplayStore
from django_throttlekit.replay.formats import Entry
from django_throttlekit.replay.logs import Reader
from django_throttlekit.replay.request import LoggedRequest, undecidable
from django_throttlekit.replay.tally import Tally
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.stores.failover.failover import Result
from django_throttlekit.web import urls
from django_throttlekit.web.callers import RequestCaller

_CACHED = 8192


class _Stage(NamedTuple):
    """The policies that one entry point applies together."""

    bindings: tuple[Binding, ...]
    is_steady: bool  # whether its plan depends on the address alone, and so can be kept


class Replay:
    def __init__(
        self, runtime: Runtime, snapshot: Snapshot, log: Reader, *, trial: bool, needed_header: str
    ) -> None:
        """With `trial`, only the snapshot's own policies run, and not those on views.

        `needed_header` is a header without which the log does not give the clients' addresses.
        """
        self._log, self._needed_header = log, needed_header
        self._runtime, self._snapshot, self._trial = runtime, snapshot, trial
        self._clock = clock.ManualClock(0)
        self._store = ReplayStore()
        self._tallies: dict[Policy, Tally] = {}
        self._stages = lru_cache(_CACHED)(self._find_stages)
        self._at_view = lru_cache(_CACHED)(inventory.bindings_at)
        self._steady: dict[object, Planned] = {}
        self._first = self._last = 0

    def run(self) -> dict[str, Any]:
        policies = (
            list(filter(None, self._snapshot.named.values()))
            if self._trial
            else inventory.in_force(self._snapshot)
        )
        previous, clock.manual = clock.manual, self._clock
        try:
            for entry in self._log:
                self._take(entry)
            return self._results(policies)
        finally:
            clock.manual = previous
            self._store.close()
            for tally in self._tallies.values():
                tally.close()

    def _results(self, policies: list[Policy]) -> dict[str, Any]:
        tallied = {repr(policy) for policy in self._tallies}
        reasons = [(policy, self._undecidable(policy)) for policy in policies]
        return {
            "requests": self._log.requests,
            "from": _iso(self._first),
            "to": _iso(self._last),
            "unreadable": self._log.unreadable,
            "first_unreadable": self._log.first_unreadable,
            "late": self._log.late,
            "policies": [
                {"policy": p.name, "dry_run": p.dry_run, "ban": _ban(p), **tally.summary()}
                for p, tally in sorted(self._tallies.items(), key=lambda item: item[0].name)
            ],
            "undecidable": [{"policy": p.name, "reason": why} for p, why in reasons if why],
            "unmatched": [p.name for p, why in reasons if not why and repr(p) not in tallied],
        }

    def _undecidable(self, policy: Policy) -> str | None:
        return undecidable(policy, "" if self._log.has_header else self._needed_header)

    def _take(self, entry: Entry) -> None:
        self._first, self._last = self._first or entry.time, entry.time
        self._clock.ms = entry.time
        outcome, status = NO_OUTCOME, entry.status
        for stage in self._stages(entry.method, entry.path):
            planned = self._plan(stage, entry, outcome)
            if planned.refused:
                outcome = judge(planned, NOT_ASKED, outcome)
            else:
                result = Result(*self._store.run(Op.HIT, planned.charges), planned.charges)
                outcome = judge(planned, result, outcome)
                self._count(outcome, entry)
            if outcome.refusal:
                status = 429
                break
        for charge, reading in ((each.charge, each.reading) for each in outcome.statuses):
            if (
                (charge.limit.refundable or status == 429)
                and reading.receipt
                and goes_back(charge, outcome.applied, partial(_counts, status), status == 429)
            ):
                self._store.run(Op.SETTLE, [charge._replace(receipt=reading.receipt)])

    def _count(self, outcome: Outcome, entry: Entry) -> None:
        for one in outcome.planned.applied:
            cost = one.cost if _counts(entry.status, one.policy) else 0
            denied = bool(outcome.violations) and _is_over(one, outcome.result)
            if one.policy not in self._tallies:
                self._tallies[one.policy] = Tally(one.policy.limits)
            self._tallies[one.policy].add(one.subject, entry.time, cost, denied)

    def _find_stages(self, method: str, path: str) -> list[_Stage]:
        groups = [urls.bindings_at(self._snapshot.router, path)]
        if not self._trial and (match := urls.resolve(path)):
            groups.append(tuple(self._at_view(match.func, method)))
        stages = []
        met: set[Policy] = set()
        for bindings in groups:
            chosen = {}
            for binding in bindings:
                policy = self._snapshot.policy(binding.policy, binding.changes)
                if (
                    policy
                    and policy not in met
                    and not self._undecidable(policy)
                    and method in (policy.methods or [method])
                ):
                    chosen[policy] = binding
            met.update(chosen)
            if chosen:
                stages.append(_Stage(tuple(chosen.values()), all(map(_is_steady, chosen))))
        return stages

    def _plan(self, stage: _Stage, entry: Entry, earlier: Outcome) -> Planned:
        key = (stage.bindings, entry.peer, entry.forwarded)
        reusable = stage.is_steady and earlier is NO_OUTCOME and not self._snapshot.overrides
        if reusable and (planned := self._steady.get(key)):
            return planned
        addressing = self._runtime.addressing
        caller = RequestCaller(addressing, LoggedRequest(entry, addressing.header), settles=False)
        planned = plan(self._runtime.config, self._snapshot, caller, stage.bindings, earlier)
        if reusable:
            if len(self._steady) >= _CACHED:
                self._steady.clear()
            self._steady[key] = planned
        return planned


def _iso(ms: int) -> str | None:
    return datetime.fromtimestamp(ms / 1000, UTC).isoformat(timespec="seconds") if ms else None


def _ban(policy: Policy) -> str | None:
    """How long the policy bans for. A quota bans nobody."""
    has_window = any(limit.is_rate and not limit.is_quota for limit in policy.limits)
    return short_duration(policy.parsed["ban"]) if policy.parsed["ban"] and has_window else None


def _counts(status: int, policy: Policy) -> bool:
    return policy.count_if is None or status in policy.count_if.statuses


def _is_over(applied: Applied, result: Result) -> bool:
    return any(
        charge.subject == applied.subject and charge.limit.policy == applied.policy.name
        for charge, reading in zip(result.charges, result.readings, strict=True)
        if reading.over
    )


def _is_steady(policy: Policy) -> bool:
    by_address = all(key.kind in ("ip", "global") for key in policy.keys)
    return by_address and not any(limit.is_quota for limit in policy.limits)
