"""Reading the totals of each policy, and what they say is wrong with one."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields

from django.core.handlers.asgi import ASGIRequest
from django.db.models import Sum
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_throttlekit.audit.totals import ROW_SPAN, Total
from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import DAY
from django_throttlekit.models import PolicyTotal
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.policy import Policy
from django_throttlekit.runtime.database import UNUSABLE
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.web import current_request


def lately(span: int = DAY) -> dict[str, Total]:
    """The totals of the last `span` milliseconds. Other workers' may be a minute behind."""
    with suppress(*UNUSABLE):
        current_runtime().totals.write()
    start = (clock.now() - span) // ROW_SPAN * ROW_SPAN
    rows = PolicyTotal.objects.filter(starts_at__gte=moment(start)).values_list("policy")
    sums = rows.annotate(*(Sum(field.name) for field in fields(Total)))
    return {policy: Total(*map(int, counts)) for policy, *counts in sums}


def flags(policies: Iterable[Policy]) -> dict[str, list[str]]:
    """Sentences about each policy that does less than it seems to, such as match no request."""
    config, found = current_runtime().config, {}
    totals = lately() if config.enabled and config.audit else None  # else nothing is counted
    is_asgi = isinstance(current_request.current.get(), ASGIRequest)
    for policy in policies:
        if is_asgi and policy.parsed["max_wait"]:
            found[policy.name] = _(
                "Its max_wait does not protect a site that runs under ASGI, as this page does: "
                "requests queue after they have passed it. Use concurrency."
            )
        elif totals is not None:
            found[policy.name] = _flag(policy, totals.get(policy.name, Total()))
    return {name: [sentence] for name, sentence in found.items() if sentence}


def _flag(policy: Policy, total: Total) -> str:
    if not total.requests:
        return _("It has matched no request in the last 24 hours.")
    if policy.parsed["max_wait"] and total.untimed >= total.requests:
        return _(
            "Its max_wait sheds nothing: no request in the last 24 hours had a readable "
            "X-Request-Start header from a trusted proxy."
        )
    if total.missing < total.requests:
        return ""
    if policy.keys == (Key("user"),):
        return _("Nobody was signed in for it in the last 24 hours, so it counted by address.")
    sentence = ngettext(
        "Its key never arrives: %d request in the last 24 hours was counted by address.",
        "Its key never arrives: all %d requests in the last 24 hours were counted by address.",
        total.requests,
    )
    return sentence % total.requests
