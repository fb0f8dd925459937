"""What would happen to a request, found without spending anything."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from django.conf import settings
from django.utils import translation
from django.utils.translation import gettext as _

from django_throttlekit.core.rates import short_duration
from django_throttlekit.core.types import NEVER
from django_throttlekit.engine.counters import preview
from django_throttlekit.engine.judge import shown as as_shown
from django_throttlekit.engine.outcome import NO_OUTCOME, Outcome
from django_throttlekit.errors import shown
from django_throttlekit.logins import operations as logins
from django_throttlekit.overrides.index import Rule
from django_throttlekit.policies import inventory
from django_throttlekit.policies.addresses import parse_address
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.keys import Key
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support import targets
from django_throttlekit.support.client_status import DenialReason
from django_throttlekit.support.client_usage import ban_words, in_words
from django_throttlekit.support.synthetic_request import SCHEMES, SyntheticCaller, anonymous
from django_throttlekit.web import urls, waits
from django_throttlekit.web.frameworks import handover_to

_AUTHORIZATION = Key("header", "authorization")


class LimitLine(NamedTuple):
    """One limit in an explanation. The fields are also those of `explain --json`."""

    words: str
    limit: int
    remaining: int | None  # None while the store is down
    retry_after: float | None

    def left_in_words(self) -> str:
        if self.remaining is None:
            return _("What is left is not known.")
        left = _("%(remaining)d of %(limit)d left.") % self._asdict()
        if not self.retry_after:
            return left
        return f"{left} " + _("There is room again in %s.") % waits.length(self.retry_after)


class PolicyLine(NamedTuple):
    policy: str
    subject: str
    dry_run: bool
    override: Rule | None
    limits: list[LimitLine]


class Explanation(NamedTuple):
    outcome: str  # allowed, denied, blocked, invalid, unavailable, unauthenticated, exempt or off
    reason: str  # the outcome and its cause, in a sentence
    notes: Sequence[str] = ()
    view: str = ""
    policies: Sequence[PolicyLine] = ()
    block: Rule | None = None  # one that refuses the request
    typed: Mapping[str, str] = {}  # a name for each digest of the login name that was given


def explain(method: str, url: str, ip: str, user: Any = None, value: str = "") -> Explanation:
    """Explain a request.

    `value` is a token, or whatever a policy's key reads, such as a header or a form's field.
    """
    runtime, address = current_runtime(), parse_address(ip)
    if address is None:
        raise ValueError(_("%s is not an address.") % shown(ip))
    caller = SyntheticCaller(runtime.addressing, user, runtime.addressing.at(address), method, url)
    caller.typed_value, request = value.strip(), caller.request
    if not runtime.config.enabled:
        return Explanation("off", _("Rate limiting is switched off in settings."))
    if caller.client.exempt:
        return Explanation("exempt", _("This address is exempt from every limit."))

    language = translation.get_language_from_path(request.path_info) if settings.USE_I18N else None
    with translation.override(language or translation.get_language()):
        asked = request.path_info
        _resolve(request)
        outcome = _with_each_scheme(caller)
        remarks = [*_shedding(caller, outcome)]
    name, typed = caller.typed_value or caller.username, targets.typed_by(filter(None, [user]))
    if attempt := logins.attempt(request, name):
        guarded = preview(runtime, attempt.caller, attempt.bindings, outcome)
        if logins.is_login(request):
            outcome = guarded
            typed |= dict.fromkeys(logins.spellings(name), _("%s as typed") % name)
            remarks.append(
                _(
                    "This is for a browser that has not signed in to the account. "
                    "One that has is counted apart, and may get in when this is refused."
                )
            )
        elif guarded.refusal and not outcome.refusal:
            denied = _reason(guarded, False, typed)
            remarks.append(_("But if its view checks a password: %s") % denied)
    refusal, down = outcome.refusal, bool(runtime.stores.primary.error)
    kind: str = refusal.kind if refusal else "allowed"
    reason = _reason(outcome, down, typed)
    if caller.turned_away and not refusal:
        sentence = _("The view answers %d before its limits apply: the request has no valid token.")
        kind, reason = "unauthenticated", sentence % caller.turned_away
    return Explanation(
        outcome=kind,
        reason=reason,
        notes=[*remarks, *_notes(caller, asked, outcome)],
        view=request.resolver_match.view_name if request.resolver_match else "",
        policies=_lines(outcome, down),
        block=refusal.rule if refusal else None,
        typed=typed,
    )


def _shedding(caller: SyntheticCaller, outcome: Outcome) -> Iterator[str]:
    """A sentence for each policy that would shed the same request, had it waited long."""
    if not any(one.policy.parsed["max_wait"] for one in outcome.applied):
        return
    late = copy.copy(caller)
    late.wait = NEVER
    for one in _through_entry_points(late).applied:
        if one.refused_as == "shed" and not one.soft:
            sentence = _("“%(policy)s” sheds it with a 503 if it waits over %(wait)s for a worker.")
            most = short_duration(one.policy.parsed["max_wait"])
            yield sentence % {"policy": one.policy.name, "wait": most}


def _resolve(request: Any) -> None:
    """A path that only lacks its last slash is taken for the one that Django redirects it to."""
    request.resolver_match = urls.resolve(request.path_info)
    if not request.resolver_match and (match := urls.resolve(request.path_info + "/")):
        request.path = request.path_info = request.path_info + "/"
        request.resolver_match = match


def _with_each_scheme(caller: SyntheticCaller) -> Outcome:
    """Try a bare token with each scheme before it, and take the spelling that is in use."""
    token, request = caller.typed_value, caller.request
    bare = len(token.split()) == 1
    outcomes, rejected = list[Outcome](), None
    for header in [token, *(f"{scheme} {token}" for scheme in SCHEMES if bare)]:
        request.META["HTTP_AUTHORIZATION"] = header
        vars(request).pop("headers", None)  # a cached property, which DRF reads
        outcome = _through_entry_points(caller)
        if caller.has_token or (caller.turned_away and not outcomes):
            return outcome
        if caller.turned_away:
            rejected = outcome, caller.turned_away
        else:
            outcomes.append(outcome)
    # A bare value that the view rejects as a token may be meant for a key, such as a header's.
    keys = {key for each in outcomes for one in each.applied for key in one.policy.keys}
    is_for_key = any(key.spec.takes_typed_value and key != _AUTHORIZATION for key in keys)
    if rejected and not is_for_key:
        outcome, caller.turned_away = rejected
        return outcome
    caller.turned_away = 0
    return max(outcomes, key=lambda o: (bool(o.refusal), sum(s.reading.used for s in o.statuses)))


def _through_entry_points(caller: SyntheticCaller) -> Outcome:
    """Take the request through the middleware, and then the view's decorators and throttles."""
    runtime, request, user = current_runtime(), caller.request, caller.given_user
    caller.subjects = {}
    router = runtime.loader.load().router
    match = request.resolver_match
    view = inventory.throttles_on(match.func)[0] if match else None
    if view:
        caller.turned_away = _authenticate(view, request, user)
        user = request.user if caller.has_token else user
    early = copy.copy(caller)
    early.early = bool(match and handover_to(match.func))
    first = preview(runtime, early, urls.bindings_at(router, request.path_info), NO_OUTCOME)
    if not match or caller.turned_away:
        return first
    if view or first.planned.deferred:
        request.user = user or anonymous()  # the view has loaded it by then
    given: dict[Binding, list[str]] = {}
    caller.subjects = given
    later = inventory.bindings_at(match.func, request.method, request, given)
    return preview(runtime, caller, [*first.planned.deferred, *later], first)


def _authenticate(view: Any, request: Any, user: Any) -> int:
    """Let a DRF view read the request's token. Gives the status with which it refuses, or 0."""
    from rest_framework.authentication import BasicAuthentication, SessionAuthentication
    from rest_framework.exceptions import APIException
    from rest_framework.permissions import IsAuthenticated
    from rest_framework.request import Request

    status = 401 if view.get_authenticate_header(Request(request)) else 403
    if not request.META["HTTP_AUTHORIZATION"]:
        return status if not user and IsAuthenticated in view.permission_classes else 0
    for authenticator in view.get_authenticators():
        if isinstance(authenticator, BasicAuthentication | SessionAuthentication):
            continue  # they take no token, and trying a password would count as a login
        try:
            if found := authenticator.authenticate(Request(request)):
                request.user, request.auth = found
                return 0
        except APIException:
            return status
    return 0


def _reason(outcome: Outcome, down: bool, typed: Mapping[str, str]) -> str:
    refusal = outcome.refusal
    if not refusal and down:
        return _(
            "The store is down, so what this client has spent is not known. "
            "This request would be allowed meanwhile."
        )
    if not refusal:
        return _("This request would be allowed.")
    name, wait = str(refusal.decision.policy), refusal.decision.retry_after
    if refusal.kind == "invalid":
        return _("The callable that gives the cost under “%s” fails, so this gets a 400.") % name
    if refusal.kind == "unavailable" and not refusal.applied:
        return _("The store is down, so the policy “%s” answers this request with a 503.") % name
    if refusal.kind == "unavailable" and refusal.applied and refusal.applied.failed:
        return _("The callable that gives the rates of “%s” fails, so this gets a 503.") % name
    if refusal.kind == "unavailable":
        return _("The callable that gives the cost under “%s” fails, so this gets a 503.") % name
    if rule := refusal.rule:
        block = DenialReason(refusal.subject, rule.policy, rule.expires, rule)
        sentence = _("This request would be blocked %s.") % block.words(typed)
        return f"{sentence} {block.note()}".strip()
    ends = None if wait is None else refusal.over[0].now + round(wait * 1000)
    return _("This request would be denied %s.") % DenialReason(refusal.subject, name, ends).words()


def _notes(caller: SyntheticCaller, asked: str, outcome: Outcome) -> Iterator[str]:
    """Sentences on how the answer may differ from what the operator meant to ask."""
    request = caller.request
    if request.path_info != asked:
        paths = {"asked": asked, "found": request.path_info}
        yield _("No view has the path %(asked)s, so this is about %(found)s.") % paths
    elif not request.resolver_match:
        yield _("No view has the path %s, so it would get a 404.") % asked
    keys = {key for one in outcome.applied for key in one.policy.keys}
    if caller.has_token:
        yield _("The token is that of %s.") % request.user
    elif (
        caller.typed_value
        and not caller.turned_away
        and not any(key.spec.takes_typed_value for key in keys)
    ):
        yield _("The value is no token of this view, and no policy here counts by such a value.")
    for one in outcome.applied:
        if one.missing and one.policy.keys != (Key("user"),):
            yield _("The key of “%s” has no value, so it counts by address.") % one.policy.name
        if one.refused_as in ("invalid", "unavailable"):
            yield _("This request has no body and no headers, from which a cost may be read.")
        has_window = any(limit.is_window for limit in one.limits)
        if has_window and not one.soft and (ban := ban_words(one.policy)):
            yield ban
    for violation in outcome.violations:
        if not violation.refuses:
            yield _("It is over “%s”, which lets it through.") % violation.decision.policy


def _lines(outcome: Outcome, down: bool) -> list[PolicyLine]:
    lines: dict[object, PolicyLine] = {}
    for one in outcome.applied:
        limits = [
            LimitLine(
                in_words(status.charge.limit, one.policy),
                status.capacity,
                status.reading.remaining,
                None if status.wait >= NEVER else status.wait / 1000,
            )
            for status in as_shown(outcome.statuses)
            if one.owns(status.charge)
        ]
        if down:  # the fallback knows only a part of what was spent
            limits = [
                LimitLine(in_words(x, one.policy), x.capacity, None, None)
                for x in one.limits
                if x.is_rate or x.slots
            ]
        line = PolicyLine(one.policy.name, one.subject, one.policy.dry_run, one.rule, limits)
        lines.setdefault((one.policy, one.subject), line)
    return list(lines.values())
