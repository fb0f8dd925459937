"""The base of the values that every request builds."""

from dataclasses import replace
from typing import Any, Self


class Record:
    """For slotted dataclasses, which are quicker to make and to read than named tuples.

    Treat a record as frozen. It is not declared so, because that would triple the time to make one.
    """

    __slots__ = ()

    def _replace(self, **changes: Any) -> Self:
        return replace(self, **changes)  # type: ignore[type-var]
