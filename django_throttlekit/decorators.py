"""`@ratelimit`, for function views, view classes and `method_decorator`."""

import inspect
import re
import sys
import weakref
from collections.abc import AsyncIterator, Callable
from functools import partial, wraps
from types import EllipsisType, MethodType
from typing import Any, TypeVar, Unpack, cast

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.http import HttpRequest

from django_throttlekit.compat import ninja
from django_throttlekit.compat.decorators import is_trial, serving_request
from django_throttlekit.errors import ConfigError
from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.options import ALL, NOT_ON_DECORATORS, UNSAFE, read_options
from django_throttlekit.policies.policy import Policy, with_rate
from django_throttlekit.policies.typing import Options, RateOption
from django_throttlekit.runtime.lifetime import aready_runtime, ready_runtime
from django_throttlekit.web import lifecycle
from django_throttlekit.web.frameworks import handover_to, install_ninja
from django_throttlekit.web.stacks import (
    ON_CLASSES,
    STACK,
    Binder,
    Stack,
    dotted_path,
    outermost_stack,
    stack_of,
)
from django_throttlekit.web.state import ATTRIBUTE, state_of

View = TypeVar("View", bound=Callable[..., object])

# What a decorator may change in a named policy. Any other option would give a counter two limits.
_MAY_CHANGE = ("cost", "key", "method")
# What is applied to a view, whether the view is async, and the way to defer policies to it.
_Terms = tuple[tuple[Binding, ...], bool, lifecycle.Handover | None]


class ratelimit(Binder):
    """Limit a view. Takes a rate and any policy option, or `policy`: a name or a `Policy`.

    `group` names the policy, so that views can share a counter. With `block=False` the view runs
    when over the limit, and reads `request.limited`.
    """

    ALL, UNSAFE = ALL, UNSAFE

    def __init__(
        self,
        rate: RateOption | Policy | EllipsisType = ...,
        *,
        policy: Policy | str | None = None,
        group: str | None = None,
        block: bool = True,
        **options: Unpack[Options],
    ) -> None:
        given = with_rate(... if isinstance(rate, Policy) else rate, options)
        policy = rate if isinstance(rate, Policy) else policy
        super().__init__(given, policy, group, bool(block))
        self._terms: dict[object, _Terms] = {}
        if isinstance(rate, str) and re.fullmatch(r"[^\W\d][\w-]*", rate):
            reason = f"That is not a rate. To apply a named policy, write policy={rate!r}."
            raise ConfigError("E004", "@ratelimit['rate']", rate, reason)
        read_options(self.options, "@ratelimit")
        for option in self.options.keys() & NOT_ON_DECORATORS:
            reason = "A decorator applies where it stands. This option belongs in settings."
            raise ConfigError("E005", f"@ratelimit[{option!r}]", self.options[option], reason)
        for option, value in {**self.options, "group": group}.items() if policy else ():
            if option not in _MAY_CHANGE and value is not None:
                reason = "Beside `policy`, give only cost, key or method. Change the policy itself."
                raise ConfigError("E005", f"@ratelimit[{option!r}]", value, reason)

    def __call__(self, view: View) -> View:
        if not callable(view):
            raise bare_use_error(self)
        if isinstance(view, type):
            if not hasattr(view, "dispatch"):
                raise ValueError(f"@ratelimit needs a view, and {view.__name__} has no dispatch.")
            return cast(View, self._on_class(view))
        stack, claim = stack_of(view), None
        depth = stack.depth if stack else 0
        if bound := _bound_method(view):
            method = cast(MethodType, bound.func)
            place = type(method.__self__), method.__func__, depth, view is bound
            bindings, is_async, handover = self._terms.get(place) or self._new_terms(view, *place)
        elif is_trial(view):
            return view
        else:
            path = dotted_path(view)
            binding, claim = self.bind(path, (path, depth) if serving_request() else None)
            bindings, is_async, handover = (binding,), iscoroutinefunction(view), handover_to(view)

        called: Callable[..., object] = view
        if stack and outermost_stack(view):
            called, bindings = stack.view, bindings + stack.bindings
        # The attributes come from `view`: a decorator in between may have set some on it.
        wrapper: Callable[..., object] = wraps(view)(
            (_awrap if is_async else _wrap)(called, bindings, handover)
        )
        if not bound and "ninja" in sys.modules and inspect.isfunction(view):
            wrapper = _for_ninja(view, wrapper, called, bindings)
        setattr(wrapper, STACK, Stack(weakref.ref(wrapper), called, bindings, depth + 1, claim))
        return cast(View, wrapper)

    def _on_class(self, cls: Any) -> type:
        """Limit `dispatch`, as `method_decorator` would, but not anew for each request."""
        inner = cls.dispatch
        stack = stack_of(inner)

        @wraps(inner)
        def dispatch(view: object, /, *args: object, **kwargs: object) -> object:
            place = type(view), inner, stack.depth if stack else 0, True
            bindings, is_async, handover = self._terms.get(place) or self._new_terms(inner, *place)
            wrap = _awrap if is_async else _wrap
            return wrap(MethodType(inner, view), bindings, handover)(*args, **kwargs)

        ON_CLASSES[dispatch] = self
        cls.dispatch = markcoroutinefunction(dispatch) if iscoroutinefunction(inner) else dispatch
        return cast(type, cls)

    def _new_terms(
        self, view: Callable[..., object], cls: type, method: Any, depth: int, is_innermost: bool
    ) -> _Terms:
        """Work out the terms for a method of a class. They are kept for its later requests."""
        bindings = self.on_method(cls, method, depth)[: None if is_innermost else 1]
        is_async, handover = iscoroutinefunction(view), handover_to(view)
        if method.__name__ == "dispatch":
            is_async, handover = is_async or getattr(cls, "view_is_async", False), handover_to(cls)
        self._terms[cls, method, depth, is_innermost] = terms = bindings, is_async, handover
        return terms


def _bound_method(view: object) -> "partial[object] | None":
    """The method that `method_decorator` has bound to its view, if that is what is decorated."""
    while not isinstance(view, partial) and hasattr(view, "__wrapped__"):
        view = view.__wrapped__
    return view if isinstance(view, partial) and isinstance(view.func, MethodType) else None


def bare_use_error(decorator: ratelimit) -> ConfigError:
    """The error for `@ratelimit` with no parentheses, which takes the view for its rate."""
    reason = 'Call the decorator, as in @ratelimit("5/min").'
    return ConfigError("E004", "@ratelimit on", decorator.options.get("rate"), reason)


def _wrap(
    view: Callable[..., Any], bindings: tuple[Binding, ...], handover: lifecycle.Handover | None
) -> Callable[..., object]:
    def wrapper(*args: object, **kwargs: object) -> object:
        request, call = _request_in(args, kwargs), partial(view, *args, **kwargs)
        if "parser_context" in request.__dict__:
            _inside_drf(request, bindings)
            return call()
        if _is_applied(request, bindings):
            return call()
        return lifecycle.serve(ready_runtime(), request, bindings, call, handover)

    return wrapper


def _awrap(
    view: Callable[..., Any], bindings: tuple[Binding, ...], handover: lifecycle.Handover | None
) -> Callable[..., object]:
    async def wrapper(*args: object, **kwargs: object) -> object:
        request, call = _request_in(args, kwargs), partial(view, *args, **kwargs)
        if "parser_context" in request.__dict__:
            await sync_to_async(_inside_drf)(request, bindings)
            return await call()
        if _is_applied(request, bindings):
            return await call()
        return await lifecycle.aserve(await aready_runtime(), request, bindings, call, handover)

    return wrapper


def _for_ninja(
    view: Callable[..., object],
    wrapper: Callable[..., Any],
    called: Callable[..., Any],
    bindings: tuple[Binding, ...],
) -> Callable[..., object]:
    """Make a wrapper fit for django-ninja, in case the view turns out to be an operation."""
    install_ninja()
    inner = wrapper
    if inspect.isasyncgenfunction(view):  # ninja goes by the kind of function

        @wraps(view)
        async def streaming(*args: object, **kwargs: object) -> AsyncIterator[object]:
            # This first runs when the stream is read, after the request's state has closed.
            state = state_of(_request_in(args, kwargs))
            limited = called if state and state.applied_early is bindings else inner
            async for item in limited(*args, **kwargs):
                yield item

        wrapper = streaming
    ninja.adopt(view, wrapper)
    return wrapper


def _is_applied(request: HttpRequest, bindings: tuple[Binding, ...]) -> bool:
    """Whether these were applied already, with the throttles of a ninja operation."""
    state = request.__dict__.get(ATTRIBUTE)
    return state is not None and state.applied_early is bindings and not state.closed


def _request_in(args: tuple[object, ...], kwargs: dict[str, object]) -> HttpRequest:
    """The first argument, or the second where a method was decorated directly."""
    for argument in args[:2] or [kwargs.get("request")]:
        if hasattr(argument, "META"):
            return cast(HttpRequest, argument)
    raise TypeError("@ratelimit needs a view. Outside views, use limiter.reserve().")


def _inside_drf(request: Any, bindings: tuple[Binding, ...]) -> None:
    from django_throttlekit.web.restframework import enforce

    enforce(request, request.parser_context["view"], bindings)
