"""An account as the guard sees it: a name, whether or not a user has it.

Strangers' failures are counted by the folded name, so that another spelling buys no guesses. Trust
belongs to the name itself, so that `évé` can neither gain nor spoil the trust of `eve`.
"""

from typing import NamedTuple

from django.http import HttpRequest

from django_throttlekit.core.rates import DAY
from django_throttlekit.core.types import Charge, Op
from django_throttlekit.engine.counters import forget
from django_throttlekit.engine.outcome import Applied
from django_throttlekit.engine.pipeline import store
from django_throttlekit.engine.plan import charge
from django_throttlekit.logins import account_state, browsers, names
from django_throttlekit.logins.account_state import FORGOTTEN, FREED, Mark
from django_throttlekit.logins.policies import ACCOUNT
from django_throttlekit.policies import subjects, tenants
from django_throttlekit.policies.addresses import ClientAddress
from django_throttlekit.policies.binding import Binding
from django_throttlekit.runtime.process import Runtime

# Under `login:account`, all known browsers share one count, and all known addresses another.
_BROWSERS, _ADDRESSES = subjects.opaque("known browsers"), subjects.opaque("known addresses")


class Account(NamedTuple):
    """What is known of an account, and of one client's past with it."""

    name: str  # trimmed, and in lower case
    own: str  # the name's subject. It has no tenant, which `plan` adds
    folded: str  # the subject that all its spellings share
    now: int
    freed: Mark
    address: Mark  # of the last login from the client's address
    browser: browsers.Pass | None

    def client_subject(self, client: ClientAddress) -> str | None:
        """The subject under `login:client`. A known browser is counted apart from its address."""
        if self.browser:
            parts = [self.folded, subjects.opaque(self.browser.id)]
        elif client.shared:
            return None
        else:
            parts = [client.subject, self.folded]
        return subjects.join(filter(None, [*parts, generation(self.freed)]))

    def group_subject(self, client: ClientAddress) -> str:
        """The subject under `login:account`: for known browsers, known addresses or strangers."""
        if self.browser:
            return f"{self.own}+{_BROWSERS}"
        if self.address.times and not client.shared:
            return f"{self.own}+{_ADDRESSES}"
        return self.folded


def generation(freed: Mark) -> str | None:
    """What the subjects of an account's clients end in, since it was last freed."""
    return subjects.opaque(str(freed.times)) if freed.times else None


def look_up(runtime: Runtime, name: str, client: ClientAddress, cookie: str) -> Account:
    """One store call, and no query: an account that does not exist takes as long as any."""
    own, folded = subjects.verbatim(name), names.subject_of(name)
    stored = in_tenant(runtime, own)
    wanted = [
        (in_tenant(runtime, folded), FREED),
        (stored, FORGOTTEN),
        (stored, account_state.signed_in_at(client)),
    ]
    now, (freed, forgotten, address) = account_state.read(runtime, wanted)
    browser = browsers.find(cookie, stored)
    if browser and browser.issued < max(forgotten.at, now - account_state.BROWSER_AGE):
        browser = None
    address = address if address.at >= forgotten.at else Mark()
    return Account(name, own, folded, now, freed, address, browser)


def trust(
    runtime: Runtime, account: Account, client: ClientAddress, request: HttpRequest | None
) -> None:
    """Make the client known. `request` is the one whose response can carry the cookie."""
    stored, yesterday = in_tenant(runtime, account.own), account.now - DAY
    if account.address.at <= yesterday and not client.shared:
        account_state.put(runtime, stored, account_state.signed_in_at(client))
    if request and not (account.browser and account.browser.issued > yesterday):
        browsers.issue(request, stored, account.now)


def start_afresh(runtime: Runtime, name: str, *, is_new: bool) -> None:
    """Clear a name's counts under `login:client`, and forget who has signed in to it."""
    folded = in_tenant(runtime, names.subject_of(name))
    if not is_new or _has_failures(runtime, folded):  # most new names have none to clear
        account_state.put(runtime, folded, FREED)
    account_state.put(runtime, in_tenant(runtime, subjects.verbatim(name)), FORGOTTEN)


def count_guess(runtime: Runtime, name: str) -> None:
    """Count a password that is set under what may be somebody else's email as a guess at it.

    A backend that takes a name or an email tries both users, and then such a login never fails.
    """
    charges = _charges(runtime, in_tenant(runtime, names.subject_of(name)))
    if windows := [each for each in charges if each.limit.is_window]:
        store(runtime, Op.FORCE, windows)


def free(runtime: Runtime, subject: str, tenant: str) -> bool:
    """End all of an account's lockouts, for an operator. False if the store is down."""
    freed = account_state.put(runtime, subjects.in_tenant(subject, tenant), FREED)
    groups = subject, f"{subject}+{_BROWSERS}", f"{subject}+{_ADDRESSES}"
    charges = [c for each in groups for c in _charges(runtime, subjects.in_tenant(each, tenant))]
    return forget(runtime, charges) and freed


def in_tenant(runtime: Runtime, subject: str) -> str:
    return subjects.in_tenant(subject, tenants.current(runtime.config.cache))


def _charges(runtime: Runtime, subject: str) -> list[Charge]:
    """One for each of a subject's counters under `login:account`."""
    if not (policy := runtime.loader.snapshot.policy(ACCOUNT)):
        return []
    applied = Applied(Binding(policy), policy, subject, (), 1)
    return [charge(applied, limit) for limit in policy.known_limits()]


def _has_failures(runtime: Runtime, subject: str) -> bool:
    """True too if `login:account` is switched off, and so cannot tell."""
    rates = [each for each in _charges(runtime, subject) if each.limit.is_rate]
    return not rates or any(reading.used for reading in store(runtime, Op.LOOK, rates).readings)
