"""Whom a policy counts a user as, if its key is a callable: their organisation, for example."""

from collections.abc import Callable

from django_throttlekit.engine.caller import Identity, T
from django_throttlekit.policies.addresses import NOBODY
from django_throttlekit.policies.hooks import Hook, HookFailed
from django_throttlekit.policies.policy import Policy
from django_throttlekit.runtime import Runtime
from django_throttlekit.support.synthetic_request import request_for
from django_throttlekit.web.callers import RequestCaller


class _OnlyUser(RequestCaller):
    def ask(self, hook: Hook, policy: Policy, read: Callable[[object], T]) -> T:
        arguments = (self.request,) if hook.takes(1) else (policy.name, self.request)
        try:
            return read(hook.call(*arguments))
        except Exception as error:  # it needs more of a request than its user, which is no fault
            raise HookFailed from error


def has_callable_key(policy: Policy) -> bool:
    return any(key.hook for key in policy.keys)


def counted_as(runtime: Runtime, policy: Policy, user: object) -> Identity | None:
    """None if the user alone does not tell."""
    caller = _OnlyUser(runtime.addressing, request_for("GET", "/", "", user), client=NOBODY)
    who = caller.identify(policy)
    return None if who.missing else who
