"""Blocking a client, and lifting its limits or its blocks."""

from argparse import ArgumentParser

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.core.rates import parse_duration
from django_throttlekit.management.base import (
    Options,
    Subcommand,
    add_client,
    clients,
    read,
    target,
)
from django_throttlekit.models import Override
from django_throttlekit.overrides import editing, effects
from django_throttlekit.overrides.effects import describe, state
from django_throttlekit.overrides.index import ALLOW, BLOCK, RATE


class Block(Subcommand):
    summary = gettext_lazy("Refuse a client.")
    action = BLOCK

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_client(parser)
        parser.add_argument(
            "--for", dest="duration", help=_("how long, such as 1h; by default for good")
        )
        parser.add_argument("--note", default="")

    def handle(self, options: Options) -> None:
        duration, rate = options["duration"], options.get("rate")
        length = None if duration is None else read("--for", parse_duration, duration)
        override, created = editing.put(
            target(options),
            self.action if rate is None else RATE,
            length,
            policy=options["policy"],
            rate=(rate or "").strip(),
            note=options["note"],
        )
        done = _("Saved: %s.") if created else _("It was there already: %s.")
        self.say(done % describe(override.rule()), *state(override).notes)


class Allow(Block):
    summary = gettext_lazy("Lift a client's limits, or give it another rate.")
    action = ALLOW

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--rate", help=_("the rate to give, in place of no limit"))


class Unblock(Subcommand):
    summary = gettext_lazy("Remove a client's blocks.")

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_client(parser)
        parser.add_argument("--all", action="store_true", help=_("remove its other overrides too"))

    def handle(self, options: Options) -> None:
        [client] = clients(options)
        found = Override.objects.filter(editing.naming(client))
        if policy := options["policy"].strip():
            # An override can outlive its policy.
            exact = found.filter(policy=policy)
            found = exact if exact else found.filter(policy=editing.policy_name(policy))
        removed, _counts = (found if options["all"] else found.filter(action=BLOCK)).delete()
        subject, still = client[0].subject, effects.still_blocked(client)
        if not removed:
            raise ValueError(" ".join([_("%s has no such override.") % subject, *still]))
        done = _("Removed for %(subject)s: %(count)d.") % {"subject": subject, "count": removed}
        self.say(done, *still)
