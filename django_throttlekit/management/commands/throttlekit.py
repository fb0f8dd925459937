"""`manage.py throttlekit`, which runs the classes in `management/subcommands`."""

from argparse import SUPPRESS, Action
from typing import Any, NoReturn

from django.core.exceptions import ValidationError
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error
from django.utils.translation import gettext as _

from django_throttlekit.errors import ConfigError
from django_throttlekit.management.base import Subcommand
from django_throttlekit.management.subcommands import (
    clients,
    overrides,
    policies,
    quotas,
    replay,
    upkeep,
)
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.stores.embedded.store import EmbeddedStore

# Each is run by its name in lower case.
_CLASSES: list[type[Subcommand]] = [
    *(clients.Denials, clients.Explain, clients.Reset, clients.Erase),
    *(overrides.Block, overrides.Allow, overrides.Unblock),
    *(policies.Policies, policies.Disable, policies.Enable),
    *(quotas.Grant, quotas.Revoke, quotas.Usage),
    *(replay.Replay, upkeep.Doctor, upkeep.Prune),
]
_SUBCOMMANDS = {each.__name__.lower(): each for each in _CLASSES}


class _Parser(CommandParser):
    def error(self, message: str) -> NoReturn:
        if self.called_from_command_line:
            self.exit(2, f"{self.prog}: {message}\n")  # one line, without the usage
        raise CommandError(message)


class _Once(Action):
    """Refuses a repeated flag, which argparse would let replace the first in silence."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) != self.default:
            parser.error(_("Give %s once. Run the command again for another.") % flag)
        setattr(namespace, self.dest, value)


class Command(BaseCommand):
    help = "Shows and changes rate limits, and replays access logs through them."

    def add_arguments(self, parser: CommandParser) -> None:
        parsers = parser.add_subparsers(dest="command", required=True, parser_class=_Parser)
        for name in sorted(_SUBCOMMANDS):
            command = _SUBCOMMANDS[name](self.stdout, self.stderr)
            summary = str(command.summary)
            own = parsers.add_parser(name, help=summary, description=summary)
            own.register("action", None, _Once)
            for option in "--settings", "--pythonpath":  # Django reads these wherever they stand
                own.add_argument(option, action="store", help=SUPPRESS, default=SUPPRESS)
            if command.prints_json:
                own.add_argument("--json", action="store_true", help=_("print JSON"))
            command.add_arguments(own)

    def handle(self, *args: Any, **options: Any) -> None:
        command = _SUBCOMMANDS[options["command"]](self.stdout, self.stderr)
        command.json = options.get("json", False)
        try:
            if command.uses_counters:
                _require_the_workers_store()
            command.handle(options)
        except ValidationError as error:
            raise CommandError(" ".join(error.messages)) from error
        except ConfigError as error:
            raise CommandError(error.text) from error
        except ValueError as error:
            raise CommandError(error) from error
        except Error as error:
            reason = _("The database cannot be used (%s). Is it up, and has migrate run?")
            raise CommandError(reason % str(error).splitlines()[0]) from error


def _require_the_workers_store() -> None:
    """Refuse to run as another system user, whose embedded store no worker uses."""
    store = current_runtime().stores.primary.store
    if isinstance(store, EmbeddedStore) and (fault := store.foreign_file()):
        raise ValueError(fault)
