"""What the URLconf holds, for the checks and the admin's list of policies."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.conf import settings
from django.urls import URLResolver, get_resolver
from django.utils.regex_helper import normalize


class Route(NamedTuple):
    path: str  # one that it would match, with 1 for each argument
    name: str
    view: Any


def drf_class(view: Any) -> Any:
    """The class behind a DRF view, or None."""
    cls = getattr(view, "cls", None)
    return cls if hasattr(cls, "check_throttles") else None


def routes() -> Iterator[Route]:
    if getattr(settings, "ROOT_URLCONF", None):
        yield from _walk(get_resolver(), "/", "")


def _walk(resolver: URLResolver, path: str, namespace: str) -> Iterator[Route]:
    for entry in resolver.url_patterns:
        try:
            piece = re.sub(r"%\(\w+\)s", "1", normalize(entry.pattern.regex.pattern)[0][0])
        except ValueError:  # a regular expression that Django cannot reverse either
            piece = "1"
        if isinstance(entry, URLResolver):
            inner = f"{namespace}{entry.namespace}:" if entry.namespace else namespace
            yield from _walk(entry, path + piece, inner)
        else:
            yield Route(path + piece, namespace + (entry.name or entry.lookup_str), entry.callback)
