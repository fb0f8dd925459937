"""`throttlekit explain`."""

from argparse import ArgumentParser
from typing import Any

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.management.base import Options, Subcommand
from django_throttlekit.overrides.effects import describe
from django_throttlekit.policies.options import METHODS, choice
from django_throttlekit.support import targets
from django_throttlekit.support.explain import explain
from django_throttlekit.support.names import with_typed_names


class Command(Subcommand):
    summary = gettext_lazy("Show what applies to a request, spending nothing.")
    uses_counters = True
    prints_json = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("request", nargs="+", metavar="[METHOD] PATH")
        parser.add_argument("--method", default="GET")
        parser.add_argument("--ip", default="192.0.2.1", help=_("the client's address"))
        parser.add_argument("--user", help=_("a user's name, email or ID"))
        parser.add_argument("--key", default="", help=_("a key's value, such as an API key"))

    def handle(self, options: Options) -> None:
        *given, path = options["request"]
        method = choice(" ".join(given) or options["method"], [name.lower() for name in METHODS])
        user = options["user"] and targets.one_user(options["user"])
        found = explain(method, path, options["ip"], user, options["key"])
        data: dict[str, Any] = {
            **found._asdict(),
            "block": found.block and found.block._asdict(),
            "policies": [],
        }
        shown = with_typed_names((line.subject for line in found.policies), data.pop("typed"))
        lines = [f"{method.upper()} {path}: {found.outcome}", found.reason, *found.notes]
        for applied in found.policies:
            rule, limits = applied.override, [left._asdict() for left in applied.limits]
            data["policies"].append(
                {**applied._asdict(), "override": rule and rule._asdict(), "limits": limits}
            )
            trial = _("dry run") if applied.dry_run else ""
            lines.append(f"{applied.policy} ({shown[applied.subject]}) {trial}")
            if rule:
                lines.append("  " + _("Override: %s") % describe(rule))
            lines += [f"  {left.words} {left.left_in_words()}" for left in applied.limits]
        self.show(data, lines)
