"""What passes between Python and `step.lua`. Every number is whole, and none is negative."""

import re
from collections.abc import Sequence
from importlib.resources import files
from itertools import groupby, starmap
from operator import itemgetter
from struct import Struct, pack

from django_throttlekit.core import clock
from django_throttlekit.core.types import (
    CEILING,
    NEVER,
    Algorithm,
    Answer,
    Balance,
    Charge,
    Op,
    Reading,
)

# As Lua variables, these would be built anew for each call, which costs Redis about 2 µs.
_CONSTANTS: dict[str, float] = {
    **{member.name: member.value for member in (*Op, *Algorithm)},
    "NEVER": float(NEVER),
    "CEILING": float(CEILING),
}


def _script() -> bytes:
    """Read the script, and put each constant's number in place of its name."""
    parts = (files(__package__).joinpath(name) for name in ("struct.lua", "step.lua"))
    text = "".join(part.read_text("utf-8") for part in parts)
    return re.sub(r"\b[A-Z_]+\b", lambda name: str(_CONSTANTS.get(name[0], name[0])), text).encode()


SCRIPT = _script()

_CALL = Struct("<B?QQ")  # the op, whether the clock is manual, its time, and the least time to live
_CHARGE = Struct("<B???HBH6Q")  # the second `H` is the length of the details that follow
_QUOTA_DETAILS = Struct("<6Q??6Q")
_HEAD = Struct("<QHH")  # the time, and how many readings and balances follow; then come the marks
_READING, _BALANCE, _MARK = Struct("<B5Q?Q"), Struct("<H?6Q"), Struct("<HQQ")
_NO_BALANCE = Balance()


def arguments(op: Op, charges: Sequence[Charge]) -> bytes:
    """Pack the script's one argument."""
    manual = clock.manual
    packed = (
        _CALL.pack(op, True, manual.ms, clock.MANUAL_TTL) if manual else _CALL.pack(op, False, 0, 1)
    )
    for charge in charges:
        limit, details = charge.limit, b""
        if limit.is_quota:
            balance = charge.balance
            details = _QUOTA_DETAILS.pack(
                limit.raised_by,
                *charge.ends,
                limit.overage,
                limit.takes_credit,
                balance is not None,
                *balance or _NO_BALANCE,
            )
        elif limit.steps:
            details = pack(f"<{len(limit.steps)}Q", *limit.steps)
        window = 0 if limit.is_quota else limit.window
        packed += _CHARGE.pack(
            limit.algorithm, charge.soft, limit.slots, limit.pending, charge.group, limit.buckets,
            len(details), limit.quota, window, limit.capacity, charge.cost, charge.receipt,
            charge.final,
        ) + details  # fmt: skip
    return packed


def answer(reply: bytes) -> Answer:
    now, count, balances = _HEAD.unpack_from(reply)
    end = _HEAD.size + count * _READING.size
    rows = _READING.iter_unpack(reply[_HEAD.size : end])
    if len(reply) == end:
        return now, [*starmap(Reading, rows)]
    readings, marks = [*starmap(Reading, rows)], end + balances * _BALANCE.size
    for row in _BALANCE.iter_unpack(reply[end:marks]):
        reading, balance = readings[row[0]], Balance._make(row[2:])
        reading.used, reading.balance, reading.unknown = balance.used, balance, row[1]
    if marks < len(reply):
        for index, own in groupby(_MARK.iter_unpack(reply[marks:]), itemgetter(0)):
            readings[index].outline = tuple([mark[1:] for mark in own])
    return now, readings
