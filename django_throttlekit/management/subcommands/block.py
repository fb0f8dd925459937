"""`throttlekit block`."""

from argparse import ArgumentParser

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import parse_duration
from django_throttlekit.management.base import Options, Subcommand, add_client, read, target
from django_throttlekit.models import Override
from django_throttlekit.overrides import editing
from django_throttlekit.overrides.effects import describe, state


class Command(Subcommand):
    summary = gettext_lazy("Refuse a client.")

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_client(parser)
        parser.add_argument(
            "--for", dest="duration", help=_("how long, such as 1h; by default for good")
        )
        parser.add_argument("--note", default="")

    def handle(self, options: Options) -> None:
        self.save(options, Override.Action.BLOCK)

    def save(self, options: Options, action: str) -> None:
        end = None
        if options["duration"] is not None:
            end = moment(clock.now() + read("--for", parse_duration, options["duration"]))
        new = Override(
            **target(options)._asdict(),
            action=action,
            policy=options["policy"],
            rate=(options.get("rate") or "").strip(),
            expires_at=end,
            note=options["note"],
        )
        override, created = editing.put(new)
        done = _("Saved: %s.") if created else _("It was there already: %s.")
        self.say(done % describe(override.rule()), *state(override).notes)
