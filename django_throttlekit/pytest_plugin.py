"""Loaded by pytest wherever this package is installed."""

from collections.abc import Iterator

import pytest

from django_throttlekit import testing
from django_throttlekit.runtime import isolation


def pytest_configure(config: pytest.Config) -> None:
    """Leave isolation to `throttlekit_counters`, so that a test shares its fixtures' counters."""
    patch = pytest.MonkeyPatch()
    patch.setattr(isolation, "automatic", False)
    config.add_cleanup(patch.undo)


@pytest.fixture(autouse=True)
def throttlekit_counters() -> Iterator[None]:
    """Counters of this test's own. Override it with an empty fixture to share them."""
    with testing.isolated():
        yield


@pytest.fixture
def throttlekit_clock() -> Iterator[testing.ManualClock]:
    """A stopped clock, with `advance(seconds)` and `set(epoch_seconds)`."""
    with testing.manual_clock() as clock:
        yield clock


@pytest.fixture
def throttlekit_off() -> Iterator[None]:
    """No limits in this test."""
    with testing.limits_off():
        yield
