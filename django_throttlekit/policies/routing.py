"""Which policies the middleware applies to a URL, found without trying each."""

from collections.abc import Iterable
from functools import lru_cache

from django_throttlekit.policies.binding import Binding
from django_throttlekit.policies.globs import Globs
from django_throttlekit.policies.policy import Policy

MAX_CACHED, MAX_CACHED_PATH = 4096, 512


class Router:
    def __init__(self, routes: Iterable[tuple[Policy, Binding]]) -> None:
        routes = [(policy, binding) for policy, binding in routes if policy.paths or policy.views]
        self._bindings = [binding for _, binding in routes]
        policies = list(enumerate(policy for policy, _ in routes))
        excluded = [(pattern, i) for i, policy in policies for pattern in policy.exclude]
        self._paths = Globs((path, i) for i, policy in policies for path in policy.paths)
        self._views = Globs((view, i) for i, policy in policies for view in policy.views)
        self._not_paths = Globs(
            entry for entry in excluded if "/" in entry[0] or entry[0][0] == "*"
        )
        self._not_views = Globs(entry for entry in excluded if "/" not in entry[0])
        self.needs_view = bool(self._views or self._not_views)
        self._recent = lru_cache(MAX_CACHED)(self._match)

    def at(self, path: str, view: str | None, *others: str) -> tuple[Binding, ...]:
        """The bindings for a path. `view` is its URL name, and `others` are its translations."""
        match = self._recent if len(path) <= MAX_CACHED_PATH else self._match
        return match(view, path, *others)

    def _match(self, view: str | None, *paths: str) -> tuple[Binding, ...]:
        found: set[int] = set()
        excluded: set[int] = set()
        for path in paths:
            found |= self._paths.matching(path)
            excluded |= self._not_paths.matching(path)
        if view:
            found |= self._views.matching(view)
            excluded |= self._not_views.matching(view)
        return tuple(self._bindings[i] for i in sorted(found - excluded))
