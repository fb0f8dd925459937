"""What a Channels router will make of a path. A router can only be called, and not asked."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple


class Match(NamedTuple):
    route: str
    arguments: dict[str, object]


NO_ROUTE = Match("", {})


def match_route(application: object, protocol: str, path: str) -> Match | None:
    """The pattern that will match, and its arguments. None if a router will turn the path down."""
    routers = list(_routers(application, protocol, seen=set()))
    for entry in (entry for router in routers for entry in router.routes):
        if match := entry.pattern.match(path.lstrip("/")):
            rest, _, arguments = match
            # As in Channels, a nested router that turns the rest down leaves it to later entries.
            if inner := match_route(entry.callback, protocol, rest):
                arguments = {**arguments, **entry.default_args, **inner.arguments}
                return Match(f"{entry.pattern}{inner.route}", arguments)
    return None if routers else NO_ROUTE


def _routers(application: object, protocol: str, seen: set[int]) -> Iterator[Any]:
    """The outermost URL routers of an application, behind any middleware."""
    if not callable(application) or isinstance(application, type) or id(application) in seen:
        return
    seen.add(id(application))
    attributes = getattr(application, "__dict__", {})
    if getattr(type(application), "_path_routing", False) and "routes" in attributes:
        yield application
    elif "application_mapping" in attributes:
        yield from _routers(attributes["application_mapping"].get(protocol), protocol, seen)
    else:
        for held in _held_by(application):
            yield from _routers(held, protocol, seen)


def _held_by(middleware: object) -> Iterator[object]:
    """ASGI has no name for the application that a middleware wraps, so it may be any of these."""
    yield from list(getattr(middleware, "__dict__", {}).values())
    for name in getattr(type(middleware), "__slots__", ()):
        yield getattr(middleware, name, None)
    for cell in getattr(middleware, "__closure__", None) or ():
        with suppress(ValueError):  # the variable has no value
            yield cell.cell_contents
