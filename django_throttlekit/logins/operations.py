"""What explain, a client's page and resets need to know of the login guard."""

from collections.abc import Iterable
from typing import Any

from django.conf import settings
from django.shortcuts import resolve_url
from django.urls import NoReverseMatch

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import DAY, HOUR
from django_throttlekit.logins import account_state, accounts, names
from django_throttlekit.logins.attempts import Attempt
from django_throttlekit.logins.policies import ACCOUNT, CLIENT, DEFAULTS, is_guarded
from django_throttlekit.models import Denial
from django_throttlekit.policies.subjects import in_tenant, verbatim
from django_throttlekit.runtime.lifetime import current_runtime


def subjects_of(user: Any) -> list[str]:
    """The subjects of the user's names, folded and not. The guard's subjects contain them."""
    own = list(names.own_names(user)) if is_guarded() else []
    return sorted({subject for name in own for subject in spellings(name)})


def spellings(name: str) -> list[str]:
    """The subjects of one name that is typed at a login, folded and not."""
    return [names.subject_of(name), verbatim(names.tidy(name))]


def login_path() -> str | None:
    try:
        return resolve_url(settings.LOGIN_URL)
    except NoReverseMatch:
        return None


def is_login(request: Any) -> bool:
    """Whether a request's view checks passwords, going by its name or by the guard's denials."""
    if not (match := request.resolver_match):
        return False
    if request.method == "POST" and (request.path == login_path() or match.url_name == "login"):
        return True
    lately = Denial.objects.filter(policy__in=DEFAULTS, minute__gte=moment(clock.now() - DAY))
    return lately.filter(method=request.method, route=match.route).exists()


def attempt(request: Any, name: str) -> Attempt | None:
    """An uncharged login attempt by this name, from an unknown browser. None with no guard."""
    if not is_guarded():
        return None
    return Attempt(current_runtime(), request, [name] if name else [])


def free(subjects: Iterable[str], policy: str | None = None) -> bool:
    """End the lockout, at every address, of each account that is part of one of these subjects.

    It does nothing for a policy that is not the guard's. False if the store is down.
    """
    if not is_guarded() or policy not in (None, CLIENT, ACCOUNT):
        return True
    found = {account for subject in subjects for account in _accounts_in(subject)}
    done = [accounts.free(current_runtime(), *account) for account in found]
    return all(done)


def is_abandoned(policy: str, subject: str) -> bool:
    """Whether the guard has stopped counting by this subject, because its account was freed."""
    for account in _accounts_in(subject) if is_guarded() and policy == CLIENT else ():
        wanted = [(in_tenant(*account), account_state.FREED)]
        _now, (freed,) = account_state.read(current_runtime(), wanted)
        if part := accounts.generation(freed):
            return part not in subject.split("+")
    return False


def has_new_password(subject: str) -> bool:
    """Whether a new password has cleared this name's counts under `login:client` within an hour."""
    wanted = [(subject, account_state.FREED), (subject, account_state.FORGOTTEN)]
    now, states = account_state.read(current_runtime(), wanted)
    return all(state.at > now - HOUR for state in states)


def _accounts_in(subject: str) -> list[tuple[str, str]]:
    """The parts of a subject that are typed names, each with the subject's tenant or ""."""
    parts = subject.split("+")
    tenant = parts[-1] if parts[-1].startswith("tenant:") else ""
    return [(part, tenant) for part in parts if part.startswith("field:")]
