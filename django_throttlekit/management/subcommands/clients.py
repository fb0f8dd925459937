"""Finding out why a client is refused, and forgetting its counts or its records."""

from argparse import ArgumentParser
from typing import Any

from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.audit import denial_search, export
from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import parse_duration
from django_throttlekit.management.base import Options, Subcommand, add_client, clients, read
from django_throttlekit.models import Denial
from django_throttlekit.overrides import editing
from django_throttlekit.overrides.effects import describe
from django_throttlekit.policies.options import METHODS, choice, whole
from django_throttlekit.support import client_status, erasure, resets, targets
from django_throttlekit.support.clients import load, spelled
from django_throttlekit.support.explain import explain
from django_throttlekit.support.names import with_typed_names
from django_throttlekit.support.targets import Target


class Denials(Subcommand):
    summary = gettext_lazy("List denials, newest first.")
    prints_json = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_client(parser, required=False)
        parser.add_argument("--since", help=_("how far back, such as 2h"))
        parser.add_argument("--limit", default="50")

    def handle(self, options: Options) -> None:
        rows = Denial.objects.order_by("-minute", "-id")
        for client in (named := clients(options)):
            rows = rows.filter(denial_search.about_any(client))
        if policy := editing.policy_name(options["policy"]):
            rows = rows.filter(policy=policy)
        if options["since"] is not None:
            ago = read("--since", parse_duration, options["since"])
            rows = rows.filter(last_at__gte=moment(clock.now() - ago))
        limit = read("--limit", whole, options["limit"], 1, 10**6)
        data = list(rows.values(*denial_search.FIELDS)[:limit])
        line = "{last_at:%Y-%m-%d %H:%M:%S%z}  {outcome}  {count}x  {policy}  {rate}  {subject}"
        line += "  {method} {route}"
        shown = spelled(named, (row["subject"] for row in data))
        lines = [
            line.format_map(
                {**row, "last_at": export.local(row["last_at"]), "subject": shown[row["subject"]]}
            )
            for row in data
        ]
        self.show(data, lines or [_("No denials.")])


class Explain(Subcommand):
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


class Reset(Subcommand):
    summary = gettext_lazy("Forget what a client has spent.")
    uses_counters = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_client(parser, several=True)

    def handle(self, options: Options) -> None:
        if not (named := clients(options)):
            raise ValueError(_("Name a client, with --ip, --user, --key or --subject."))
        policy = editing.policy_name(options["policy"]) or None
        also = [
            subject for client in named for subject in client_status.counted_as(load(client[0]))
        ]
        done = resets.reset_clients(named, policy, also, with_quotas=True)
        if done is None:
            raise ValueError(resets.STORE_DOWN)
        nothing = _(
            "Nothing was found to reset. An address in a network, or a key with several parts, is "
            "found by its denials. Without one, name each part, as in --ip ADDRESS --key VALUE."
        )
        shown = dict.fromkeys(spelled(named, done).values())
        self.say(*[_("Reset %s.") % subject for subject in shown] or [nothing])
        for client in named:
            after = client_status.of(load(client[0]))
            self.say(*after.still_refused())
            over = dict.fromkeys(reason.subject for reason in after.reasons if not reason.block)
            hint = _("Others share that count. To reset it too, give --subject %s.")
            self.say(*(hint % subject for subject in over if not after.client.owns(subject)))


class Erase(Subcommand):
    summary = gettext_lazy("Delete a person's denials, overrides, ledger rows and history.")
    uses_counters = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        who = parser.add_mutually_exclusive_group(required=True)
        who.add_argument("--user", help=_("a user's name, email or ID"))
        who.add_argument("--subject", help=_("a subject, such as user:42 of a deleted user"))

    def handle(self, options: Options) -> None:
        if options["user"] is not None:
            target = targets.of_user(options["user"])
        else:
            target = Target(options["subject"].strip())
        client = load(target)
        self.say(*erasure.at_stake(client))
        self.say(erasure.erase(client))
