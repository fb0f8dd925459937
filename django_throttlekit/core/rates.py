"""Rates and durations as people write them. Each refusal is a ValueError that says the fix."""

import re
import unicodedata
from datetime import timedelta
from typing import NamedTuple

from django_throttlekit.errors import gettext as _
from django_throttlekit.errors import shown

SECOND, MINUTE, HOUR, DAY, WEEK = 1000, 60_000, 3_600_000, 86_400_000, 604_800_000
# Months and years differ in length, so these stand for the calendar's. No duration can equal them.
MONTH, YEAR = -1, -2
_PERIODS = {MONTH: "month", YEAR: "year"}
_LONGEST = {MONTH: 31 * DAY, YEAR: 366 * DAY}

MAX_QUOTA = 10**12
MAX_WINDOW = 3660 * DAY
MAX_RATES = 10
_MAX_TEXT = 500

_UNITS = {
    spelling: length
    for length, spellings in {
        1: "ms millisecond milliseconds",
        SECOND: "s sec secs second seconds",
        MINUTE: "m min mins minute minutes",
        HOUR: "h hr hrs hour hours",
        DAY: "d day days",
        WEEK: "w wk wks week weeks",
        MONTH: "month months",
        YEAR: "y yr yrs year years annum",
    }.items()
    for spelling in spellings.split()
}
_ADVERBS = {
    "secondly": "s", "minutely": "min", "hourly": "h", "daily": "day", "weekly": "week",
    "monthly": "month", "yearly": "year", "annually": "year", "annual": "year",
}  # fmt: skip
_ADVERB = re.compile(rf"(?:/|(?<=[0-9]) *)({'|'.join(_ADVERBS)})\b")
# After a slash, as in "100/60,500/3600", the digits are a window and the comma ends the rate.
_THOUSANDS = re.compile(r"(?<![0-9_/.])[1-9][0-9]{0,2}(?:,[0-9]{3})+(?=/)")
_SHORT = {WEEK: "week", DAY: "day", HOUR: "h", MINUTE: "min", SECOND: "s", 1: "ms"}


class Rate(NamedTuple):
    quota: int
    window: int

    def __str__(self) -> str:
        return f"{self.quota}/{short_window(self.window)}"


def is_period(window: int) -> bool:
    """Whether it is a month or a year, which only the calendar can measure."""
    return window in _PERIODS


def longest(window: int) -> int:
    """The most milliseconds that a window lasts. Rates sort by it."""
    return _LONGEST.get(window, window)


def in_units(window: int) -> tuple[int, int]:
    """A duration as (how many, unit), in the largest unit that divides it."""
    return next((window // unit, unit) for unit in _SHORT if window % unit == 0)


def short_window(window: int) -> str:
    if is_period(window):
        return _PERIODS[window]
    many, unit = in_units(window)
    return f"{many if many > 1 else ''}{_SHORT[unit]}"


def short_duration(length: int) -> str:
    """Such as "1h", where a rate's window is just "h"."""
    text = short_window(length)
    return text if text[0].isdigit() else f"1{text}"


def parse_rates(value: object) -> tuple[Rate, ...]:
    """Read "60/min, 10000/month", a list of such texts, or a (count, seconds) pair."""
    match value:
        case [int(quota), int(seconds)]:
            value = f"{quota}/{seconds}"
        case [*texts] if all(isinstance(text, str) for text in texts):
            value = ",".join(map(str, texts))
    if not isinstance(value, str):
        raise ValueError(_('Write a rate as text, such as "100/min".'))
    text = re.sub(r"\band\b", ",", _tidy(value).replace("per", "/"))
    text = _ADVERB.sub(lambda found: f"/{_ADVERBS[found[1]]}", re.sub(r"[ \t]*/[ \t]*", "/", text))
    text = _THOUSANDS.sub(lambda found: found[0].replace(",", ""), text)
    if unclear := re.search(r"[0-9/]*[0-9],0[0-9]{2}\b", text):
        raise ValueError(
            _("%s is unclear. Give each window a unit, with no comma in the number.")
            % shown(unclear[0])
        )
    pieces = ["".join(piece.split()) for piece in re.split(r"[,;\n]|(?<=[a-z])\s+(?=\d)", text)]
    rates = tuple(_rate(piece) for piece in pieces if piece)
    if not 1 <= len(rates) <= MAX_RATES:
        raise ValueError(_('Give from 1 to %d rates, such as "100/min".') % MAX_RATES)
    if len({rate.window for rate in rates}) < len(rates):
        raise ValueError(_("Two of the rates have the same window. Keep one."))
    return rates


def parse_duration(value: object) -> int:
    """Read "30min", "1h 30min", a number of seconds or a timedelta, as milliseconds."""
    length, *others = parse_durations(value)
    if others:
        raise ValueError(_('Give one duration, with its largest unit first, as in "1h 30min".'))
    return length


def parse_durations(value: object) -> list[int]:
    """Read durations with only spaces between them, such as "15min 1h 30min 1day".

    A part with a smaller unit than the part before it continues that duration.
    """
    if isinstance(value, timedelta):
        value = f"{value // timedelta(milliseconds=1)}ms"
    text = _tidy(str(value)).strip()
    if not re.fullmatch(r"[0-9\s]+|([0-9]+\s*[a-z]+\s*)+", text):
        raise ValueError(_('Write a duration in whole units, such as "30min" or "1h 30min".'))
    lengths, previous_unit = [], 0
    for many, spelling in re.findall(r"([0-9]+)\s*([a-z]*)", text):
        if is_period(unit := _window("1", spelling)):
            raise ValueError(_('Months and years differ in length. Write days, such as "30d".'))
        if unit >= previous_unit:
            lengths.append(0)
        lengths[-1] += int(many) * unit
        previous_unit = unit
    return list(map(_bounded, lengths))


def _tidy(text: str) -> str:
    if len(text) > _MAX_TEXT:
        raise ValueError(_("Keep it under %d characters.") % _MAX_TEXT)
    return unicodedata.normalize("NFKC", text).lower()


def _rate(piece: str) -> Rate:
    match = re.fullmatch(r"([0-9][0-9_]*)/(?=.)([0-9]*)([a-z]*)", piece)
    if piece.isdigit():
        raise ValueError(
            _('%s has no window. Write a rate like "1000/day", with no comma in the number.')
            % shown(piece)
        )
    if not match:
        raise ValueError(
            _('%s is not a rate. Use whole numbers and a unit, as in "100/min" or "5/15min".')
            % shown(piece)
        )
    quota = int(match[1].replace("_", ""))
    if quota > MAX_QUOTA:
        raise ValueError(_("A rate may count at most %d.") % MAX_QUOTA)
    window = _window(match[2] or "1", match[3])
    return Rate(quota, window if is_period(window) else _bounded(window))


def _window(many: str, unit: str) -> int:
    length = _UNITS.get(unit or "s")
    if length is None:
        raise ValueError(
            _("%s is not a unit. Use ms, s, min, h, day, week, month or year.") % shown(unit)
        )
    if is_period(length) and int(many) != 1:
        raise ValueError(_('Months and years differ in length. Write one, or days, such as "90d".'))
    return int(many) * length


def _bounded(window: int) -> int:
    if not 0 < window <= MAX_WINDOW:
        raise ValueError(_("A window or duration runs from 1 ms to %d days.") % (MAX_WINDOW // DAY))
    return window
