"""The 429 and the headers, as an OpenAPI schema shows them."""

from collections.abc import Collection, Iterable
from typing import Any

from django.utils.translation import gettext as _

from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.snapshot import Snapshot
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.web.headers import NAMES


def may_refuse(snapshot: Snapshot, bindings: Iterable[Binding], methods: Collection[str]) -> bool:
    for binding in bindings:
        policy = snapshot.policy(binding.policy, binding.changes)
        if policy is None:
            if binding.policy not in snapshot.named:  # it may be in the admin
                return True
        elif binding.block and not policy.dry_run and {*methods} & {*(policy.methods or methods)}:
            return True
    return False


def describe(responses: dict[Any, Any], status: str | int) -> None:
    """Add to an operation's responses. `status` is 429, as the schema's maker writes statuses."""
    meanings = [
        _("Each limit that applies: its quota (q) and its window in seconds (w)."),
        _("For each limit, what remains (r) and the seconds until more is free (t)."),
        _("The size of the tightest limit."),
        _("What remains of it."),
        _("When more of it is free, in seconds since the epoch."),
    ]
    families, headers = current_runtime().config.headers, {}
    for name, meaning in zip(NAMES, meanings, strict=True):
        family, kind = ("x-ratelimit", "integer") if name.startswith("X-") else ("ietf", "string")
        if family in families:
            headers[name] = {"description": meaning, "schema": {"type": kind}}
    detail = {"type": "object", "properties": {"detail": {"type": "string"}}}
    problem = {
        "type": "object",
        "properties": {
            **{name: {"type": "string"} for name in ("type", "title", "error")},
            "status": {"type": "integer"},
            "violated-policies": {"type": "array", "items": {"type": "string"}},
            "retry_after": {"description": _("Seconds, or null if no wait would help.")},
        },
    }
    content = {
        "application/json": {"schema": detail},
        "application/problem+json": {"schema": problem},
    }
    denied = responses.setdefault(
        status, {"description": _("Too many requests"), "content": content}
    )
    retry = {"description": _("The seconds to wait."), "schema": {"type": "integer"}}
    for response in responses.values():
        if "$ref" not in response:
            ours = {**headers, "Retry-After": retry} if response is denied else headers
            response["headers"] = {**ours, **response.get("headers", {})}
