"""One call of `authenticate()`: which policies apply to it, and how it is settled."""

from collections import defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from django.http import HttpRequest

from django_throttlekit.compat.restframework import plain_request
from django_throttlekit.engine.caller import Caller
from django_throttlekit.engine.counters import forget
from django_throttlekit.engine.outcome import NO_OUTCOME, LimitStatus, Outcome
from django_throttlekit.engine.pipeline import decide
from django_throttlekit.engine.reservation import Reservation
from django_throttlekit.logins import accounts, browsers, names
from django_throttlekit.logins.accounts import Account
from django_throttlekit.logins.policies import ACCOUNT, ADDRESS, CLIENT
from django_throttlekit.policies import subjects
from django_throttlekit.policies.binding import Binding
from django_throttlekit.runtime.process import Runtime
from django_throttlekit.web import current_request, scopes

_CLIENT, _ADDRESS, _ACCOUNT = _ALL = Binding(CLIENT), Binding(ADDRESS), Binding(ACCOUNT)
_TRIES_LEFT = "_throttlekit_tries_left"  # on a request, once it has made an attempt


def tries_left(request: HttpRequest | scopes.Scope) -> int | None:
    """After a failed `authenticate()`: what `login:client` has left for this client, or None."""
    return _attributes(request).get(_TRIES_LEFT)


def has_attempted(request: HttpRequest) -> bool:
    return _TRIES_LEFT in _attributes(request)


def _attributes(request: Any) -> MutableMapping[str, Any]:
    return request if isinstance(request, MutableMapping) else vars(plain_request(request))


class LoginCaller(Caller):
    """A login has no user until a backend gives one: what a session is allowed buys no guesses."""

    request: HttpRequest | None
    settles = True
    authenticated: str | None = None

    def __init__(self, runtime: Runtime, request: Any, typed: Sequence[str]) -> None:
        super().__init__(runtime.addressing)
        self._typed = typed
        self.served = current_request.current.get()
        if scopes.is_scope(request):
            request = scopes.request_for(request)
        elif not isinstance(getattr(request, "META", None), Mapping):
            request = self.served
        self.request, self._plain = request, self.served  # OAuth passes a copy, with no cookies
        if request is not None:
            plain = plain_request(request)
            self.method = getattr(plain, "method", None)
            self.client = runtime.addressing.client(plain.META)
            self._plain = self.served or plain

    @property
    def cookie(self) -> str:
        return browsers.cookie_of(self._plain) if self._plain else ""

    def loaded_user(self) -> str | None:
        return self.authenticated

    def signal_arguments(self, subject: str) -> dict[str, object]:
        refused = (name for name in self._typed if names.subject_of(name) in subject)
        return {"username": next(refused, self._typed[0] if self._typed else "")}

    def route(self) -> str:
        match = getattr(self._plain, "resolver_match", None)
        return str(match.route) if match else ""


class Attempt:
    """Charged before a password is checked, and ended by `fail`, `refund` or `succeed`."""

    missed = False  # a backend has turned the credentials down
    _outcome: Outcome
    _reservation: Reservation

    def __init__(self, runtime: Runtime, request: object, typed: Sequence[str]) -> None:
        self.runtime, self.caller = runtime, LoginCaller(runtime, request, typed)
        client, cookie = self.caller.client, self.caller.cookie
        self._accounts = [accounts.look_up(runtime, names.tidy(n), client, cookie) for n in typed]
        self._scope = request if scopes.is_scope(request) else None
        self.caller.subjects = self._subjects()
        self.bindings = tuple(self.caller.subjects)

    def _subjects(self) -> dict[Binding, list[str]]:
        client, found = self.caller.client, defaultdict[Binding, list[str]](list)
        # A known client is counted apart from strangers only while it has a limit of its own.
        own = self.runtime.loader.snapshot.policy(CLIENT)
        trusts = bool(own and (own.limits or own.hooks) and not own.dry_run)
        for account in self._accounts:
            if subject := account.client_subject(client):
                found[_CLIENT].append(subject)
            found[_ACCOUNT].append(account.group_subject(client) if trusts else account.folded)
        by_browser = self._accounts and all(account.browser for account in self._accounts)
        if not (client.shared or (trusts and by_browser)):
            found[_ADDRESS].append(client.subject)
        return found

    def open(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._reservation = Reservation(self.runtime, outcome, in_request=bool(self.caller.request))

    def fail(self) -> None:
        self._reservation.close()
        rates = [s for s in self._outcome.shown if s.charge.limit.is_rate]
        own = [s for s in rates if s.charge.limit.policy == CLIENT and not s.charge.soft]
        self._note(min((status.reading.remaining for status in own), default=None))

    def refund(self) -> None:
        refunds = {charge.key: 0 for charge in self._reservation.charges}
        self._reservation.adjust(refunds, close=True)
        self._note(None)

    def succeed(self, user: Any) -> Outcome:
        """Settle for the user whom a backend gave. The outcome refuses one who is blocked."""
        self.refund()
        if (outcome := self._blocks_on(user)).refusal:
            return outcome
        for account in self._accounts:
            if account.name in names.own_names(user):
                self._clear_failures(account)
                accounts.trust(self.runtime, account, self.caller.client, self.caller.served)
        return NO_OUTCOME

    def _note(self, tries: int | None) -> None:
        for request in filter(None, (self._scope, self.caller.request, self.caller.served)):
            _attributes(request)[_TRIES_LEFT] = tries

    def _blocks_on(self, user: Any) -> Outcome:
        overrides, subject = self.runtime.loader.snapshot.overrides, subjects.of_user(user)
        if not (overrides and subject and overrides.get(accounts.in_tenant(self.runtime, subject))):
            return NO_OUTCOME
        caller = self.caller
        caller.authenticated, caller.subjects = subject, {each: [subject] for each in _ALL}
        caller.cost, caller.waiting = 0, False
        outcome = decide(self.runtime, caller, _ALL)
        Reservation(self.runtime, outcome).close()
        return outcome

    def _clear_failures(self, account: Account) -> None:
        """Reset `login:client`, if it holds more than attempts that are still in progress."""
        own = self._client_statuses(account)
        pending = sum(each.reading.used for each in own if each.charge.limit.pending)
        if any(each.charge.limit.is_rate and each.reading.used > pending for each in own):
            forget(self.runtime, [each.charge for each in own if not each.charge.limit.is_lease])

    def _client_statuses(self, account: Account) -> list[LimitStatus]:
        """The account's counters under `login:client`, as this attempt found them."""
        own = account.client_subject(self.caller.client)
        subject = own and accounts.in_tenant(self.runtime, own)
        return [
            status
            for status in self._outcome.statuses
            if status.charge.subject == subject and status.charge.limit.policy == CLIENT
        ]
