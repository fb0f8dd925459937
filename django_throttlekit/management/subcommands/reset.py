"""`throttlekit reset`."""

from argparse import ArgumentParser

from django.core.management.base import CommandError
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_throttlekit.management.base import Options, Subcommand, add_client, clients
from django_throttlekit.overrides import editing
from django_throttlekit.support import client_status, resets
from django_throttlekit.support.clients import load, spelled


class Command(Subcommand):
    summary = gettext_lazy("Forget what a client has spent.")
    uses_counters = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_client(parser, several=True)

    def handle(self, options: Options) -> None:
        if not (named := clients(options)):
            raise CommandError(_("Name a client, with --ip, --user, --key or --subject."))
        policy = editing.policy_name(options["policy"]) or None
        also = [
            subject for client in named for subject in client_status.counted_as(load(client[0]))
        ]
        done = resets.reset_clients(named, policy, also, with_quotas=True)
        if done is None:
            raise CommandError(resets.STORE_DOWN)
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
