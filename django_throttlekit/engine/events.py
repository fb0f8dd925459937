"""Reports a decision to the totals, the audit, the signals, the metrics and the bans."""

from functools import partial
from typing import Any

from django_throttlekit.core import clock
from django_throttlekit.engine.caller import Caller
from django_throttlekit.engine.outcome import Outcome, Violation
from django_throttlekit.overrides.bans import Ban, block_subject
from django_throttlekit.policies import subjects
from django_throttlekit.policies.options import METHODS
from django_throttlekit.policies.policy import Policy
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.signals import limit_reached, request_denied


def record(runtime: Runtime, caller: Caller, outcome: Outcome) -> bool:
    """Count the outcome in memory. True if `tell`, which may block, has work too."""
    if outcome.refusal and caller.waiting:
        return False  # it will try again, and a wait that ends in a permit is no denial
    _count(runtime, caller, outcome)
    if runtime.metrics.on:
        passed = () if outcome.refusal else outcome.planned.applied
        kinds: dict[str, str] = {one.policy.name: "allowed" for one in passed}
        kinds.update((str(each.decision.policy), each.kind) for each in outcome.violations)
        for name, kind in kinds.items():
            runtime.metrics.decision(name, kind)
    if not outcome.violations:
        return False
    for reading in outcome.result.readings:
        if reading.over and reading.balance:
            runtime.ledger.note_refusals(outcome.result)
            break
    for violation in outcome.violations:
        if runtime.config.audit:
            name, describe = violation.decision.policy or "", partial(_details, caller, violation)
            subject, address = violation.subject, caller.client.text
            runtime.audit.record(name, subject, violation.kind, clock.now(), describe, address)
        for one in violation.banning:
            ban = Ban(one.policy.name, clock.now() + one.ban)
            runtime.bans.add(block_subject(runtime.addressing, one.subject), ban)
    return runtime.writer.urgent or bool(request_denied.receivers or _reached(runtime, outcome))


def tell(runtime: Runtime, caller: Caller, outcome: Outcome) -> None:
    """Send the signals and, where no background thread will, write the audit. This may block."""
    if runtime.writer.urgent:
        runtime.writer.write_now(in_request=caller.request is not None)
    for violation in outcome.violations:
        request_denied.send_robust(Policy, **_arguments(caller, violation))
    if refusal := _reached(runtime, outcome):
        subject, decision = refusal.subject, refusal.decision
        if runtime.reached.claim(str(decision.policy), subject, decision.retry_after):
            arguments = _arguments(caller, refusal) | caller.signal_arguments(subject)
            limit_reached.send_robust(Policy, **arguments)


def _arguments(caller: Caller, violation: Violation) -> dict[str, Any]:
    return {
        "request": caller.request,
        "decision": violation.decision,
        "subject": violation.subject,
        "outcome": violation.kind,
    }


def _reached(runtime: Runtime, outcome: Outcome) -> Violation | None:
    """The denial, if somebody listens for `limit_reached` and may not have heard of it."""
    refusal = outcome.refusal
    if not (limit_reached.receivers and refusal and refusal.kind == "denied"):
        return None
    is_due = runtime.reached.may_be_due(str(refusal.decision.policy), refusal.subject)
    return refusal if is_due else None


def _count(runtime: Runtime, caller: Caller, outcome: Outcome) -> None:
    """Add to each policy's totals, once however often a request meets the policy."""
    applied, refusal = outcome.planned.applied, outcome.refusal
    refuser = refusal.decision.policy if refusal else None
    if refusal and refusal.applied:
        applied = [*applied, refusal.applied]  # a block can refuse before its policy is applied
    earlier = len(outcome.applied) - len(outcome.planned.applied)
    seen = [one.policy.name for one in outcome.applied[:earlier]] if earlier else []
    for one in applied:
        name = one.policy.name
        if name in seen:
            continue
        seen.append(name)
        if runtime.config.audit:
            runtime.totals.add(name, 1, refusal is None, name == refuser, one.missing, one.untimed)
        if name not in runtime.keys.settled:
            runtime.keys.see(one.policy, one.missing, getattr(caller.request, "META", {}))


def _details(caller: Caller, violation: Violation) -> dict[str, str]:
    """The fields of an audit row beyond its count. None holds text that the client chose."""
    subject = violation.subject
    opaque = [part for part in subject.split("+") if part.startswith(("key:", "field:"))]
    user = subjects.user_id(f"{subject}+{caller.loaded_user() or ''}")
    details = {
        "user": user.replace("\0", ""),
        "digest": "".join(opaque[:1]),
        "route": caller.route()[:300],
    }
    if caller.method:
        details["method"] = caller.method if caller.method in METHODS else "OTHER"
    if violation.over and violation.applied:
        details["rate"] = violation.over[0].charge.limit.rate
        details["counters"] = " ".join(x.counter for x in violation.applied.limits)
    return details
