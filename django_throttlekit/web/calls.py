"""From the arguments of a `limiter` call to the caller and the binding that the engine takes."""

from contextlib import suppress
from typing import cast
from uuid import UUID

from django.contrib.auth import get_user_model
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.db.models import Q
from django.http import HttpRequest

from django_throttlekit.engine.caller import Caller, ValueCaller
from django_throttlekit.engine.reservation import read_cost
from django_throttlekit.errors import ConfigError, unknown
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.hooks import Hook
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.policy import Policy, in_code
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.web import scopes
from django_throttlekit.web.callers import RequestCaller

_BY_USER = (Key("user"),)


def find(runtime: Runtime, policy: Policy | str) -> Policy | str:
    """Check that a name is known. One that only code declares is replaced by its `Policy`."""
    snapshot = runtime.loader.snapshot
    if isinstance(policy, str) and policy not in snapshot.named:
        if declared := in_code.named(policy):
            return declared[0]
        if snapshot.complete:  # else it may be in the database that we cannot read
            raise ConfigError("E014", "policy", policy, unknown(policy, snapshot.named))
    return policy


def prepare(
    runtime: Runtime,
    policy: Policy | str,
    subject: object,
    cost: int | None,
    tier: str | None,
    *,
    settles: bool = False,
    any_method: bool = False,
) -> tuple[Caller, Binding]:
    """The caller and binding for one call. With `settles`, the caller can hold slots."""
    if isinstance(policy, str):
        policy = find(runtime, policy)
    caller: Caller
    if isinstance(subject, str) or (request := _as_request(subject)) is None:
        caller = ValueCaller(runtime.addressing, subject)
    else:
        caller = RequestCaller(runtime.addressing, request)
    caller.settles, caller.tier = settles, tier
    if cost is not None:
        caller.cost = read_cost(cost)
    if any_method:
        caller.method = None
    if found := runtime.loader.snapshot.policy(policy):
        if found.hooks or found.concurrency:
            _check_usable(found, caller)
        if settles or found.plan:
            _check_is_no_id(found, subject)
    return caller, Binding(policy)


def _as_request(subject: object) -> HttpRequest | None:
    if scopes.is_scope(subject):
        return scopes.request_for(subject)
    return cast(HttpRequest, subject) if hasattr(subject, "META") else None


def prepare_account(
    runtime: Runtime,
    policy: Policy | str,
    subject: object,
    tier: str | None,
    *,
    grants: bool = False,
) -> tuple[Caller, Binding]:
    """`prepare` a call that reads or adds to a quota. With `grants`, it may query the database."""
    caller, binding = prepare(runtime, policy, subject, 0, tier, any_method=True)
    if found := runtime.loader.snapshot.policy(binding.policy):
        _check_is_no_id(found, subject, look_up=grants)
    return caller, binding


def _check_is_no_id(policy: Policy, subject: object, *, look_up: bool = False) -> None:
    """Refuse a user's ID or name, which would be counted apart from that user's requests."""
    if policy.keys == _BY_USER and (
        isinstance(subject, int | UUID)
        or (look_up and isinstance(subject, str) and _names_a_user(subject.strip()))
    ):
        raise ValueError(
            f"The policy {policy.name!r} counts by user. Pass the user, not their ID or name."
        )


def _names_a_user(text: str) -> bool:
    try:
        model = get_user_model()
    except ImproperlyConfigured:  # the project's users are not models
        return False
    named = Q(**{f"{model.USERNAME_FIELD}__iexact": text})
    with suppress(ValidationError, ValueError):
        named |= Q(pk=model._meta.pk.to_python(text))
    return "\0" not in text and model._default_manager.filter(named).exists()


def _check_usable(policy: Policy, caller: Caller) -> None:
    """Raise TypeError for a call that cannot give the policy what it needs."""
    rated = policy.rate or policy.tiers or policy.plan
    if policy.concurrency and not (rated or caller.settles or caller.cost == 0):
        raise TypeError(
            f"The policy {policy.name!r} has only concurrency, which applies to views "
            "and to limiter.reserve()."
        )
    reads_request = isinstance(policy.rate, Hook) or (
        caller.cost is None and isinstance(policy.cost, Hook)
    )
    if reads_request and caller.request is None:
        raise TypeError(f"The policy {policy.name!r} reads the request. Pass that as the subject.")
