"""Finds the policies whose plan, rate or tier callable has failed lately, and says why."""

from collections.abc import Iterator
from contextlib import suppress

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import MINUTE
from django_throttlekit.engine.caller import ValueCaller
from django_throttlekit.engine.plan import plan
from django_throttlekit.models import Denial
from django_throttlekit.policies.addresses import parse_address
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.hooks import Failure, Hook
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.policy import Policy
from django_throttlekit.runtime.database import UNUSABLE
from django_throttlekit.runtime.lifetime import current_runtime

LATELY = 10 * MINUTE


def warnings() -> list[str]:
    """A sentence for the admin's banner about each failure."""
    sentence = _("The policy %(name)s is failing. %(why)s")
    return [sentence % {"name": name, "why": why} for name, why in failures().items()]


def failures() -> dict[str, str]:
    """Why each failing policy fails, by its name. Editing a policy clears its failures."""
    runtime = current_runtime()
    snapshot = runtime.loader.snapshot
    for policy in snapshot.named.values():
        # A failure is known only to the worker that met it, so ask again for a refused client.
        if policy and policy.plan and (client := _last_refused(policy)):
            caller = ValueCaller(runtime.addressing, client)
            plan(runtime.config, snapshot, caller, [Binding(policy.name)])
    found = sorted((policy.name, " ".join(_sentences(policy))) for policy in snapshot.in_use())
    return {name: why for name, why in found if why}


def _last_refused(policy: Policy) -> object:
    """The user or address that the policy last gave a 503, if it counts by one of those."""
    refusals = Denial.objects.filter(
        policy=policy.name,
        outcome=Denial.Outcome.UNAVAILABLE,
        minute__gte=moment(clock.now() - LATELY),
    )
    with suppress(ValueError, ValidationError, *UNUSABLE):
        if last := refusals.order_by("minute").last():
            if policy.keys == (Key("user"),) and last.user:
                return get_user_model()._default_manager.filter(pk=last.user).first()
            if policy.by_address:
                return parse_address(last.ip)
    return None


def _sentences(policy: Policy) -> Iterator[str]:
    tier = current_runtime().config.tier if policy.tiers else None
    for hook, fails, refuses in [
        (policy.plan, _("Its plan fails."), True),
        (policy.rate, _("The function that gives its rate fails."), True),
        (tier, _("The function that the setting TIER names fails."), not policy.rate),
    ]:
        failure = hook.failures.get(policy.name) if isinstance(hook, Hook) else None
        if failure and failure.time > clock.now() - LATELY:
            yield from (fails, _why(failure))
            if not refuses:
                yield _("Those requests get the base rate.")
            elif not policy.dry_run:
                yield _("Those requests get a 503.")


def _why(failure: Failure) -> str:
    if failure.unusable:
        return _("Its answer cannot be used: %s") % failure.unusable
    return _("It raised %s. The error log has the traceback.") % failure.raised
