"""The subcommands of `manage.py throttlekit`, and their arguments."""

from argparse import SUPPRESS, Action
from typing import Any, NoReturn

from django.core.management.base import CommandError, CommandParser
from django.utils.translation import gettext as _

TRIAL_OPTIONS = (
    "rate",
    "paths",
    "views",
    "exclude",
    "method",
    "key",
    "algorithm",
    "burst",
    "count_if",
    "penalty",
)


class _Parser(CommandParser):
    def error(self, message: str) -> NoReturn:
        if self.called_from_command_line:
            self.exit(2, f"{self.prog}: {message}\n")  # one line, without the usage
        raise CommandError(message)


class _Once(Action):
    """By default a repeated flag silently replaces the first."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) != self.default:
            parser.error(_("Give %s once. Run the command again for another.") % flag)
        setattr(namespace, self.dest, value)


def add_to(parser: CommandParser) -> None:
    parser.__class__ = _Parser
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, *, listing: bool = False, target: bool | None = None) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.register("action", None, _Once)
        for option in "--settings", "--pythonpath":  # Django has read these, wherever they stand
            sub.add_argument(option, action="store", help=SUPPRESS, default=SUPPRESS)
        if listing:
            sub.add_argument("--json", action="store_true", help=_("print JSON"))
        if target is not None:
            who = sub if name == "reset" else sub.add_mutually_exclusive_group(required=target)
            who.add_argument("--ip", help=_("an address or a network"))
            who.add_argument("--user", help=_("a user's name, email or ID"))
            who.add_argument("--key", help=_("a key's value, such as an API key"))
            who.add_argument("--subject", help=_("a subject, as a denial shows it"))
            sub.add_argument("--policy", default="", help=_("one policy; by default all"))
        return sub

    add("policies", _("List every policy, and where each value comes from."), listing=True)

    sub = add("explain", _("Show what applies to a request, spending nothing."), listing=True)
    sub.add_argument("request", nargs="+", metavar="[METHOD] PATH")
    sub.add_argument("--method", default="GET")
    sub.add_argument("--ip", default="192.0.2.1", help=_("the client's address"))
    sub.add_argument("--user", help=_("a user's name, email or ID"))
    sub.add_argument("--key", default="", help=_("a key's value, such as an API key"))

    block = add("block", _("Refuse a client."), target=True)
    allow = add("allow", _("Lift a client's limits, or give it another rate."), target=True)
    allow.add_argument("--rate", help=_("the rate to give, in place of no limit"))
    for sub in block, allow:
        sub.add_argument(
            "--for", dest="duration", help=_("how long, such as 1h; by default for good")
        )
        sub.add_argument("--note", default="")

    sub = add("unblock", _("Remove a client's blocks."), target=True)
    sub.add_argument("--all", action="store_true", help=_("remove its other overrides too"))
    add("reset", _("Forget what a client has spent."), target=True)

    sub = add("denials", _("List denials, newest first."), listing=True, target=False)
    sub.add_argument("--since", help=_("how far back, such as 2h"))
    sub.add_argument("--limit", default="50")

    sub = add("prune", _("Delete old denials now."))
    sub.add_argument("--days", help=_("the days to keep; by default AUDIT_DAYS"))

    sub = add("replay", _("Run access logs through the policies, or a trial one."), listing=True)
    sub.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help=_("a file, plain or gzip, or - for standard input"),
    )
    for option in TRIAL_OPTIONS:
        sub.add_argument(
            f"--{option.replace('_', '-')}",
            action="append",
            help=_("an option of the trial policy"),
        )
