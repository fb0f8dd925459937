"""The project's own callables: keys, rates, costs, tiers and the like."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar

from asgiref.sync import async_to_sync, iscoroutinefunction
from django.utils.functional import SimpleLazyObject
from django.utils.module_loading import import_string

from django_throttlekit.errors import ConfigError, log_seldom

T = TypeVar("T")


class NeedsUser(BaseException):
    """Something asked for the user before DRF had authenticated. No `except Exception` hides it."""


def _too_early() -> NoReturn:
    raise NeedsUser


NOT_YET: Any = SimpleLazyObject(_too_early)  # stands in for `request.user` until then


@contextmanager
def swapped(request: Any, name: str, value: object) -> Iterator[None]:
    known = vars(request)
    before = {name: known[name]} if name in known else {}
    known[name] = value
    try:
        yield
    finally:
        del known[name]
        known.update(before)


def _run_async(function: Callable[..., Any], *args: Any) -> Any:
    request = args[-1]
    if vars(request).get("user") is not NOT_YET and "_request" not in vars(request):
        return async_to_sync(function)(*args)

    async def auser() -> Any:  # Django's own knows only of the session, and not of DRF
        return request.user

    with swapped(request, "auser", auser):
        return async_to_sync(function)(*args)


def is_hook(value: object) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", value.strip()))
    return callable(value)


class Hook:
    """A callable, or the dotted path of one, that takes (value) or (group, value)."""

    def __init__(self, target: Any, where: str) -> None:
        self.target, self.where = target, where

    @cached_property
    def function(self) -> Callable[..., Any]:
        # Not imported sooner, because a decorator may name something below it in its own module.
        try:
            found = (
                import_string(self.target.strip()) if isinstance(self.target, str) else self.target
            )
        except ImportError as error:
            reason = f"It cannot be imported ({error}). Give the dotted path of a function."
            raise ConfigError("E006", self.where, self.target, reason) from error
        if not callable(found):
            raise ConfigError("E006", self.where, self.target, "Name a function.")
        return found  # type: ignore[no-any-return]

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
    def call(self) -> Callable[[str, Any], Any]:
        function = self.function
        if iscoroutinefunction(function):
            function = partial(_run_async, function)
        if self.takes(1):
            return lambda group, value: function(value)
        if self.takes(2):
            return function
        reason = "It must take one argument, or (group, request)."
        raise ConfigError("E006", self.where, self.target, reason)

    def check(self) -> object:
        """Import it now, and see that it takes the right arguments."""
        return self.call

    def ask(self, group: str, value: Any, read: Callable[[Any], T], fallback: T) -> T:
        """`read` the callable's answer. If either fails, log it and go on with `fallback`."""
        call = self.call
        try:
            return read(call(group, value))
        except Exception as error:  # the project's bug, or odd input; neither may cause a 500
            lacks = isinstance(error, AttributeError) and error.obj is value
            if lacks and vars(value).get("user") is NOT_YET:
                raise NeedsUser from None  # it wants what only DRF's request has, such as `auth`
            log_seldom(self.where, "%s failed, so it was passed over.", self.where, trace=True)
            return fallback
