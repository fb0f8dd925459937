"""Our decorators on a view: what they bind, under which names, and how they stack."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from inspect import isfunction
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from django_throttlekit.compat.decorators import inside_api_view, inside_method_decorator
from django_throttlekit.compat.ninja import function_of, operations_of
from django_throttlekit.compat.restframework import drf_class
from django_throttlekit.core.forks import ForkSafeLock
from django_throttlekit.policies import sharing
from django_throttlekit.policies.binding import Binding, Changes
from django_throttlekit.policies.policy import Policy, in_code

if TYPE_CHECKING:  # ninja is optional
    from ninja.operation import Operation

STACK = "_ratelimits"
# For each `dispatch` that a decorator on a class has made: that decorator.
ON_CLASSES: WeakKeyDictionary[Any, "Binder"] = WeakKeyDictionary()

_naming = ForkSafeLock()
_claimed_at: dict[object, sharing.Claim] = {}


class Stack(NamedTuple):
    """Our decorators that stand directly on one another, and so share one store call."""

    wrapper: Callable[[], object]  # a weak reference; `wraps` copies this to outer decorators too
    view: Callable[..., object]  # what the innermost of them wraps
    bindings: tuple[Binding, ...]
    depth: int  # how many of our decorators the view has, also beyond other decorators
    claim: sharing.Claim | None  # keeps the outermost one's automatic name taken


def stack_of(view: object) -> Stack | None:
    return getattr(view, STACK, None)


def outermost_stack(view: object) -> Stack | None:
    """A view's stack, unless another decorator stands outside it."""
    stack = stack_of(view)
    return stack if stack and stack.wrapper() is view else None


@dataclass(eq=False)
class Binder:
    """A decorator's arguments, from which it makes a binding for each view that it is put on."""

    options: Mapping[str, object]
    policy: Policy | str | None
    group: str | None
    block: bool
    _on_methods: dict[object, tuple[Binding, ...]] = field(default_factory=dict, init=False)

    def bind(self, path: str, place: object = None) -> tuple[Binding, sharing.Claim | None]:
        """The binding for a view. With `place`, decorating there again gives the same name."""
        binding = partial(Binding, block=self.block, by_decorator=True)
        where = f"@ratelimit on {path}"
        if isinstance(self.policy, str):
            return binding(self.policy.strip(), changes=Changes(self.options) or None), None
        if self.policy:
            policy = self.policy.changed(self.options, where) if self.options else self.policy
            return binding(sharing.share(policy)), None
        if self.group is not None:
            policy = Policy.build(self.group, self.options, where, hidden="." in str(self.group))
            return binding(sharing.share(policy)), None
        with _naming:
            claim = _claimed_at.get(place) or sharing.claim(path)
            if place:
                _claimed_at[place] = claim
        policy = Policy.build(claim, self.options, where, hidden=True)
        in_code.add(policy.name, policy)
        return binding(policy), claim

    def on_method(self, cls: type, method: object, depth: int) -> tuple[Binding, ...]:
        """This decorator's binding on a method, then those of the decorators right below it."""
        place = (cls, method, depth)
        if place not in self._on_methods:  # method_decorator decorates anew for each request
            with _naming:
                below = _on_method(cls, method)
                path = f"{cls.__module__}.{cls.__name__}.{getattr(method, '__name__', '')}"
                self._on_methods.setdefault(place, (self.bind(path, place)[0], *below))
        return self._on_methods[place]


def _on_method(cls: type, method: object) -> tuple[Binding, ...]:
    """The bindings of our outermost decorators on a method, down to any other decorator."""
    if isfunction(method) and method in ON_CLASSES:
        inside: Any = vars(method)["__wrapped__"], [ON_CLASSES[method]]
    elif (inside := inside_method_decorator(method)) is None:
        return ()
    inner, decorators = inside
    bindings, stack = _on_method(cls, inner), stack_of(inner)
    depth = stack.depth if stack else 0
    for decorator in decorators:
        if isinstance(decorator, Binder):
            bindings, depth = decorator.on_method(cls, inner, depth)[:1] + bindings, depth + 1
        else:
            bindings = ()
    return bindings


def bindings_on(view: object, method: str | None = None) -> tuple[Binding, ...]:
    """What decorators apply to a URL's view. This also declares the policies on its methods."""
    if stack := stack_of(view):
        return stack.bindings + bindings_on(stack.view, method)
    bindings: tuple[Binding, ...] = ()
    for operation in operations_of(view) if callable(view) else ():
        if method is None or method in operation.methods:
            bindings += on_operation(operation)
    if cls := view_class(view):
        verbs = [method.lower()] if method else getattr(cls, "http_method_names", [])
        actions = getattr(view, "actions", {})
        for name in ["dispatch", *(actions.get(verb, verb) for verb in verbs)]:
            handler = inside_api_view(getattr(cls, name, None))
            bindings += _on_method(cls, handler) or bindings_on(handler)
    return bindings


def on_operation(operation: "Operation") -> tuple[Binding, ...]:
    """What our throttles and decorators apply to an operation of django-ninja."""
    throttles = [getattr(each, "throttlekit_bindings", ()) for each in operation.throttle_objects]
    return sum(throttles, ()) + bindings_on(function_of(operation))


def view_class(view: object) -> type | None:
    return getattr(view, "view_class", None) or drf_class(view)


def dotted_path(view: object) -> str:
    if cls := view_class(view):
        return f"{cls.__module__}.{cls.__name__}"
    view = getattr(view, "func", view)
    return f"{view.__module__}.{getattr(view, '__qualname__', type(view).__qualname__)}"
