"""The types of the options, which let a type checker catch a wrong `Policy` or `@ratelimit`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Literal, TypedDict

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

Function = Callable[..., object] | str  # a callable, or its dotted path
RateText = str | Sequence[str] | tuple[int, int]
RateOption = RateText | Function | None
Duration = str | int | timedelta


class Options(TypedDict, total=False):
    """What a decorator takes. None stands for an option that is left out."""

    key: Function | Sequence[Function] | None
    algorithm: (
        Literal[
            "sliding_window",
            "sliding_counter",
            "fixed_window",
            "anchored_window",
            "token_bucket",
            "gcra",
            "calendar",
        ]
        | None
    )
    burst: int | None
    buckets: int | None
    cost: int | Function | None
    method: str | Collection[str | None] | None
    tiers: Mapping[str, RateText | None] | None
    plan: Function | None
    notify_at: float | Collection[float] | None
    dry_run: bool | None
    count_if: int | Function | Collection[int | str] | None
    penalty: Duration | Sequence[Duration] | None
    concurrency: int | None
    max_wait: Duration | None
    ban: Duration | None
    headers: bool | None
    message: "StrOrPromise | None"
    on_store_error: Literal["local", "allow", "deny"] | None


class PolicyOptions(Options, total=False):
    """What a `Policy` takes."""

    paths: str | Collection[str] | None
    views: str | Collection[str] | None
    exclude: str | Collection[str] | None
