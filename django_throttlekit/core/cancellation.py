"""Work that must end properly although a client hangs up, which cancels its request's task."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


async def shielded(
    work: Awaitable[T], if_cancelled: Callable[[T], Awaitable[object]] | None = None
) -> T:
    """Await `work`, which goes on if the caller is cancelled.

    The caller then never gets the result, so `if_cancelled` does, before the cancellation goes on.
    """
    task = asyncio.ensure_future(work)

    async def clean_up(undo: Callable[[T], Awaitable[object]]) -> None:
        await undo(await task)

    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if if_cancelled:
            await asyncio.shield(clean_up(if_cancelled))
        raise
