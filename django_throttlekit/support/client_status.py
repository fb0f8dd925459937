"""Whether a client is refused now, by what, and until when."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import inf
from typing import NamedTuple

from django.db.models import QuerySet
from django.utils.translation import gettext as _

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment, ms_of
from django_throttlekit.core.rates import DAY, MINUTE
from django_throttlekit.logins import operations as logins
from django_throttlekit.logins.policies import ACCOUNT, CLIENT
from django_throttlekit.models import Denial, Override, QuotaUsage
from django_throttlekit.overrides.index import BLOCK, Rule
from django_throttlekit.policies import inventory, subjects
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.policy import Policy
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support import client_usage
from django_throttlekit.support.client_usage import LimitUsage, Lookup
from django_throttlekit.support.clients import ClientProfile
from django_throttlekit.support.names import names
from django_throttlekit.support.targets import network_in
from django_throttlekit.web import urls, waits

_DENIALS, _ADDRESSES, _LOCKOUTS = 100, 5, 10  # the most recent of each that are looked at
_SLACK = 50  # milliseconds
_LATELY = 10 * MINUTE


def wait_until(ends: int) -> str:
    # The clock moves on before the date is worked out. With no slack, midnight would read 12:01.
    return waits.in_words((ends - clock.now() - _SLACK) / 1000)


class DenialReason(NamedTuple):
    """A block, or a policy that a subject is over."""

    subject: str
    policy: str  # blank for a block on all policies
    ends: int | None  # None if no wait would help
    block: Rule | None = None

    def words(self, typed: Mapping[str, str] | None = None) -> str:
        """The reason as a phrase, such as "by the policy “api”, for 5 minutes"."""
        cause, who, policy = _("by the policy “%(policy)s”"), "", self.policy
        if self.block:
            who = names([self.block.subject], typed)[self.block.subject]
            if ban := self._rows().exclude(banned_by="").first():
                cause, policy = _("by a ban on %(who)s for going over “%(policy)s”"), ban.banned_by
            elif policy:
                cause = _("by a block on %(who)s under the policy “%(policy)s”")
            else:
                cause = _("by a block on %(who)s")
        cause %= {"who": who, "policy": policy}
        if self.ends is None:
            return _("%s, with no end") % cause
        return _("%(cause)s, for %(wait)s") % {"cause": cause, "wait": wait_until(self.ends)}

    def note(self) -> str:
        """A sentence with what was noted on the block, if anything was."""
        rows = self._rows().filter(banned_by="")
        return "".join(_("Its note says: %s") % row.note for row in rows if row.note)

    def _rows(self) -> QuerySet[Override]:
        return Override.objects.filter(pk__in=[self.block.pk] if self.block else [])


@dataclass(frozen=True, kw_only=True)
class ClientStatus:
    """All that a client's page says about the present."""

    client: ClientProfile
    reasons: list[DenialReason]  # their own first, and of those the longest
    usage: list[LimitUsage]
    shared: set[str]  # the subjects of their organisations
    denials: list[Denial]  # the newest first
    # Addresses that are locked out of signing in. Nothing says whether a user is at one of them.
    lockouts: list[DenialReason]
    failed_logins: int  # if they are enough for a lockout, at an address that no denial has named
    may_be_at_blocked_address: bool
    exempt: bool
    store_down: bool
    closed: list[str]  # the policies that refuse every request because the store is down

    @property
    def billed_as(self) -> set[str]:
        """The subjects whose quotas and credit the client spends."""
        counted = (usage.subject for usage in self.usage if usage.is_quota)
        return {*self.client.subjects, *self.shared, *filter(self.client.owns, counted)}

    def sentences(self) -> list[str]:
        """The status in words. The first sentence says whether the client is refused now."""
        name, said = self.client.name, list[str]()
        for reason in self.reasons:
            place = self._place(reason)
            sentence = _("%(name)s is refused now %(place)s%(how)s.")
            if said:
                sentence = _("They are also refused %(place)s%(how)s.")
            how = reason.words(self.client.typed)
            sentence %= {"name": name, "place": place and f"{place} ", "how": how}
            said.append(f"{sentence} {reason.note()}".strip())
        if self.exempt:
            return [_("%s is exempt from every limit.") % name]
        if self.store_down:
            said.append(_("The store is down, so what %s has spent is not fully known.") % name)
        said += [_("Meanwhile the policy “%s” refuses everybody.") % name for name in self.closed]
        if self.lockouts:
            sentence = _("%(name)s is refused now if they sign in from %(address)s, %(how)s.")
            if said:
                sentence = _("They are also refused if they sign in from %(address)s, %(how)s.")
            first, *others = dict.fromkeys(reason.subject[3:] for reason in self.lockouts)
            said.append(
                sentence % {"name": name, "address": first, "how": self.lockouts[0].words()}
            )
            if others:
                said.append(_("Logins from %s are refused too.") % ", ".join(others))
            said.append(_("Ask where they are, and reset that address."))
        if self.failed_logins and not said:
            sentence = _(
                "%(name)s may be refused where %(count)d logins to their account have lately "
                "failed. A reset frees them there."
            )
            return [sentence % {"name": name, "count": self.failed_logins}]
        return said or [_("%s is not refused now.") % name, *self._doubts()]

    def _doubts(self) -> Iterator[str]:
        """Sentences on what may refuse a client whose counters and overrides are in order."""
        lately = [row for row in self.denials if ms_of(row.last_at) > clock.now() - _LATELY]
        for policy, outcome in dict.fromkeys((row.policy, row.outcome) for row in lately):
            if outcome == Denial.Outcome.SHED:
                yield _("But “%s” has lately shed their requests, as the site was busy.") % policy
            elif outcome == Denial.Outcome.INVALID:
                yield _("But “%s” has lately answered them 400, as it could read no cost.") % policy
        if self.may_be_at_blocked_address:
            yield _(
                "But some addresses are blocked, and a denial there may not name them. "
                "If they are still refused, ask for their address and look that up."
            )

    def still_refused(self) -> list[str]:
        """The sentences if anything refuses the client, for an action that meant to free them."""
        return self.sentences() if self.reasons or self.lockouts else []

    def _place(self, reason: DenialReason) -> str:
        """Where a reason applies, such as "at 192.0.2.1". Blank if it is on all their requests."""
        if reason.subject == subjects.GLOBAL and not self.client.owns(reason.subject):
            return _("with everybody else")
        parts = [part for part in reason.subject.split("+") if part not in self.client.subjects]
        if addresses := [part[3:] for part in parts if part.startswith("ip:")]:
            return _("at %s") % addresses[0]
        if parts and network_in(self.client.subject):
            return _("as %s") % names(parts)[parts[0]]
        return ""


def of(client: ClientProfile) -> ClientStatus:
    runtime = current_runtime()
    in_force = inventory.in_force(runtime.loader.load()) if runtime.config.enabled else []
    recent = list(client.denials()[:_DENIALS])
    network = network_in(client.subject)
    if network:
        addresses = [client.subject]
    else:
        seen = filter(None, (network_in(f"ip:{denial.ip}") for denial in recent if denial.ip))
        as_counted = (runtime.addressing.at(address.network_address).subject for address in seen)
        addresses = list(dict.fromkeys(as_counted))[:_ADDRESSES]

    soft = _letting_through(in_force)
    shared = quotas.subjects_of(client.user) if client.user else set()
    possible = _lookups(client, in_force, addresses, recent, shared)
    counted = [x for x in possible if not logins.is_abandoned(x.policy.name, x.subject)]
    # Two lookups can lead to one counter, where a user's own rate counts them apart.
    found = list(dict.fromkeys(client_usage.read(runtime, counted)))
    reasons = [*_blocks(client, in_force, addresses, possible), *_over(found, soft)]
    reasons.sort(key=lambda r: (not client.owns(r.subject), not r.block, -(r.ends or inf)))
    asked = {(each.policy, each.subject) for each in counted}
    at_login = _login_limits(client, in_force) if client.user else ()
    elsewhere = [each for each in at_login if (each.policy, each.subject) not in asked]
    lockouts = _over(list(client_usage.read(runtime, elsewhere)), soft)
    at_addresses = Override.objects.live().filter(action=BLOCK, subject__startswith="ip:")
    down = bool(runtime.stores.primary.error)
    return ClientStatus(
        client=client,
        reasons=reasons,
        usage=[usage for usage in found if _is_worth_showing(client, usage)],
        shared=shared,
        denials=recent,
        lockouts=lockouts,
        failed_logins=_failed_logins(client, found),
        may_be_at_blocked_address=not network and runtime.config.enabled and at_addresses.exists(),
        exempt=bool(network and runtime.addressing.at(network.network_address).exempt),
        store_down=down,
        closed=[policy.name for policy in in_force if down and _fails_closed(policy)],
    )


def counted_as(client: ClientProfile) -> list[str]:
    """The client's own subjects that some limit counts.

    Finding them runs the client's plans, so that a reset then knows those plans' counters too.
    """
    return [usage.subject for usage in of(client).usage if client.owns(usage.subject)]


def _lookups(
    client: ClientProfile,
    in_force: list[Policy],
    addresses: list[str],
    recent: list[Denial],
    shared: set[str],
) -> list[Lookup]:
    """Each policy, with each subject that it may be counting the client as."""
    denied: dict[str, dict[str, Denial]] = defaultdict(dict)
    for denial in reversed(recent):
        if denial.rate and (client.owns(denial.subject) or not network_in(client.subject)):
            denied[denial.policy][denial.subject] = denial
    periods: dict[tuple[str, str], list[QuotaUsage]] = defaultdict(list)
    for row in quotas.present({*client.subjects, *shared, *(denial.subject for denial in recent)}):
        periods[row.policy, row.subject].append(row)

    found = []
    for policy in in_force:
        parts = [_parts(key, client, addresses) for key in policy.keys]
        # Code can give any policy any subject, whatever its key.
        every = [client.subject, *map(subjects.join, product(*parts)), *denied[policy.name]]
        every += [subject for subject in shared if periods[policy.name, subject]]
        for subject in dict.fromkeys(every):
            instance = client.instance if subject == client.subject else None
            latest, rows = denied[policy.name].get(subject), periods[policy.name, subject]
            found.append(Lookup(policy, subject, client.user, instance, latest, rows))
    return found


def _parts(key: Key, client: ClientProfile, addresses: list[str]) -> list[str]:
    """The subjects that one part of a key can give for the client."""
    prefix = key.spec.subject_prefix
    if prefix == subjects.GLOBAL:
        return [subjects.GLOBAL]
    if prefix != "ip:":
        return [name for name in client.subjects if name.startswith(prefix)]
    if not key.prefixes:
        return addresses
    networks, addressing = filter(None, map(network_in, addresses)), current_runtime().addressing
    return [str(key.subject_of(network.network_address, addressing)) for network in networks]


def _is_worth_showing(client: ClientProfile, usage: LimitUsage) -> bool:
    """Whether to show a limit. One that is unused is shown only if it is plainly the client's."""
    if not client.owns(usage.subject):
        return usage.over
    key, *others = usage.policy.keys
    is_for_them = not (others or key.hook) and client.subject.startswith(key.spec.subject_prefix)
    plain = is_for_them and usage.subject == client.subject and bool(usage.limit or usage.is_quota)
    return plain or usage.used > 0 or usage.over


def _blocks(
    client: ClientProfile, in_force: list[Policy], addresses: list[str], lookups: list[Lookup]
) -> Iterator[DenialReason]:
    """The blocks that refuse the client: by itself, at an address, or as a policy counts it."""
    alone = [
        Lookup(policy, subject, client.user)
        for subject in (*client.subjects, *addresses)
        for policy in (client_usage.OTHER_POLICIES, *in_force)
    ]
    seen = set()
    for lookup in (*alone, *lookups) if current_runtime().config.enabled else ():
        rule = client_usage.override_for(current_runtime(), lookup)
        if not rule or rule.action != BLOCK or rule in seen:
            continue
        if not (rule.policy and lookup.policy.dry_run):
            seen.add(rule)
            yield DenialReason(lookup.subject, rule.policy, rule.expires, rule)


def _failed_logins(client: ClientProfile, found: list[LimitUsage]) -> int:
    """The account's failed logins, if they are enough for a lockout at one address. Else 0."""
    counted = [m for m in found if m.policy.name == ACCOUNT and m.subject in client.subjects]
    own = [m.used for m in counted if m.used and not logins.has_new_password(m.subject)]
    policy = current_runtime().loader.snapshot.named.get(CLIENT)
    limits = [x.capacity for x in policy.limits if x.is_rate] if policy else []
    return max(own) if own and limits and max(own) >= min(limits) else 0


def _fails_closed(policy: Policy) -> bool:
    mode = policy.compiler.on_store_error or current_runtime().config.on_store_error
    return mode == "deny" and not policy.dry_run


def _letting_through(in_force: list[Policy]) -> set[str]:
    """The policies that refuse nobody: dry runs, and those applied only with `block=False`."""
    bindings = [each for route in urls.routes() for each in inventory.bindings_at(route.view)]
    blocking = {binding.name for binding in bindings if binding.block}
    blocking |= {policy.name for policy in in_force if policy.paths or policy.views}
    flagging = {binding.name for binding in bindings} - blocking
    return flagging | {policy.name for policy in in_force if policy.dry_run}


def _over(found: list[LimitUsage], soft: set[str]) -> list[DenialReason]:
    """A reason for each enforced policy and subject that is over, with its longest wait."""
    over = [usage for usage in found if usage.over and usage.policy.name not in soft]
    over.sort(key=lambda usage: usage.ends or inf)
    longest = {(usage.subject, usage.policy.name): usage.ends for usage in over}
    return [DenialReason(subject, policy, ends) for (subject, policy), ends in longest.items()]


def _login_limits(client: ClientProfile, in_force: list[Policy]) -> Iterator[Lookup]:
    """The addresses lately denied by a limit on logins. A denial there names no user."""
    since, at_login = moment(clock.now() - DAY), _only_at_login()
    for policy in in_force:
        if policy.by_address and (policy.guards_credentials or policy.name in at_login):
            rows = Denial.objects.filter(policy=policy.name, minute__gte=since).order_by("-minute")
            latest = {denial.subject: denial for denial in rows[:_DENIALS]}
            for subject, denial in list(latest.items())[:_LOCKOUTS]:
                yield Lookup(policy, subject, client.user, denial=denial)


def _only_at_login() -> set[str]:
    """The policies of LOGIN_URL, but for those that also cover the rest of the site."""
    if not (path := logins.login_path()):
        return set()
    router, match = current_runtime().loader.snapshot.router, urls.resolve(path)
    on_view = inventory.bindings_at(match.func, "POST") if match else []
    there = {binding.name for binding in (*urls.bindings_at(router, path), *on_view)}
    return there - {binding.name for binding in urls.bindings_at(router, "/")}
