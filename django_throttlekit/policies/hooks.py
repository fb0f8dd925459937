"""The project's own callables: keys, rates, costs, tiers and the like."""

import inspect
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from asgiref.sync import async_to_sync, iscoroutinefunction
from django.utils.module_loading import import_string

from django_throttlekit.core import clock
from django_throttlekit.errors import ConfigError, log_seldom

T = TypeVar("T")
_MAX_FAILURES = 1000  # code may name a policy after each customer


class HookFailed(Exception):
    """A callable raised, or gave something unusable. It has been logged."""


class NeedsUser(BaseException):
    """Something asked for the user before the view had authenticated.

    This is a BaseException so that `except Exception` in a project's callable lets it through.
    """


class Failure(NamedTuple):
    """The last time that a callable failed for a policy, for the admin to show."""

    time: int
    # The class of an exception that the callable raised. Its text is not kept: it may hold a key.
    raised: str
    unusable: str  # why the callable's answer was refused, if it gave one


def is_hook(value: object) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", value.strip()))
    return callable(value)


class Hook:
    """A callable, or the dotted path of one, that takes (value) or (group, value)."""

    def __init__(self, target: object, where: str) -> None:
        self.target, self.where = target, where
        self.failures: dict[str, Failure] = {}  # by policy, since they all share TIER

    @cached_property
    def function(self) -> Callable[..., Any]:
        # Not imported sooner, because a decorator may name something below it in its own module.
        try:
            found: object = (
                import_string(self.target.strip()) if isinstance(self.target, str) else self.target
            )
        except ImportError as error:
            reason = f"It cannot be imported ({error}). Give the dotted path of a function."
            raise ConfigError("E006", self.where, self.target, reason) from error
        if not callable(found):
            raise ConfigError("E006", self.where, self.target, "Name a function.")
        return found

    @cached_property
    def is_async(self) -> bool:
        return iscoroutinefunction(self.function)

    def takes(self, count: int) -> bool:
        function = self.function
        try:
            inspect.signature(function).bind(*[None] * count)
        except TypeError:
            return False
        except ValueError:  # some built-in callables have no signature
            return count == 1
        return True

    @cached_property
    def _takes_group(self) -> bool:
        if not (self.takes(1) or self.takes(2)):
            reason = "It must take one argument, or (group, request)."
            raise ConfigError("E006", self.where, self.target, reason)
        return not self.takes(1)

    def check(self) -> object:
        """Import the callable now. Raises ConfigError if it takes the wrong arguments."""
        return self._takes_group

    def call(self, *arguments: object) -> Any:
        return (async_to_sync(self.function) if self.is_async else self.function)(*arguments)

    def ask(self, group: str, value: object, read: Callable[[Any], T], early: bool = False) -> T:
        """Call the function with `value`, and pass its answer through `read`. Raises HookFailed.

        `early` says that `value` is a request whose view has yet to authenticate.
        """
        arguments = (group, value) if self._takes_group else (value,)
        has_answered = False
        try:
            answer = self.call(*arguments)
            has_answered = True
            return read(answer)
        except Exception as error:  # the project's bug, or odd input; neither may cause a 500
            if early and isinstance(error, AttributeError) and error.obj is value:
                raise NeedsUser from None  # it wants what authentication adds, such as `auth`
            if len(self.failures) >= _MAX_FAILURES:
                self.failures.clear()
            unusable = str(error) if has_answered else ""
            self.failures[group] = Failure(clock.now(), type(error).__name__, unusable)
            log_seldom(self.where, "%s failed.", self.where, trace=True)
            raise HookFailed(f"{self.where} failed: {error!r}") from error
