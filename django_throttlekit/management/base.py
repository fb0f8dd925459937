"""What the subcommands share: printing, and the flags that name a client."""

import json
from argparse import ArgumentParser
from collections.abc import Callable, Iterable
from typing import Any

from django.core.management.base import OutputWrapper
from django.core.serializers.json import DjangoJSONEncoder
from django.utils.translation import gettext as _

from django_throttlekit.support import targets

Options = dict[str, Any]


class Subcommand:
    summary: Any  # one translatable sentence, for --help
    prints_json = False  # whether it takes --json
    uses_counters = False  # whether it must run with the same store as the workers

    def __init__(self, stdout: OutputWrapper, stderr: OutputWrapper) -> None:
        self.stdout, self.stderr, self.json = stdout, stderr, False

    def add_arguments(self, parser: ArgumentParser) -> None:
        """Add its own flags."""

    def handle(self, options: Options) -> None:
        """Run the subcommand. A ValueError becomes a one-line message."""
        raise NotImplementedError

    def show(self, data: object, lines: Iterable[str]) -> None:
        if self.json:
            self.stdout.write(json.dumps(data, cls=DjangoJSONEncoder, indent=2))
            return
        for line in lines:
            # Stored text must not be able to drive the terminal.
            self.stdout.write(
                "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line.rstrip())
            )

    def say(self, *lines: str) -> None:
        self.show(None, lines)


def add_client(parser: ArgumentParser, *, required: bool = True, several: bool = False) -> None:
    """The flags that name a client, and --policy. With `several`, they can be combined."""
    who = parser if several else parser.add_mutually_exclusive_group(required=required)
    who.add_argument("--ip", help=_("an address or a network"))
    who.add_argument("--user", help=_("a user's name, email or ID"))
    who.add_argument("--key", help=_("a key's value, such as an API key"))
    who.add_argument("--subject", help=_("a subject, as a denial shows it"))
    parser.add_argument("--policy", default="", help=_("one policy; by default all"))


def target(options: Options) -> targets.Target:
    """The subject that the one flag names."""
    return clients(options)[0][0]


def clients(options: Options) -> list[list[targets.Target]]:
    """For each flag that is given, the subjects that it may be counted as."""
    return [
        targets.of_account(targets.one_user(given)) if kind == "user" else [reader(given)]
        for kind, reader in targets.READERS.items()
        if (given := options[kind]) is not None
    ]


def read(flag: str, reader: Callable[..., int], text: str, *bounds: int) -> int:
    try:
        return reader(text, *bounds)
    except ValueError as error:
        raise ValueError(f"{flag} {text!r}: {error}") from None
