"""Why a client is refused, and for how long, in words."""

from typing import NamedTuple

from django.utils.translation import gettext as _

from django_throttlekit.core import clock
from django_throttlekit.models import Override
from django_throttlekit.overrides.index import Rule
from django_throttlekit.support.names import names
from django_throttlekit.web import waits

_SLACK = 50  # milliseconds


def wait_until(ends: int) -> str:
    # The clock moves on before the date is worked out. With no slack, midnight would read 12:01.
    return waits.in_words((ends - clock.now() - _SLACK) / 1000)


class DenialReason(NamedTuple):
    """A block, or a policy that a subject is over."""

    subject: str
    policy: str  # blank for a block on all policies
    ends: int | None  # None if no wait would help
    block: Rule | None = None

    def words(self) -> str:
        """The reason as a phrase, such as "by the policy “api”, for 5 minutes"."""
        if not self.block:
            cause = _("by the policy “%s”") % self.policy
        else:
            who = names([self.block.subject])[self.block.subject]
            cause = _("by a block on %s") % who
            if self.policy:
                cause = _("by a block on %(who)s under the policy “%(policy)s”")
                cause %= {"who": who, "policy": self.policy}
        if self.ends is None:
            return _("%s, with no end") % cause
        return _("%(cause)s, for %(wait)s") % {"cause": cause, "wait": wait_until(self.ends)}

    def note(self) -> str:
        """A sentence with what was noted on the block, if anything was."""
        rows = Override.objects.filter(pk=self.block.pk) if self.block else ()
        return "".join(_("Its note says: %s") % row.note for row in rows if row.note)
