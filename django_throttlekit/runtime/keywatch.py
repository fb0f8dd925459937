"""Warns of a key that never has a value, since its policy then counts by address unnoticed."""

from collections.abc import Mapping

from django_throttlekit.errors import logger
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.policy import Policy

FIRST_REQUESTS = 20
_MAX_POLICIES = 1000
_CREDENTIALS = ("HTTP_AUTHORIZATION", "HTTP_X_API_KEY", "HTTP_API_KEY", "HTTP_X_AUTH_TOKEN")


class KeyWatch:
    def __init__(self) -> None:
        self.settled: set[str] = set()  # the policies whose key has arrived, or has been reported
        self._misses: dict[str, int] = {}

    def see(self, policy: Policy, missing: bool, meta: Mapping[str, object]) -> None:
        """Note whether the policy's key was missing from a request, whose META is `meta`."""
        if not missing:
            if len(self.settled) < _MAX_POLICIES:
                self.settled.add(policy.name)
            return
        keys = [key for key in policy.keys if key.spec.if_missing]
        if not any(name in meta for name in _CREDENTIALS) and Key("user") in keys:
            return  # an anonymous visitor is no sign of a mistake
        if policy.name not in self._misses and len(self._misses) >= _MAX_POLICIES:
            return
        misses = self._misses[policy.name] = self._misses.get(policy.name, 0) + 1
        if misses == FIRST_REQUESTS:
            self.settled.add(policy.name)
            logger.warning(
                "The key of the policy %r (%s) had no value in its first %d requests, so they "
                "were counted by address. %s",
                policy.name,
                ", ".join(map(str, policy.keys)),
                misses,
                " ".join(dict.fromkeys(key.spec.if_missing for key in keys)),
            )
