"""What would happen to a request, found without spending anything."""

import io
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from django.core.handlers.wsgi import WSGIRequest
from django.utils.translation import gettext as _

from django_throttlekit import inventory, runtime, verdict
from django_throttlekit.core.types import LOOK, NEVER
from django_throttlekit.errors import shown
from django_throttlekit.operations.policies import limit_words
from django_throttlekit.plan import Plan
from django_throttlekit.policies import subjects
from django_throttlekit.policies.addresses import parse_address
from django_throttlekit.policies.overrides import Rule
from django_throttlekit.policies.policy import Use
from django_throttlekit.policies.routing import resolved
from django_throttlekit.visit import Visit


class Left(NamedTuple):
    words: str
    limit: int
    remaining: int
    retry_after: float | None


class Applied(NamedTuple):
    policy: str
    subject: str
    dry_run: bool
    override: Rule | None
    limits: list[Left]


class Explanation(NamedTuple):
    outcome: str  # allowed, denied, blocked, exempt, off or unavailable
    view: str
    policies: list[Applied]
    block: Rule | None  # one that refuses the request


class _Anonymous:
    is_authenticated = is_staff = is_superuser = is_active = False
    is_anonymous, pk, id = True, None, None


def explain(method: str, url: str, ip: str, user: Any = None, value: str = "") -> Explanation:
    """`value` stands for whatever a policy's key reads from a header, a field or a callable."""
    live, address = runtime.current(), parse_address(ip)
    if address is None:
        raise ValueError(_("%s is not an address.") % shown(ip))
    request = _request(method, url, str(address), user)
    match = request.resolver_match = resolved(request)
    uses = [*inventory.uses_at(match.func, request.method, request)] if match else []
    snapshot = live.loader.load()
    uses[:0] = snapshot.router.uses(request)
    visit = Visit(request, ends=True)
    visit.client = live.addressing.at(address)
    plan = Plan(live, visit, uses if live.enabled else ())
    if value.strip():
        plan.wanted = [
            (_with_value(plan, use, policy, value.strip()), policy) for use, policy in plan.wanted
        ]
    plan.fill()

    result = live.stores.run(LOOK, plan.charges) if plan.charges else None
    pairs = zip(result.charges, result.readings, strict=True) if result else ()
    standings = (
        verdict.shown([(charge, reading, result.now) for charge, reading in pairs])
        if result
        else []
    )
    applied = {}
    for policy, subject, rule in plan.applied:
        own = [s for s in standings if s[0].policy is policy and s[0].subject == subject]
        limits = [
            Left(
                limit_words(charge.limit),
                charge.limit.capacity,
                reading.remaining,
                _seconds(reading.ready, now),
            )
            for charge, reading, now in own
        ]
        applied[id(policy), subject] = Applied(policy.name, subject, policy.dry_run, rule, limits)

    block = next((block.rule for block in plan.blocks if not block.soft), None)
    outcomes = {
        "off": not live.enabled,
        "exempt": plan.client.exempt,
        "blocked": block,
        "unavailable": result and result.unavailable,
        "denied": any(reading.over and not charge.soft for charge, reading, _now in standings),
    }
    outcome = next((name for name, holds in outcomes.items() if holds), "allowed")
    return Explanation(outcome, match.view_name if match else "", list(applied.values()), block)


def _seconds(ready: int, now: int) -> float | None:
    return None if ready >= NEVER else (ready - now) / 1000


def _request(method: str, url: str, ip: str, user: Any) -> Any:
    parts = urlsplit(url.strip())
    request: Any = WSGIRequest(
        {
            "REQUEST_METHOD": method.strip().upper(),
            "PATH_INFO": unquote_to_bytes("/" + parts.path.lstrip("/")).decode("latin-1"),
            "QUERY_STRING": parts.query.encode().decode("latin-1"),
            "REMOTE_ADDR": ip,
            "wsgi.input": io.BytesIO(),
        }
    )
    request.user, request.auth = user or _Anonymous(), None
    return request


def _with_value(plan: Plan, use: Use, policy: Any, value: str) -> Use:
    addressing = plan.live.addressing
    parts = [
        key.subject_of(value, addressing)
        if key.kind in ("header", "post", "callable")
        else key.subject(plan.request, policy.name, addressing)
        for key in policy.keys
    ]
    return use._replace(
        subject=use.subject or subjects.join(part or plan.client.subject for part in parts)
    )
