"""How wrong configuration is reported, and how trouble at run time is logged."""

import logging
import reprlib
import time
from collections.abc import Iterable
from difflib import get_close_matches

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.utils import translation

logger = logging.getLogger("django_throttlekit")

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 80
shown = _repr.repr


def gettext(message: str) -> str:
    """Policies are built in settings and at import time, before translations can load."""
    return translation.gettext(message) if apps.ready else message


_ = gettext


class ConfigError(ImproperlyConfigured, ValueError):
    """One wrong value: its check number, where it stands, and a reason that says the fix."""

    def __init__(self, code: str, where: str, value: object, reason: object, option: str = ""):
        self.id = f"throttlekit.{code}"
        self.reason = str(reason)
        self.option = option
        self.text = f"{where} = {shown(value)}: {reason}"
        super().__init__(f"({self.id}) {self.text}")


def unknown(word: object, choices: Iterable[str]) -> str:
    """The fix for a word that is not among `choices`."""
    choices = list(choices)
    if not choices:
        return _("%s is unknown, and there is none to choose from.") % shown(word)
    facts = {"word": shown(word), "choices": ", ".join(choices)}
    spelled = {choice.lower(): choice for choice in choices}
    for close in get_close_matches(str(word).lower(), spelled, n=1):
        facts["close"] = spelled[close]
        return _("%(word)s is unknown. Did you mean %(close)r?") % facts
    return _("%(word)s is unknown. Use one of: %(choices)s.") % facts


_quiet_until: dict[object, float] = {}


def log_seldom(
    topic: object, message: str, *args: object, every: float = 60, trace: bool = False
) -> None:
    """Log at most once in `every` seconds a topic, so a flood cannot fill the log."""
    now = time.monotonic()
    if now >= _quiet_until.get(topic, 0):
        if len(_quiet_until) > 10_000:
            _quiet_until.clear()
        _quiet_until[topic] = now + every
        logger.log(logging.ERROR if trace else logging.WARNING, message, *args, exc_info=trace)
