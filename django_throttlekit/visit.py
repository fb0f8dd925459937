"""What one request has met so far. The entry points share it."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from django_throttlekit.core.decision import Decision
from django_throttlekit.core.types import Charge, Reading

if TYPE_CHECKING:
    from django_throttlekit.leases import Hold
    from django_throttlekit.policies.addresses import Client
    from django_throttlekit.policies.policy import Use

Standing = tuple[Charge, Reading, int]  # a counter's reading, and the store's time then


class Refusal(NamedTuple):
    status: int
    decision: Decision
    violated: list[str]  # the limits' labels
    reported: Charge | None = None  # the one that the decision describes


class Visit:
    # Defaults live on the class, so that a request pays only for what it uses.
    client: "Client | None" = None  # if not the one that the request's headers give
    decision: Decision | None = None
    refusal: Refusal | None = None
    flagged: Decision | None = None  # a denial that `block=False` let through
    charged: tuple[Standing, ...] = ()  # every counter met
    standings: tuple[Standing, ...] = ()  # the same, as people see them
    holds: "tuple[Hold, ...]" = ()
    before_drf: Any = None  # the DRF view's class, while it has yet to authenticate
    handed: "tuple[Use, ...]" = ()  # what must wait until it has
    throttled: tuple[type, ...] = ()  # throttle classes that another has decided for
    raised: Exception | None = None
    login_failed = False

    def __init__(self, request: Any = None, ends: bool = False) -> None:
        """`ends` says that an entry point will see the response, and so can give slots back."""
        self.plain = self.request = request  # `request` becomes DRF's, inside its view
        self.ends = ends


# For Django's `user_login_failed`, which does not always say which request failed.
watching_login: ContextVar[Visit | None] = ContextVar("throttlekit_login", default=None)
