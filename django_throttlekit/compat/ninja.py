"""Our uses of django-ninja's private parts. It is not imported until `intercept` is called."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from django.http import HttpRequest
from django.urls import ResolverMatch

from django_throttlekit.compat.wrapping import wrap_on_class

if TYPE_CHECKING:
    from ninja import NinjaAPI
    from ninja.operation import Operation

Wrapper = Callable[..., Any]
_REPLACED_BY = "_throttlekit_replaced_by"


def intercept(*, view: Wrapper, aview: Wrapper, checks: Wrapper, achecks: Wrapper) -> None:
    """Stand around a URL's view, and around an operation's authentication and throttles.

    A throttle sees no response and cannot await, and a decorator sees only what the function
    returns. So these are the only places to limit an operation as we do any other view.
    """
    from ninja.operation import AsyncOperation, Operation, PathView

    wrap_on_class(PathView, "_sync_view", view)
    wrap_on_class(PathView, "_async_view", aview)
    wrap_on_class(Operation, "_run_checks", checks)
    wrap_on_class(AsyncOperation, "_run_checks", achecks)


def is_view(view: object) -> bool:
    """Whether this is the view that ninja makes for a URL, or an operation's `run`."""
    return getattr(view, "__module__", "") == "ninja.operation"


def operations_of(view: Callable[..., object]) -> list["Operation"]:
    """The operations behind a URL's view, which keeps them in its closure."""
    if not is_view(view):
        return []
    view = inspect.unwrap(view, stop=inspect.ismethod)
    if inspect.ismethod(view):  # before ninja 1.5
        path_view: object = view.__self__
    else:
        path_view = inspect.getclosurevars(view).nonlocals.get("self")
    return list(getattr(path_view, "operations", ()))


def complete_mock(request: HttpRequest, view: Wrapper, arguments: dict[str, object]) -> None:
    """Before 1.7, ninja's test client sends a mock that lacks these attributes of a request."""
    if not hasattr(request, "resolver_match"):
        request.resolver_match = ResolverMatch(view, (), arguments, route="")
    if not hasattr(request, "path_info"):
        vars(request).update(path_info="", encoding=None)


def adopt(function: Callable[..., object], wrapper: Callable[..., object]) -> None:
    """Make a wrapper serve ninja in the place of the function that it wraps."""
    # Above `@api.get`, a decorator gets a function that is registered already.
    if operation := getattr(function, "_ninja_operation", None):
        vars(operation.view_func)[_REPLACED_BY] = wrapper
    # Ninja would look up annotations that are text in the wrapper's module.
    with suppress(Exception):  # they may name what is not defined yet
        vars(wrapper)["__signature__"] = inspect.signature(function, eval_str=True)


def function_of(operation: "Operation") -> Callable[..., object]:
    """What an operation calls, from now on, with any wrapper that was adopted for it."""
    operation.view_func = getattr(operation.view_func, _REPLACED_BY, operation.view_func)
    return operation.view_func


def has_handler(api: "NinjaAPI", kind: type[Exception]) -> bool:
    """Whether the project has registered a handler for this very exception."""
    return kind in api._exception_handlers
