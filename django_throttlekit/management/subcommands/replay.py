"""`throttlekit replay`."""

import sqlite3
from argparse import ArgumentParser
from datetime import UTC, datetime

from django.core.management.base import CommandError
from django.db import Error
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.management.base import Options, Subcommand
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Snapshot
from django_throttlekit.replay import logs, report
from django_throttlekit.replay.run import Replay
from django_throttlekit.runtime.lifetime import current_runtime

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


class Command(Subcommand):
    summary = gettext_lazy("Run access logs through the policies, or a trial one.")
    prints_json = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "logs",
            nargs="+",
            metavar="LOG",
            help=_("a file, plain or compressed, or - for standard input"),
        )
        for option in TRIAL_OPTIONS:
            parser.add_argument(
                f"--{option.replace('_', '-')}",
                action="append",
                help=_("an option of the trial policy"),
            )

    def handle(self, options: Options) -> None:
        runtime = current_runtime()
        trial = {option: ",".join(options[option]) for option in TRIAL_OPTIONS if options[option]}
        if trial and "rate" not in trial:
            raise CommandError(_("These options describe a trial policy, so give --rate too."))
        if trial:
            where = {} if trial.keys() & {"paths", "views"} else {"paths": "/*"}
            policy = Policy.build("trial", {**where, **trial}, "trial")
            snapshot = Snapshot({"trial": policy}, runtime.loader.check)
        else:
            try:
                snapshot = runtime.loader.load()
            except Error:
                self.stderr.write(
                    _("The database cannot be read, so stored policies are left out.")
                )
                snapshot = runtime.loader.snapshot
        reader = logs.Reader(options["logs"], self._progress)
        replay = Replay(runtime, snapshot, bool(trial))
        try:
            results = replay.run(reader)
        except sqlite3.OperationalError as error:
            reason = _("Replay cannot write its temporary files (%s). Set TMPDIR to a larger disk.")
            raise CommandError(reason % error) from error
        finally:
            self._progress("")
        found = {
            "requests": reader.requests,
            "from": _iso(replay.first),
            "to": _iso(replay.last),
            "unreadable": reader.unreadable,
            "first_unreadable": reader.first_unreadable,
            "late": reader.late,
            **results,
        }
        self.show(found, report.lines(found))

    def _progress(self, text: str) -> None:
        if self.stderr.isatty():
            self.stderr.write(f"\r\x1b[K{text}", str, "")
            self.stderr.flush()


def _iso(ms: int) -> str | None:
    return datetime.fromtimestamp(ms / 1000, UTC).isoformat(timespec="seconds") if ms else None
