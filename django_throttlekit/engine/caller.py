"""What the engine may ask about who is calling. Each entry point has an adapter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import TypeVar

from django_throttlekit.core.records import Record
from django_throttlekit.policies import subjects
from django_throttlekit.policies.addresses import NOBODY, Addressing, ClientAddress
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.hooks import Hook, HookFailed
from django_throttlekit.policies.keys import Key
from django_throttlekit.policies.policy import Policy

T = TypeVar("T")


@dataclass(slots=True)
class Identity(Record):
    """Who a caller is, by one policy's key."""

    subject: str
    values: Sequence[object]  # of each part of the key
    missing: bool = False  # a part had no value, so the address was used for it


class Caller:
    request: object = None  # what the project's callables and signal receivers are given
    method: str | None = None  # with None, every policy applies, whatever its `method`
    client: ClientAddress = NOBODY
    settles = False  # whether the entry point sees the work end, and so can hold slots
    early = False  # whether its view has yet to authenticate
    reserves = False  # it will settle a true cost, so even a cost of nothing needs room
    waiting = False  # the caller will retry, so a refusal is not audited and starts no penalty
    # What the entry point knows already, in place of a policy's own way to find it:
    cost: int | None = None
    tier: str | None = None
    subjects: Mapping[Binding, Sequence[str]] = {}  # a binding is applied once for each

    def __init__(self, addressing: Addressing) -> None:
        self.addressing = addressing

    @property
    def can_load_user(self) -> bool:
        """Whether `user` is safe to call for a policy that does not count by user."""
        return False

    def value(self, key: Key) -> object:
        """The value of a key that is not a callable. None if it is missing."""
        return self.client.address if key.kind == "ip" else None

    def ask(self, hook: Hook, policy: Policy, read: Callable[[object], T]) -> T:
        """Ask a project's callable about this caller, and `read` its answer. Raises HookFailed."""
        return hook.ask(policy.name, self.request, read)

    def user(self) -> str | None:
        """The signed-in user's subject. Finding it may query the database."""
        return None

    def loaded_user(self) -> str | None:
        """The signed-in user's subject, if that is known with no query."""
        return None

    def session_user(self) -> str | None:
        """The session's user, found without adding `Vary: Cookie`. It may query the database."""
        return self.loaded_user()

    def route(self) -> str:
        """The URL pattern that is called, for the audit."""
        return ""

    def waited(self) -> int | None:
        """The milliseconds that the request waited for this worker. None if that is not known."""
        return None

    def is_embedded(self) -> bool:
        """Whether a browser says that a page made this request, and not the person using it."""
        return False

    def signal_arguments(self, subject: str) -> dict[str, object]:
        """What `limit_reached` tells about this caller, beyond its usual arguments."""
        return {}

    def is_undoing(self) -> bool:
        """Whether this asks for one of the pages that undo a policy or an override."""
        return False

    def may_undo(self) -> bool:
        """Whether the user may use the page that `is_undoing` found. It may query the database."""
        return False

    def identify(self, policy: Policy) -> Identity:
        if policy.by_address:
            return Identity(self.client.subject, (self.client.address,))
        found = [self._part(key, policy) for key in policy.keys]
        subject = subjects.join(part or self.client.subject for _, part in found)
        return Identity(subject, [value for value, _ in found], not all(p for _, p in found))

    def _part(self, key: Key, policy: Policy) -> tuple[object, str | None]:
        if not key.hook:
            value = self.value(key)
            return value, key.subject_of(value, self.addressing)
        try:
            return self.ask(key.hook, policy, lambda answer: (answer, self._of_answer(answer)))
        except HookFailed:
            return None, None

    def _of_answer(self, answer: object) -> str | None:
        if not isinstance(answer, list | tuple):
            return subjects.of_value(answer, self.addressing)
        parts = [subjects.of_value(part, self.addressing) for part in answer]
        return subjects.join(part or self.client.subject for part in parts) if parts else None


class ValueCaller(Caller):
    """Code outside a view, which passes the key's value, or a list for a key of several parts."""

    def __init__(self, addressing: Addressing, value: object) -> None:
        self.addressing, self._value = addressing, value
        self._parts = value if isinstance(value, list | tuple) and value else [value]
        for part in self._parts:
            if isinstance(part, IPv4Address | IPv6Address):
                self.client = addressing.at(part)  # for EXEMPT, overrides and the audit

    def user(self) -> str | None:
        users = (subjects.of_user(part) for part in self._parts)
        return next(filter(None, users), None)

    def identify(self, policy: Policy) -> Identity:
        values = self._parts if len(policy.keys) > 1 else [self._value]
        return Identity(self._subject(policy.keys, self._value), values)

    def _subject(self, keys: Sequence[Key], value: object) -> str:
        if isinstance(value, list | tuple) and value:
            return subjects.join(
                self._subject(keys[i:] or keys[-1:], v) for i, v in enumerate(value)
            )
        if subject := keys[0].subject_of(value, self.addressing):
            return subject
        raise ValueError(f"{value!r} stands for nobody. Pass the request, to count by its address.")
