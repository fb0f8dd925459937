"""The project's own callables: keys, rates, costs, tiers and the like."""

import inspect
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from asgiref.sync import async_to_sync, iscoroutinefunction
from django.utils.module_loading import import_string

from django_throttlekit.errors import ConfigError, log_seldom

T = TypeVar("T")


class HookFailed(Exception):
    """A callable raised, or gave something unusable. It has been logged."""


class NeedsUser(BaseException):
    """Something asked for the user before the view had authenticated.

    This is a BaseException so that `except Exception` in a project's callable lets it through.
    """


def is_hook(value: object) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", value.strip()))
    return callable(value)


class Hook:
    """A callable, or the dotted path of one, that takes (value) or (group, value)."""

    def __init__(self, target: object, where: str) -> None:
        self.target, self.where = target, where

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
        try:
            return read(self.call(*arguments))
        except Exception as error:  # the project's bug, or odd input; neither may cause a 500
            if early and isinstance(error, AttributeError) and error.obj is value:
                raise NeedsUser from None  # it wants what authentication adds, such as `auth`
            log_seldom(self.where, "%s failed.", self.where, trace=True)
            raise HookFailed(f"{self.where} failed: {error!r}") from error
