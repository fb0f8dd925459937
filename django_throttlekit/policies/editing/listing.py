"""Policies as an operator reads them: each value, where it comes from, and rates in plain words."""

from typing import NamedTuple

from django.conf import settings
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from django_throttlekit.core.rates import (
    DAY,
    HOUR,
    MINUTE,
    MONTH,
    SECOND,
    WEEK,
    in_units,
    is_period,
    short_duration,
)
from django_throttlekit.core.types import Algorithm, Limit
from django_throttlekit.errors import ConfigError, unknown
from django_throttlekit.logins import policies as login_policies
from django_throttlekit.models import StoredPolicy
from django_throttlekit.policies import inventory
from django_throttlekit.policies.editing import lint
from django_throttlekit.policies.editing.failures import failures
from django_throttlekit.policies.editing.policy_text import written
from django_throttlekit.policies.hooks import Hook
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Row, Snapshot, apply_row
from django_throttlekit.runtime.lifetime import current_runtime

SOURCES = {
    "settings": gettext_lazy("settings"),
    "default": gettext_lazy("default"),
    "code": gettext_lazy("code"),
    "admin": gettext_lazy("admin"),
}


class Listed(NamedTuple):
    name: str
    # enforced, dry_run, off, invalid, failing (a callable does), idle (it matches no URL),
    # or waiting (it changes no policy)
    state: str
    source: str
    words: list[str]
    options: dict[str, tuple[str, str]]  # each option's value and source
    problem: str
    notes: list[str]  # the findings of the policy lint


def bases(name: str) -> list[Policy]:
    """What settings and code declare under a name."""
    configured = current_runtime().config.policies.get(name)
    return [*filter(None, [configured]), *(p for p in inventory.in_code() if p.name == name)]


def stored_snapshot() -> Snapshot:
    """A new snapshot of the policies as this transaction sees them. Requests do not use it."""
    runtime = current_runtime()
    rows = [stored.row() for stored in StoredPolicy.objects.order_by("pk")]
    return Snapshot(runtime.config.policies, runtime.loader.check, rows)


def names() -> set[str]:
    in_code = (policy.name for policy in inventory.in_code())
    stored = StoredPolicy.objects.values_list("name", flat=True)
    return {*current_runtime().config.policies, *in_code, *stored}


def name_among(known: set[str], text: str) -> str:
    """The name that a text means, however its letters were typed. Raises ValueError."""
    if text in known:
        return text
    if len(alike := [name for name in known if name.casefold() == text.casefold()]) == 1:
        return alike[0]
    raise ValueError(unknown(text, sorted(known)))


def made_by(row: Row) -> list[Policy]:
    """The policies that a row would put in force: one for each declaration of its name."""
    found = []
    for base in list[Policy | None](bases(row.name)) or [None]:
        try:
            found.append(apply_row(row, base))
        except ConfigError:
            found.append(base)
    return [policy for policy in found if policy and row.enabled]


def source_of(base: Policy, option: str = "") -> str:
    """Where a declared policy, or one of its values, comes from."""
    if base is not current_runtime().config.policies.get(base.name):
        return "code"
    given = getattr(settings, "THROTTLEKIT", {}).get("POLICIES", {}).get(base.name, {})
    from_guard = base.name in login_policies.DEFAULTS and (
        option not in given if option else not given
    )
    return "default" if from_guard else "settings"


def listing(only: str | None = None) -> list[Listed]:
    """Every policy, or those of one name."""
    in_code = {repr(policy): policy for policy in inventory.in_code()}.values()
    snapshot, urls, failing = stored_snapshot(), lint.Urls(), failures()
    declared: list[tuple[str, str, Policy | None]] = [
        (policy.name, source_of(policy), policy)
        for policy in [*current_runtime().config.policies.values(), *in_code]
    ]
    declared += [(name, "admin", None) for name in snapshot.rows.keys() - {d[0] for d in declared}]
    return [
        _listed(name, source, base, snapshot, urls, failing.get(name, ""))
        for name, source, base in sorted(declared, key=lambda entry: entry[:2])
        if only in (None, name)
    ]


def _listed(
    name: str, source: str, base: Policy | None, snapshot: Snapshot, urls: lint.Urls, failure: str
) -> Listed:
    policy = snapshot.policy(base) if base and source == "code" else snapshot.named.get(name)
    row, problem = snapshot.rows.get(name), snapshot.problems.get(name)
    stored = row.options if row and not (problem and base) else {}
    options, shown = {}, policy or base
    for option, value in {**(shown.options if shown else {}), **stored}.items():
        removed = value is None and option != "rate"
        text = _("removed") if removed else "; ".join(written(option, value).splitlines())
        options[option] = (
            text,
            source_of(base, option) if base and option not in stored else "admin",
        )
    why = problem.text if problem else ""
    if not policy:
        state = "invalid" if problem else "waiting" if row and row.enabled else "off"
        notes = [_("It is switched off, so it limits nothing.")] if state == "off" else []
        return Listed(name, state, source, [], options, why, notes)
    idle, notes = lint.review(policy, urls, in_code=source == "code")
    state = "idle" if idle else "dry_run" if policy.dry_run else "enforced"
    if failure:
        state, notes = "failing", [failure, *notes]
    return Listed(name, state, source, policy_words(policy), options, why, notes)


def policy_words(policy: Policy) -> list[str]:
    words = [limit_words(limit, policy) for limit in policy.limits if not limit.pending]
    if policy.plan:
        words.insert(0, _("A function gives each subject's plan."))
        if policy.concurrency:
            words.append(_("A plan's own concurrency takes the place of that."))
    if isinstance(policy.rate, Hook):
        words.insert(0, _("A function gives the rate for each request."))
    if wait := policy.parsed["max_wait"]:
        sentence = _("Sheds a request that has waited more than %s for a worker.")
        words.append(sentence % short_duration(wait))
    if not words:
        words.append(_("No limit, except by tier.") if policy.tiers else _("No limit."))
    if policy.cost != 1 and isinstance(policy.cost, int):
        words.append(_("Each request counts as %d.") % policy.cost)
    if policy.count_if and not policy.count_if.hook:
        words.append(_("Only these count: %s.") % written("count_if", policy.options["count_if"]))
    for tier, limits in policy.tiers.items():
        rates = [limit_words(limit, policy) for limit in limits if limit.is_rate]
        words.append(f"{tier}: {' '.join(rates) or _('No limit.')}")
    if ban := policy.parsed["ban"]:
        words.append(_("Whoever goes over is blocked everywhere for %s.") % short_duration(ban))
    if not policy.parsed["headers"]:
        words.append(_("The RateLimit headers leave it out."))
    if message := policy.parsed["message"]:
        words.append(_("A refused client is told: “%s”") % written("message", message))
    return words


def limit_words(limit: Limit, policy: Policy) -> str:
    if not limit.quota:
        return _("Nothing is allowed.")
    if limit.slots:
        return _("At most %d in progress at once.") % limit.quota
    if limit.steps:
        steps = ", ".join(map(short_duration, limit.steps))
        return _("Once over the limit, denied for longer each time: %s.") % steps
    period = _("At most %(quota)s in each calendar %(window)s.")
    if policy.plan:  # which may start its periods on a day of its own
        period = _("At most %(quota)s in each %(window)s of their plan.")
    sentence = {
        Algorithm.SLIDING_WINDOW: _("At most %(quota)s in any %(window)s."),
        Algorithm.SLIDING_COUNTER: _("About %(quota)s in any %(window)s."),
        Algorithm.FIXED_WINDOW: _("At most %(quota)s in each %(window)s by the clock."),
        Algorithm.ANCHORED_WINDOW: _("At most %(quota)s in the %(window)s from the first."),
        Algorithm.TOKEN_BUCKET: _(
            "Up to %(burst)s at once, refilled at %(quota)s every %(window)s."
        ),
        Algorithm.CALENDAR: period,
        Algorithm.PENALTY: _("Once over the limit, denied for the next %(window)s."),
    }[limit.algorithm]
    return sentence % {"quota": limit.quota, "burst": limit.capacity, "window": _span(limit.window)}


def _span(window: int) -> str:
    if is_period(window):
        return _("month") if window == MONTH else _("year")
    many, unit = in_units(window)
    return {
        WEEK: ngettext("week", "%(many)d weeks", many),
        DAY: ngettext("day", "%(many)d days", many),
        HOUR: ngettext("hour", "%(many)d hours", many),
        MINUTE: ngettext("minute", "%(many)d minutes", many),
        SECOND: ngettext("second", "%(many)d seconds", many),
        1: ngettext("millisecond", "%(many)d milliseconds", many),
    }[unit] % {"many": many}
