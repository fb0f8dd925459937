"""A request's state: the decisions so far. Entry points share it; the outermost closes it."""

from contextvars import ContextVar
from typing import Literal

from django.contrib.auth.signals import user_login_failed
from django.dispatch import receiver
from django.http import HttpRequest
from django.http.response import HttpResponseBase

from django_throttlekit.compat.restframework import plain_request
from django_throttlekit.core.decision import UNLIMITED, Decision
from django_throttlekit.engine.judge import shown
from django_throttlekit.engine.outcome import NO_OUTCOME, Outcome, RateLimited, Violation
from django_throttlekit.engine.reservation import Costs, Reservation, needs_settling
from django_throttlekit.policies.binding import Binding
from django_throttlekit.runtime.process import Runtime

ATTRIBUTE = "_throttlekit"


class RequestState:
    # The defaults live on the class, so that a request pays only for what it uses.
    outcome = NO_OUTCOME  # the latest, which includes the earlier ones
    refusal: Violation | None = None
    refusal_response: HttpResponseBase | None = None  # what a refusal was answered with
    reservations: tuple[Reservation, ...] = ()
    unreserved: tuple[Outcome, ...] = ()  # the outcomes whose charges needed no reservation
    # The bindings that wait for the view to authenticate. With (), only blocks on the user do.
    deferred: tuple[Binding, ...] | None = None
    stage: Literal["", "checks", "operation"] = ""  # under ninja: what it is running
    applied_early: tuple[Binding, ...] = ()  # what a decorator will find applied already
    settled: Costs = {}  # the true costs that are known by now
    settled_policies: tuple[str, ...] = ()  # those that `limiter.settle` was called for
    raised: Exception | None = None
    throttled = False  # a framework's throttle has refused it, ours or another
    login_failed = False
    judged = False  # whether its refunds have been decided
    closed = False

    def __init__(self, runtime: Runtime, request: HttpRequest) -> None:
        self.runtime, self.request = runtime, request

    def add(self, outcome: Outcome) -> None:
        """Take in an entry point's outcome, and show it to the view."""
        self.outcome = outcome
        if outcome.refusal:
            self.refusal = outcome.refusal
        elif needs_settling(outcome.planned.charges):
            self.reservations += (Reservation(self.runtime, outcome, in_request=True),)
            _holding.set(self)
        else:
            self.unreserved += (outcome,)
        if outcome.planned.deferred:
            self.deferred = (*(self.deferred or ()), *outcome.planned.deferred)
        decision = (self.refusal or outcome).decision
        publish(self.request, decision, bool(self.refusal) or outcome.flagged is not None)

    def add_raised(self, error: RateLimited) -> Violation:
        """Take in a refusal that the view met by itself, through `limiter.reserve`."""
        own, theirs = self.outcome, error.outcome
        assert theirs.refusal
        self.refusal, self.raised = theirs.refusal, None
        applied, statuses = [*own.applied, *theirs.applied], [*own.statuses, *theirs.statuses]
        self.outcome = own._replace(applied=applied, statuses=statuses, shown=shown(statuses))
        return theirs.refusal

    def reserve_all(self) -> None:
        """Make reservations of the charges that needed none, so that they can be changed too."""
        unreserved, self.unreserved = self.unreserved, ()
        self.reservations += tuple(Reservation(self.runtime, each) for each in unreserved)

    def take_deferred(self) -> tuple[Binding, ...]:
        deferred, self.deferred = self.deferred, None
        return deferred or ()


def enter(runtime: Runtime, request: HttpRequest) -> tuple[RequestState, bool]:
    """The request's state, and whether the caller opened it and so must close it."""
    known = request.__dict__
    state: RequestState | None = known.get(ATTRIBUTE)
    if state and not state.closed:
        return state, False
    # A request object that is sent again is counted again.
    state = known[ATTRIBUTE] = RequestState(runtime, request)
    return state, True


def state_of(request: HttpRequest) -> RequestState | None:
    return vars(plain_request(request)).get(ATTRIBUTE)


def open_state(request: HttpRequest) -> RequestState | None:
    """The request's state, unless it has none or that is closed."""
    state = vars(plain_request(request)).get(ATTRIBUTE)
    return state if state and not state.closed else None


def publish(request: HttpRequest, decision: Decision, limited: bool) -> None:
    known = request.__dict__
    known["ratelimit"], known["limited"] = decision, limited


def decision_for(request: HttpRequest) -> Decision:
    """`request.ratelimit`, in a form that a type checker accepts."""
    return getattr(request, "ratelimit", UNLIMITED)


# Django's signal does not say which request failed if the view gave `authenticate()` none.
_holding: ContextVar[RequestState | None] = ContextVar("throttlekit_state", default=None)


@receiver(user_login_failed)
def _on_login_failed(request: HttpRequest | None = None, **kwargs: object) -> None:
    if state := (state_of(request) if isinstance(request, HttpRequest) else None) or _holding.get():
        state.login_failed = True
