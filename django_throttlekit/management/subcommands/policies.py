"""`throttlekit policies`."""

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.management.base import Options, Subcommand
from django_throttlekit.policies.editing import listing


class Command(Subcommand):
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
