"""Keeping the counters of a project's tests apart."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.urls import get_urlconf, set_urlconf

from django_throttlekit.compat.testrunner import under_test
from django_throttlekit.policies import sharing
from django_throttlekit.runtime import lifetime, testparts

# The pytest plugin turns this off. Its fixture isolates each test, and a project may override that.
automatic = True


def run_test(run: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Run one of Django's test cases, with counters of its own in the test environment."""
    if not (automatic and under_test()):
        return run(*args, **kwargs)
    with isolated():
        return run(*args, **kwargs)


@contextmanager
def isolated() -> Iterator[None]:
    urlconf = get_urlconf()
    scope = testparts.Scope(
        namespace=f"test-{uuid.uuid4().hex[:12]}", limits_off=testparts.scope.limits_off
    )
    try:
        with within(scope):
            yield
    finally:
        set_urlconf(urlconf)  # a test may leave a streamed response, and so its request, open
        sharing.forget_shared()
        for stores in scope.used:
            stores.delete_touched()


@contextmanager
def within(scope: testparts.Scope) -> Iterator[None]:
    """Build the runtime from this scope until the block ends."""
    lifetime.discard_runtime()
    outer, testparts.scope = testparts.scope, scope
    try:
        yield
    finally:
        lifetime.discard_runtime()
        testparts.scope = outer
