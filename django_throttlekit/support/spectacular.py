"""Shows the 429 and the headers in drf-spectacular's schema."""

import re
from collections.abc import Callable
from typing import Any

from drf_spectacular.openapi import AutoSchema

from django_throttlekit.compat.restframework import drf_class
from django_throttlekit.compat.wrapping import wrap_on_class
from django_throttlekit.policies import inventory
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.web import openapi
from django_throttlekit.web.urls import routes


def install() -> None:
    # Its hooks cannot see a view, and a schema class of ours would displace the project's.
    wrap_on_class(AutoSchema, "get_operation", _amended)


def _amended(get_operation: Callable[..., Any], schema: Any, *args: Any, **kwargs: Any) -> Any:
    operation = get_operation(schema, *args, **kwargs)
    if operation and _may_refuse(schema.view, schema.path, schema.method):
        openapi.describe(operation.setdefault("responses", {}), "429")
    return operation


def _may_refuse(view: object, path: str, method: str) -> bool:
    snapshot, sample = current_runtime().loader.snapshot, re.sub(r"\{\w+\}", "1", path)
    own = [route for route in routes() if drf_class(route.view) is type(view)]
    bindings = [
        binding
        for route in [route for route in own if route.path == sample] or own
        for binding in (
            *snapshot.router.at(route.path, route.name),
            *inventory.bindings_at(route.view, method),
        )
    ]
    return openapi.may_refuse(snapshot, bindings, [method.upper()])
