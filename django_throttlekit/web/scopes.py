"""An ASGI scope as a request, so that keys and the project's callables can read it."""

import io
from collections.abc import Mapping
from typing import Any, TypeGuard

from django.core.handlers.asgi import ASGIRequest
from django.urls import ResolverMatch

from django_throttlekit.compat.channels import NO_ROUTE, match_route

Scope = Mapping[str, Any]


class ScopeRequest(ASGIRequest):
    """A request with no body, whose URL the project's URLconf may know nothing of."""


def is_scope(value: object) -> TypeGuard[Scope]:
    return isinstance(value, Mapping) and value.get("type") in ("http", "websocket")


def request_for(scope: Scope, application: object = None) -> ScopeRequest:
    """`application` is what the scope has yet to pass. A router in it gives the URL's arguments."""
    request = ScopeRequest({"method": "GET", "path": "/", **scope}, io.BytesIO())
    vars(request).update({name: scope[name] for name in ("user", "session") if name in scope})
    path = scope.get("path_remaining", request.path_info)
    route, arguments = match_route(application, scope["type"], path) or NO_ROUTE
    arguments = {**scope.get("url_route", {}).get("kwargs", {}), **arguments}
    request.resolver_match = ResolverMatch(request_for, (), arguments, route=route)
    return request
