"""Replaying access logs through the policies."""

import sqlite3
from argparse import ArgumentParser

from django.db import Error
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.management.base import Options, Subcommand
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Snapshot
from django_throttlekit.replay import logs, report, run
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


class Replay(Subcommand):
    summary = gettext_lazy("Run access logs through the policies, or a trial one.")
    prints_json = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        source = _("a file, plain or compressed, or - for standard input")
        parser.add_argument("logs", nargs="+", metavar="LOG", help=source)
        parser.add_argument(
            "--logged-address",
            action="store_true",
            help=_("count by each line's own address if the log lacks CLIENT_IP_HEADER"),
        )
        for option in TRIAL_OPTIONS:
            flag = f"--{option.replace('_', '-')}"
            parser.add_argument(flag, action="append", help=_("an option of the trial policy"))

    def handle(self, options: Options) -> None:
        runtime = current_runtime()
        trial = {option: ",".join(options[option]) for option in TRIAL_OPTIONS if options[option]}
        if trial and "rate" not in trial:
            raise ValueError(_("These options describe a trial policy, so give --rate too."))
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
        header = runtime.addressing.header.removeprefix("HTTP_")
        reader = logs.Reader(options["logs"], header, self._progress)
        # The proxy that writes the log adds its own peer to X-Forwarded-For, so that is not needed.
        is_needed = header != "X_FORWARDED_FOR" and not options["logged_address"]
        needed = runtime.config.client_ip_header if is_needed else ""
        replay = run.Replay(runtime, snapshot, reader, trial=bool(trial), needed_header=needed)
        try:
            results = replay.run()
        except sqlite3.OperationalError as error:
            reason = _("Replay cannot write its temporary files (%s). Set TMPDIR to a larger disk.")
            raise ValueError(reason % error) from error
        finally:
            self._progress("")
        self.show(results, report.lines(results))

    def _progress(self, text: str) -> None:
        if self.stderr.isatty():
            self.stderr.write(f"\r\x1b[K{text}", str, "")
            self.stderr.flush()
