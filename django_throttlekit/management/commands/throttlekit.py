"""`manage.py throttlekit`: the admin's operations from a shell, and replay."""

import json
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.core.serializers.json import DjangoJSONEncoder
from django.db import Error
from django.utils.translation import gettext as _

from django_throttlekit import runtime
from django_throttlekit.core import clock
from django_throttlekit.core.rates import parse_duration
from django_throttlekit.db import audit
from django_throttlekit.db.access import moment
from django_throttlekit.errors import ConfigError
from django_throttlekit.management import arguments
from django_throttlekit.models import Denial, Override
from django_throttlekit.operations import denials, overrides, policies, targets
from django_throttlekit.operations.explain import explain
from django_throttlekit.policies.options import METHODS, choice, whole
from django_throttlekit.policies.policy import Policy
from django_throttlekit.policies.snapshot import Snapshot
from django_throttlekit.replay import logs, report
from django_throttlekit.replay.run import Replay


class Command(BaseCommand):
    help = "Shows and changes rate limits, and replays access logs through them."

    def add_arguments(self, parser: CommandParser) -> None:
        arguments.add_to(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        self._json = options.get("json", False)
        try:
            getattr(self, f"_{options['command']}")(options)
        except ValidationError as error:
            raise CommandError(" ".join(error.messages)) from error
        except ConfigError as error:
            raise CommandError(error.text) from error
        except (ValueError, logs.LogError) as error:
            raise CommandError(error) from error
        except Error as error:
            reason = _("The database cannot be used (%s). Is it up, and has migrate run?")
            raise CommandError(reason % str(error).splitlines()[0]) from error

    def _show(self, data: Any, lines: Iterable[str]) -> None:
        if self._json:
            self.stdout.write(json.dumps(data, cls=DjangoJSONEncoder, indent=2))
            return
        for line in lines:
            # Stored text must not be able to drive the terminal.
            self.stdout.write(
                "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line.rstrip())
            )

    def _say(self, *lines: str) -> None:
        self._show(None, lines)

    def _policies(self, options: dict[str, Any]) -> None:
        data, lines = [], []
        for entry in policies.listing():
            values = {
                o: {"value": value, "source": source}
                for o, (value, source) in entry.options.items()
            }
            data.append({**entry._asdict(), "options": values})
            lines.append(f"{entry.name} [{entry.state}] {' '.join(entry.words)} {entry.problem}")
            lines += [f"  {o}: {value} ({source})" for o, (value, source) in entry.options.items()]
        self._show(data, lines or [_("There are no policies yet.")])

    def _explain(self, options: dict[str, Any]) -> None:
        *given, path = options["request"]
        method = choice(" ".join(given) or options["method"], [name.lower() for name in METHODS])
        user = options["user"] and targets.one_user(options["user"])
        found = explain(method, path, options["ip"], user, options["key"])
        data: dict[str, Any] = {
            **found._asdict(),
            "block": found.block and found.block._asdict(),
            "policies": [],
        }
        lines = [
            f"{method.upper()} {path}: {found.outcome} {found.block.subject if found.block else ''}"
        ]
        for applied in found.policies:
            rule, limits = applied.override, [left._asdict() for left in applied.limits]
            data["policies"].append(
                {**applied._asdict(), "override": rule and rule._asdict(), "limits": limits}
            )
            lines.append(
                f"{applied.policy} ({applied.subject}) {_('dry run') if applied.dry_run else ''}"
            )
            if rule:
                lines.append("  " + _("Override: %(action)s %(subject)s %(rate)s") % rule._asdict())
            for left in limits:
                wait = _("Free in %.0f s.") % left["retry_after"] if left["retry_after"] else ""
                lines.append(
                    "  " + _("%(words)s %(remaining)d of %(limit)d left.") % left + f" {wait}"
                )
        self._show(data, lines)

    def _block(self, options: dict[str, Any]) -> None:
        self._override(options, Override.Action.BLOCK)

    def _allow(self, options: dict[str, Any]) -> None:
        self._override(
            options, Override.Action.ALLOW if options["rate"] is None else Override.Action.RATE
        )

    def _override(self, options: dict[str, Any], action: str) -> None:
        subject, alias = _target(options)
        duration = options["duration"]
        override = Override(
            action=action,
            subject=subject,
            alias=alias,
            policy=options["policy"],
            rate=options.get("rate") or "",
            expires_at=None
            if duration is None
            else moment(clock.now() + _read("--for", parse_duration, duration)),
            note=options["note"],
        )
        overrides.validate(override)
        override.save()
        end = (
            _("until %s") % denials.local(override.expires_at).isoformat(" ", "seconds")
            if override.expires_at
            else _("with no end")
        )
        self._say(
            f"{override} ({override.policy or _('all policies')}), {end}",
            *overrides.caveats(override),
        )

    def _unblock(self, options: dict[str, Any]) -> None:
        target, policy = _target(options), overrides.policy_name(options["policy"])
        found = Override.objects.filter(
            overrides.naming(target), **({"policy": policy} if policy else {})
        )
        removed, _counts = (found if options["all"] else found.filter(action="block")).delete()
        blocks = Override.objects.live().filter(
            action="block", subject__startswith="ip:", subject__contains="/"
        )
        wider = [b.subject for b in blocks if denials.inside(target.subject, b.subject)]
        still = _("It is inside a blocked network: %s.") % ", ".join(wider) if wider else ""
        if not removed:
            raise CommandError(f"{_('%s has no such override.') % target.subject} {still}".strip())
        self._say(
            _("Removed for %(subject)s: %(count)d.") % {"subject": target.subject, "count": removed}
            + f" {still}"
        )

    def _reset(self, options: dict[str, Any]) -> None:
        if not (clients := _clients(options)):
            raise CommandError(_("Name a client, with --ip, --user, --key or --subject."))
        done = denials.reset_clients(clients, overrides.policy_name(options["policy"]) or None)
        if done is None:
            raise CommandError(denials.STORE_DOWN)
        nothing = _(
            "Nothing was found to reset. An address in a network, or a key with several parts, is "
            "found by its denials. Without one, name each part, as in --ip ADDRESS --key VALUE."
        )
        self._say(*[_("Reset %s.") % subject for subject in done] or [nothing])

    def _denials(self, options: dict[str, Any]) -> None:
        rows = Denial.objects.order_by("-minute", "-id")
        for client in _clients(options):
            rows = rows.filter(denials.about_any(client))
        if policy := overrides.policy_name(options["policy"]):
            rows = rows.filter(policy=policy)
        if options["since"] is not None:
            rows = rows.filter(
                last_at__gte=moment(
                    clock.now() - _read("--since", parse_duration, options["since"])
                )
            )
        data = list(
            rows.values(*denials.FIELDS)[: _read("--limit", whole, options["limit"], 1, 10**6)]
        )
        line = "{last_at:%Y-%m-%d %H:%M:%S%z}  {outcome}  {count}x  {policy}  {rate}  {subject}"
        line += "  {method} {route}"
        self._show(
            data,
            [line.format(**{k: denials.local(v) for k, v in row.items()}) for row in data]
            or [_("No denials.")],
        )

    def _prune(self, options: dict[str, Any]) -> None:
        given = options["days"]
        days = (
            runtime.current().config.audit_days
            if given is None
            else _read("--days", whole, given, 0, 3660)
        )
        total = sum(iter(lambda: audit.prune(days, audit.PRUNE_BATCH), 0))
        self._say(_("Denials deleted: %d.") % total)

    def _replay(self, options: dict[str, Any]) -> None:
        live = runtime.current()
        trial = {
            option: ",".join(options[option])
            for option in arguments.TRIAL_OPTIONS
            if options[option]
        }
        if trial and "rate" not in trial:
            raise CommandError(_("These options describe a trial policy, so give --rate too."))
        if trial:
            where = {} if trial.keys() & {"paths", "views"} else {"paths": "/*"}
            policy = Policy.build("trial", {**where, **trial}, "trial")
            snapshot = Snapshot({"trial": policy}, live.loader.check)
        else:
            try:
                snapshot = live.loader.load()
            except Error:
                self.stderr.write(
                    _("The database cannot be read, so stored policies are left out.")
                )
                snapshot = live.loader.snapshot
        reader, replay = logs.Reader(options["logs"]), Replay(live, snapshot, bool(trial))
        results = replay.run(reader, self._progress)
        self._progress(0)
        found = {
            "requests": reader.lines - reader.unreadable,
            "from": _iso(replay.first),
            "to": _iso(replay.last),
            "unreadable": reader.unreadable,
            "first_unreadable": reader.first_unreadable,
            "late": replay.late,
            **results,
        }
        self._show(found, report.lines(found))

    def _progress(self, count: int) -> None:
        if self.stderr.isatty():
            self.stderr.write("\r\x1b[K" + (_("%d requests...") % count if count else ""), str, "")
            self.stderr.flush()


def _target(options: dict[str, Any]) -> targets.Target:
    return next(
        read(options[kind]) for kind, read in targets.READERS.items() if options[kind] is not None
    )


def _clients(options: dict[str, Any]) -> list[list[targets.Target]]:
    """For each flag that is given, the subjects that it may be counted as."""
    return [
        targets.of_account(targets.one_user(given)) if kind == "user" else [read(given)]
        for kind, read in targets.READERS.items()
        if (given := options[kind]) is not None
    ]


def _read(flag: str, reader: Callable[..., int], text: str, *bounds: int) -> int:
    try:
        return reader(text, *bounds)
    except ValueError as error:
        raise ValueError(f"{flag} {text!r}: {error}") from None


def _iso(ms: int) -> str | None:
    return datetime.fromtimestamp(ms / 1000, UTC).isoformat() if ms else None
