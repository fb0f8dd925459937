"""Listing the policies, and switching one off or on."""

from argparse import ArgumentParser

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.management.base import Options, Subcommand
from django_throttlekit.policies.editing import listing, policy_edits


class Policies(Subcommand):
    summary = gettext_lazy("List every policy, and where each value comes from.")
    prints_json = True

    def handle(self, options: Options) -> None:
        data, lines = [], []
        for entry in listing.listing():
            values = {
                o: {"value": value, "source": source}
                for o, (value, source) in entry.options.items()
            }
            data.append({**entry._asdict(), "options": values})
            lines.append(f"{entry.name} [{entry.state}] {' '.join(entry.words)} {entry.problem}")
            lines += [f"  {o}: {value} ({source})" for o, (value, source) in entry.options.items()]
            lines += [f"  ! {note}" for note in entry.notes]
        self.show(data, lines or [_("There are no policies yet.")])


class Disable(Subcommand):
    summary = gettext_lazy("Switch a policy off, and keep its values.")
    enabled = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("policy", help=_("the policy's name"))

    def handle(self, options: Options) -> None:
        name = listing.name_among(listing.names(), options["policy"].strip())
        done = _("Switched on %s.") if self.enabled else _("Switched off %s.")
        if not policy_edits.switch(name, self.enabled):
            done = _("%s was on already.") if self.enabled else _("%s was off already.")
        entries = listing.listing(name) if self.enabled else []
        said = (line for entry in entries for line in (*entry.words, entry.problem, *entry.notes))
        self.say(done % name, *filter(None, dict.fromkeys(said)))


class Enable(Disable):
    summary = gettext_lazy("Switch a policy back on.")
    enabled = True
