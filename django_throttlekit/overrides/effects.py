"""What an override really does, given the policies and the other overrides."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf
from typing import Literal, NamedTuple

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.core import clock
from django_throttlekit.engine.counters import winning_override
from django_throttlekit.models import Override
from django_throttlekit.overrides import editing
from django_throttlekit.overrides.index import ALLOW, BLOCK, RATE, OverrideIndex, Rule, check
from django_throttlekit.policies import inventory, subjects
from django_throttlekit.policies.editing.listing import stored_snapshot
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Snapshot
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support.client_usage import OTHER_POLICIES, limits_at
from django_throttlekit.support.names import unknown_models
from django_throttlekit.support.synthetic_request import SyntheticCaller
from django_throttlekit.support.targets import Target, network_in, subjects_in, widening
from django_throttlekit.web import waits

Code = Literal["in_force", "shadowed", "idle", "expired", "invalid"]
_LABELS = {
    "in_force": gettext_lazy("In force"),
    "shadowed": gettext_lazy("Overruled"),
    "idle": gettext_lazy("No effect"),
    "expired": gettext_lazy("Expired"),
    "invalid": gettext_lazy("Invalid, and skipped"),
}


class State(NamedTuple):
    code: Code
    notes: Sequence[str] = ()  # why it has this state, or how it does less than it seems to say

    @property
    def label(self) -> str:
        return str(_LABELS[self.code])


def state(override: Override) -> State:
    return states([override])[0]


def states(rows: Sequence[Override]) -> list[State]:
    """The state of each saved override, in a few queries however many there are."""
    snapshot = stored_snapshot()
    policies = inventory.in_force(snapshot)
    off = {name for name, row in snapshot.rows.items() if not row.enabled}
    related = editing.covering(Target(row.subject, row.alias) for row in rows)
    by_name: dict[str, list[Rule]] = {}
    for other in related & Override.objects.live():
        with suppress(ValueError):
            check(rule := other.rule())
            for name in {rule.subject, rule.alias} - {""}:
                by_name.setdefault(name, []).append(rule)

    found = []
    for row in rows:
        names = [*widening(row.subject), row.alias]
        rules = list(dict.fromkeys(rule for name in names for rule in by_name.get(name, ())))
        under = [policy for policy in policies if row.policy in ("", policy.name)]
        found.append(_unused(row.rule(), under, off) or _among(snapshot, row.rule(), rules, under))
    return found


def still_blocked(found: Sequence[Target]) -> list[str]:
    """A sentence for each block that goes on refusing these, after another has been removed."""
    own = subjects_in(found)
    blocks = list(editing.covering(found).filter(action=BLOCK).order_by("-pk")[:100])
    network, other = _("It is inside a blocked network: %s."), _("It is still blocked: %s.")
    return [
        (network if "/" in row.subject and row.subject not in own else other) % describe(row.rule())
        for row, its in zip(blocks, states(blocks), strict=True)
        if its.code == "in_force"
    ]


def describe(rule: Rule) -> str:
    """A rule in words, such as "block ip:203.0.113.0/24 (all policies), with no end"."""
    until = _("with no end")
    if rule.expires:
        seconds = (rule.expires - clock.now()) / 1000
        until = _("for %s") % waits.in_words(seconds) if seconds > 0 else _("expired")
    what = f"{rule.action} {rule.subject} {rule.rate}".strip()
    return f"{what} ({rule.policy or _('all policies')}), {until}"


def _unused(rule: Rule, under: list[Policy], off: set[str]) -> State | None:
    """The state of a rule that does nothing, whatever the others say."""
    try:
        check(rule)
    except ValueError as error:
        return State("invalid", [str(error)])
    if rule.expires and rule.expires <= clock.now():
        return State("expired")
    network, exempt = network_in(rule.subject), current_runtime().config.exempt
    if network and any(network[0] in each and network[-1] in each for each in exempt):
        reason = _("The address is in the setting EXEMPT, which beats every override.")
    elif rule.policy in off:
        reason = _("The policy %s is switched off.") % rule.policy
    elif rule.policy and not under:
        reason = _("No policy is named %s, unless code makes one as it runs.") % rule.policy
    elif rule.policy and all(_is_before_user(rule, policy) for policy in under):
        reason = _("A login is judged before its user is known. Name an address or a typed name.")
    elif rule.policy and not any(_fits(rule, policy) for policy in under):
        reason = _("This rate does not go with the policy's algorithm, so it is passed over.")
    else:
        return None
    return State("idle", [reason])


def _is_before_user(rule: Rule, policy: Policy) -> bool:
    """Whether this would loosen a limit on logins for a user, whom that limit never knows."""
    loosens = rule.subject.startswith("user:") and rule.action != BLOCK
    return loosens and policy.guards_other_accounts


def _fits(rule: Rule, policy: Policy) -> bool:
    return rule.action != RATE or bool(limits_at(policy, rule.rate))


def _among(snapshot: Snapshot, rule: Rule, rules: list[Rule], under: list[Policy]) -> State:
    """The state of a rule among all the `rules` that cover its subject, which include it."""
    policy = under[0] if rule.policy else OTHER_POLICIES
    if winner := _overruling(snapshot, rule, rules, policy):
        return State("shadowed", [_("Another override wins: %s.") % describe(winner)])
    notes = list(_caveats(rule, under))
    named = {other.policy for other in rules}
    for each in {p.name: p for p in under if p.name in named and not rule.policy}.values():
        if winner := _overruling(snapshot, rule, rules, each):
            notes.append(_("On one policy, another override still wins: %s.") % describe(winner))
    others = [other for other in rules if other.pk != rule.pk]
    beneath = _winner(snapshot, rule, others, policy)
    outlasting = [other for other in others if (other.expires or inf) > (rule.expires or inf)]
    if beneath and beneath.action == rule.action == BLOCK:
        notes.append(_("Another block holds too: %s.") % describe(beneath))
    elif after := _winner(snapshot, rule, outlasting, policy):
        notes.append(_("When this ends, another override applies again: %s.") % describe(after))
    return State("in_force", notes)


def _overruling(snapshot: Snapshot, rule: Rule, rules: list[Rule], policy: Policy) -> Rule | None:
    """The rule that applies under a policy in this one's place. One block is as good as another."""
    winner = _winner(snapshot, rule, rules, policy)
    if not winner or winner.pk == rule.pk or winner.action == rule.action == BLOCK:
        return None
    return winner


def _winner(snapshot: Snapshot, about: Rule, rules: list[Rule], policy: Policy) -> Rule | None:
    """The rule that the engine would apply to the subject of `about`, if only `rules` existed."""
    runtime, subject = current_runtime(), subjects.join(filter(None, [about.subject, about.alias]))
    caller = SyntheticCaller.counted_as(runtime.addressing, subject)
    among = snapshot.with_overrides(OverrideIndex(rules))
    return winning_override(runtime.config, among, caller, policy)


def _caveats(rule: Rule, under: list[Policy]) -> Iterator[str]:
    """Sentences on how a rule that is in force does less, or more, than it seems to say."""
    if rule.subject.startswith("user:") and rule.action != BLOCK:
        yield from _without_user(rule, under)
    for label in unknown_models(rule.subject):
        yield _("No model is called %s, so this covers nobody. Check the spelling.") % label
    if rule.subject.startswith(("key:", "field:")):
        under = [policy for policy in under if any(key.spec.counts_by_value for key in policy.keys)]
        if not under:
            yield _(
                "No such policy counts by a key's value, so it applies only where code gives one."
            )
            return
        if not rule.policy:
            yield _("It applies only under policies that count by a value: %s.") % _named(under)
    if rule.policy and rule.action == BLOCK and all(policy.dry_run for policy in under):
        yield _("The policy is a dry run, so the block is recorded and refuses nobody.")
    logins = [] if rule.policy else [policy for policy in under if policy.guards_credentials]
    staying = [policy for policy in logins if rule.action == RATE or _is_before_user(rule, policy)]
    if staying:
        yield _("The limits on logins stay as they are: %s.") % _named(staying)
    if rule.action == ALLOW and (lifted := [policy for policy in logins if policy not in staying]):
        yield _("It lifts the limits on logins too: %s.") % _named(lifted)
    if rule.action != RATE:
        return
    rerated = [policy for policy in under if policy not in logins]
    if unfit := [policy for policy in rerated if not _fits(rule, policy)]:
        yield _("The rate does not go with these, which keep their own: %s.") % _named(unfit)
    if kept := [policy for policy in rerated if policy not in unfit and _keeps_quota(rule, policy)]:
        yield _("Any quota still counts, since the rate names none: %s.") % _named(kept)


def _without_user(rule: Rule, under: list[Policy]) -> Iterator[str]:
    """Sentences on the policies that a user's allow or rate may miss, as they load no user."""
    blind = [p for p in under if not (p.needs_user or p.hooks or p.guards_credentials)]
    if blind and not rule.policy:
        yield _(
            "These do not count by user, so it reaches them only where the user is loaded anyway: "
            "%s. An override that names one of them reaches it."
        ) % _named(blind)
    elif any(policy.paths or policy.views for policy in blind):
        yield _("It does not reach DRF or ninja views, which find the user after this policy.")


def _keeps_quota(rule: Rule, policy: Policy) -> bool:
    own = [*policy.limits, *(limit for limits in policy.tiers.values() for limit in limits)]
    names_one = any(limit.is_quota for limit in limits_at(policy, rule.rate))
    return not names_one and bool(policy.plan or any(limit.is_quota for limit in own))


def _named(policies: list[Policy]) -> str:
    return ", ".join(dict.fromkeys(policy.name for policy in policies))
