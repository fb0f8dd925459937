"""Shows the 429 and the headers in drf-spectacular's schema."""

import re

from django_throttlekit.compat.restframework import drf_class
from django_throttlekit.compat.spectacular import Operation, on_operation
from django_throttlekit.policies import inventory
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.web import openapi
from django_throttlekit.web.urls import routes


def install() -> None:
    on_operation(_amend)


def _amend(operation: Operation, view: object, path: str, method: str) -> None:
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
    if openapi.may_refuse(snapshot, bindings, [method.upper()]):
        openapi.describe(operation.setdefault("responses", {}), "429")
