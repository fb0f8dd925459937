"""A policy's options as the text of a form's fields, and back."""

from contextlib import suppress

from django_throttlekit.errors import ConfigError
from django_throttlekit.policies.hooks import is_hook
from django_throttlekit.policies.options import OPTIONS, hooks_in, plainly
from django_throttlekit.policies.snapshot import Row, check_row


def written(option: str, value: object) -> str:
    """An option's value as somebody would type it."""
    with suppress(ValueError):
        if value is not None and not is_hook(value):
            return OPTIONS[option].to_text(value, OPTIONS[option].read(value, ""))
    return plainly(value) or repr(value)  # an invalid value must show, so that it can be cleared


def tidy(text: str) -> str:
    """The text without the spaces, empty lines and line ends that typing and browsers add."""
    return "\n".join(filter(None, map(str.strip, text.splitlines())))


def read(option: str, typed: str, before: str) -> object:
    """What to store for a field's text. None is an unlimited rate. Raises ValueError."""
    value = OPTIONS[option].from_text(typed, before)
    try:
        check_row(Row("", True, {option: value}))
    except ConfigError as error:
        raise ValueError(error.reason) from None
    if OPTIONS[option].stored_parsed:
        value = OPTIONS[option].read(value, "")
    return list(value) if isinstance(value, tuple) else value


def same(option: str, one: object, other: object) -> bool:
    """Whether two values of an option mean the same. None stands for one that is left out."""
    return _meaning(option, one) == _meaning(option, other)


def _meaning(option: str, value: object) -> object:
    value = OPTIONS[option].default if value is None else value
    with suppress(ValueError):
        if value is not None and not names_code(option, value):
            parsed = OPTIONS[option].read(value, "")
            return set(parsed) if OPTIONS[option].unordered else parsed
    return value


def names_code(option: str, value: object) -> bool:
    """Whether the value is or holds a callable, or the dotted path of one."""
    with suppress(ValueError):
        return value is not None and bool(hooks_in(OPTIONS[option].read(value, "")))
    return False
