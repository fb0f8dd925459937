"""Throttle classes for Django REST framework."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

from django.utils.functional import classproperty
from rest_framework import throttling
from rest_framework.request import Request
from rest_framework.settings import api_settings

from django_throttlekit.core.rates import DAY, MONTH, longest, parse_rates
from django_throttlekit.errors import ConfigError
from django_throttlekit.policies import sharing, subjects
from django_throttlekit.policies.addresses import Addressing, ClientAddress
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.policy import Policy, in_code
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.web import restframework
from django_throttlekit.web.headers import retry_after

if TYPE_CHECKING:  # DRF imports throttle classes while it defines APIView
    from rest_framework.views import APIView

__all__ = [
    "AnonRateThrottle",
    "PolicyThrottle",
    "ScopedRateThrottle",
    "SimpleRateThrottle",
    "UserRateThrottle",
]


_Subjects = dict[Binding, list[str]]
_DECIDED = "_throttlekit_decided"  # on a view: the throttle classes that another has decided for


class Throttle(throttling.BaseThrottle):
    """The base of our throttles. A view's first decides for all, so all are charged or none."""

    _wait: int | None = None

    def declared(self, view: "APIView") -> Sequence[Binding]:
        """What this throttle applies to a view, as far as can be told with no request."""
        raise NotImplementedError

    def bindings(self, request: Request, view: "APIView", given: _Subjects) -> Sequence[Binding]:
        """What applies to a request. A throttle that finds its own subject adds it to `given`."""
        return self.declared(view)

    def allow_request(self, request: Request, view: "APIView") -> bool:
        decided = getattr(view, _DECIDED, ())
        if type(self) in decided:
            return True
        together: list[Throttle] = [self]
        if _may_have_others(view):
            others = [t for t in view.get_throttles() if _is_stock(t) and type(t) not in decided]
            setattr(view, _DECIDED, (*decided, *map(type, others)))
            together = others if type(self) in map(type, others) else [self, *others]
        given: _Subjects = {}
        bindings = [each for one in together for each in one.bindings(request, view, given)]
        # DRF's NUM_PROXIES says who the client is to the classes that stand in for DRF's own.
        client = _client(request) if given and api_settings.NUM_PROXIES is not None else None
        refusal = restframework.apply(request, view, bindings, client, given)
        if refusal:
            self._wait = retry_after(refusal.decision.retry_after)
        return refusal is None or self.throttle_failure()

    def throttle_failure(self) -> bool:
        return False

    def wait(self) -> float | None:
        return self._wait

    def get_ident(self, request: Request) -> str:
        return _client(request).subject.removeprefix("ip:")


class PolicyThrottle(Throttle):
    """Applies the policy that the view's `throttle_scope` names, and any from the middleware."""

    policies: ClassVar[tuple[Binding, ...]] = ()

    @classmethod
    def using(cls, *policies: Policy | str) -> type["PolicyThrottle"]:
        """A throttle class that applies these policies, whatever the view's scope."""
        bindings = sharing.bindings_for(policies, "PolicyThrottle.using")
        return type(cls.__name__, (cls,), {"policies": bindings})

    def declared(self, view: "APIView") -> Sequence[Binding]:
        scope = getattr(view, "throttle_scope", None)
        return self.policies or (_named(scope) if scope else ())


class SimpleRateThrottle(Throttle, throttling.SimpleRateThrottle):
    """DRF's class of this name, with our counting. Subclass it as you would DRF's."""

    # DRF reads them once, at import.
    THROTTLE_RATES: Any = classproperty(lambda cls: api_settings.DEFAULT_THROTTLE_RATES)
    rate: Any
    scope_attr: str

    def __init__(self) -> None:
        """Unlike DRF's, this reads no rate: that is parsed once, and not for each request."""

    def __getattr__(self, name: str) -> Any:
        """What DRF's constructor sets, for subclasses that read it."""
        if name == "rate":
            return self.get_rate()
        if name in ("num_requests", "duration"):
            return self.parse_rate(self.rate)[name == "duration"]
        raise AttributeError(name)

    def parse_rate(self, rate: str | None) -> tuple[int | None, int | None]:
        if rate is None:
            return None, None
        quota, window = parse_rates(rate)[0]
        return quota, (30 * DAY if window == MONTH else longest(window)) // 1000

    def declared(self, view: "APIView") -> Sequence[Binding]:
        rate: Any
        if isinstance(self, throttling.ScopedRateThrottle):
            self.scope = getattr(view, self.scope_attr, None)
            rate = self.get_rate() if self.scope else None
        else:
            rate = self.rate or self.get_rate()
        if rate and type(self).parse_rate is not SimpleRateThrottle.parse_rate:
            rate = self.parse_rate(rate)
        elif vars(self).keys() & {"num_requests", "duration"}:  # a subclass has set them
            quota, seconds = self.parse_rate(rate)
            numbers = vars(self).get("num_requests", quota), vars(self).get("duration", seconds)
            rate = rate if numbers == (quota, seconds) else numbers
        if rate is None or rate == (None, None):
            return ()
        name = self.scope or f"{type(self).__module__}.{type(self).__name__}"
        return (Binding(_policy(name, rate)),)

    def bindings(self, request: Request, view: "APIView", given: _Subjects) -> Sequence[Binding]:
        bindings = self.declared(view)
        key = self.get_cache_key(request, view) if bindings else None
        if key is None:
            return ()
        if "num_requests" in vars(self):  # `get_cache_key` may have set it
            bindings = self.declared(view)
        # The usual keys are recognised, so that the audit and overrides can name the subject.
        client, user = _client(request), request.user
        if key == self._key(client.subject.removeprefix("ip:")):
            subject: str | None = client.subject
        elif subjects.of_user(user) and key == self._key(user.pk):
            subject = subjects.of_user(user)
        else:
            subject = subjects.opaque(str(key))
        given.setdefault(bindings[0], []).append(subject or client.subject)
        return bindings

    def _key(self, ident: object) -> str:
        return self.cache_format % {"scope": self.scope, "ident": ident}


class AnonRateThrottle(SimpleRateThrottle, throttling.AnonRateThrottle):
    pass


class UserRateThrottle(SimpleRateThrottle, throttling.UserRateThrottle):
    pass


class ScopedRateThrottle(SimpleRateThrottle, throttling.ScopedRateThrottle):
    pass


def _is_stock(throttle: object) -> TypeGuard[Throttle]:
    """Whether this is our throttle, with no method overridden that makes the decision."""
    cls = type(throttle)
    return (
        issubclass(cls, Throttle)
        and cls.allow_request is Throttle.allow_request
        and cls.throttle_failure is Throttle.throttle_failure
    )


def _may_have_others(view: object) -> bool:
    cls: type = type(view)
    return len(getattr(view, "throttle_classes", ())) > 1 or _chooses_throttles(cls)


@lru_cache(4096)
def _chooses_throttles(cls: type) -> bool:
    return any("get_throttles" in vars(base) for base in cls.__mro__ if base.__name__ != "APIView")


@lru_cache(1024)
def _named(scope: str) -> tuple[Binding]:
    return (Binding(scope),)


@lru_cache(1024)
def _policy(scope: str, rate: Any) -> Policy:
    where = f"DEFAULT_THROTTLE_RATES[{scope!r}]"
    policy = Policy.build(scope, {"rate": rate, "key": "user"}, where, hidden="." in scope)
    if policy.hooks:
        raise ConfigError("E004", where, rate, 'Give a rate, such as "100/min".')
    in_code.add(policy.name, policy)
    return policy


@lru_cache(8)
def _behind(proxies: int, addressing: Addressing) -> Addressing:
    return replace(addressing, proxies=proxies, header="HTTP_X_FORWARDED_FOR")


def _client(request: Request) -> ClientAddress:
    addressing, proxies = current_runtime().addressing, api_settings.NUM_PROXIES
    return (addressing if proxies is None else _behind(proxies, addressing)).client(request.META)
