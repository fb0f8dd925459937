"""Every policy that the project declares, and where it applies."""

from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured

from django_throttlekit.compat.restframework import drf_class
from django_throttlekit.errors import ConfigError
from django_throttlekit.policies import policy as policies
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Snapshot
from django_throttlekit.web.stacks import bindings_on
from django_throttlekit.web.urls import routes

if TYPE_CHECKING:  # DRF is optional
    from django_throttlekit.drf import Throttle


def throttles_on(view: object) -> tuple[Any, list["Throttle"]]:
    """A DRF view's instance, and the throttles of ours that it declares."""
    if not (cls := drf_class(view)):
        return None, []
    from django_throttlekit.drf import Throttle

    instance: Any = object.__new__(cls)
    vars(instance).update(getattr(view, "initkwargs", {}))
    ours = [t for t in instance.throttle_classes if isinstance(t, type) and issubclass(t, Throttle)]
    return instance, [throttle() for throttle in ours]


def bindings_at(
    view: object,
    method: str | None = None,
    request: Any = None,
    subjects: dict[Binding, list[str]] | None = None,
) -> list[Binding]:
    """What a view's decorators and throttles apply, to one HTTP method or to any.

    Given a request, throttles that find their own subjects add them to `subjects`.
    """
    bindings, (instance, throttles) = list(bindings_on(view, method)), throttles_on(view)
    for throttle in throttles:
        try:
            bindings += (
                throttle.declared(instance)
                if subjects is None
                else throttle.bindings(request, instance, subjects)
            )
        except ConfigError:
            raise
        except (ImproperlyConfigured, AttributeError):
            continue  # its scope or rate depends on the request
    return bindings


def in_code() -> list[Policy]:
    """The policies of decorators, throttles and `Policy(...)`, as the code declares them."""
    for route in routes():
        bindings_at(route.view)
    return policies.in_code.all()


def in_force(snapshot: Snapshot) -> list[Policy]:
    """Every policy that is switched on, with its stored changes."""
    declared = [snapshot.policy(policy) for policy in in_code()]
    found = {repr(policy): policy for policy in [*snapshot.named.values(), *declared] if policy}
    return sorted(found.values(), key=lambda policy: policy.name)
