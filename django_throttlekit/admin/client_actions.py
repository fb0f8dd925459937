"""What a client's page can do, and the history of it in the admin's log.

Each action is a form, with a permission and a `run`.
"""

from typing import Any, NamedTuple
from uuid import uuid4

from django import forms
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_throttlekit import models
from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import MAX_QUOTA, parse_duration
from django_throttlekit.models import Override
from django_throttlekit.overrides import editing
from django_throttlekit.overrides.effects import describe, state
from django_throttlekit.policies import inventory
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support import client_status, clients, resets
from django_throttlekit.support.clients import ClientProfile
from django_throttlekit.support.targets import Target

_HISTORY = 10  # the entries that a page shows


class Done(NamedTuple):
    words: str  # for the message, and for the history
    changed: bool = True
    warnings: tuple[str, ...] = ()
    added: Override | None = None
    deleted: Override | None = None


class Action(forms.Form):
    permission: str
    frees = False  # whether an operator expects the client to get through afterwards

    def __init__(self, client: ClientProfile, data: Any = None) -> None:
        super().__init__(data, auto_id=f"{type(self).__name__.lower()}_%s")
        self.client = client

    def run(self) -> Done:
        """Do the action, once the form is valid. Raises ValidationError or ValueError."""
        raise NotImplementedError


class Reset(Action):
    """Resets all the client's counters, or those of one subject under one policy."""

    permission, frees = "reset_subject", True
    subject = forms.CharField(required=False, max_length=200)
    policy = forms.CharField(required=False, max_length=200)

    def run(self) -> Done:
        subject, policy = self.cleaned_data["subject"], self.cleaned_data["policy"]
        if subject:
            spent = resets.reset_clients([[Target(subject)]], policy or None)
        else:
            spent = resets.reset_clients(
                [self.client.targets], also=client_status.counted_as(self.client)
            )
        if spent is None:
            return Done(str(resets.STORE_DOWN), changed=False)
        if not spent:
            return Done(gettext("Nothing was found to reset."), changed=False)
        if subject and policy:
            words = gettext("Reset the counters of %(subject)s under the policy “%(policy)s”.")
            return Done(words % self.cleaned_data)
        return Done(gettext("Reset their counters."))


class AddOverride(Action):
    permission = "add_override"
    action = forms.ChoiceField(label=_("Action"), choices=Override.Action.choices)
    policy = forms.ChoiceField(label=_("Policy"), required=False)
    rate = forms.CharField(
        label=_("Rate"),
        required=False,
        max_length=500,
        help_text=_("For another rate only, such as 1000/min."),
    )
    lasts = forms.CharField(
        label=_("Lasts"),
        required=False,
        initial="1d",
        help_text=_("Such as 30min, 1h or 7d. Blank for no end."),
    )
    note = forms.CharField(label=_("Note"), required=False, max_length=1000)

    def __init__(self, client: ClientProfile, data: Any = None) -> None:
        super().__init__(client, data)
        policies = inventory.in_force(current_runtime().loader.snapshot)
        names = dict.fromkeys(policy.name for policy in policies)
        field: Any = self.fields["policy"]
        field.choices = [("", _("All policies")), *((name, name) for name in names)]

    def clean_lasts(self) -> int | None:
        try:
            return parse_duration(text) if (text := self.cleaned_data["lasts"]) else None
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None

    def run(self) -> Done:
        data = self.cleaned_data
        new = Override(
            **self.client.target._asdict(),
            **{name: data[name] for name in ("action", "policy", "rate", "note")},
            expires_at=data["lasts"] and moment(clock.now() + data["lasts"]),
        )
        override, created = editing.put(new)
        self.frees = override.action != Override.Action.BLOCK
        words = gettext("Saved the override: %s.") % describe(override.rule())
        return Done(
            words, warnings=tuple(state(override).notes), added=override if created else None
        )


class Lift(Action):
    permission, frees = "delete_override", True
    override = forms.IntegerField(min_value=0, max_value=2**63 - 1)

    def run(self) -> Done:
        if not (row := Override.objects.filter(pk=self.cleaned_data["override"]).first()):
            return Done(gettext("That override is gone already."), changed=False)
        Override.objects.filter(pk=row.pk).delete()
        return Done(gettext("Deleted the override: %s.") % describe(row.rule()), deleted=row)


class Grant(Action):
    permission, frees = "grant_quota", True
    policy = forms.CharField(label=_("Policy"), max_length=200, widget=forms.Select)
    amount = forms.IntegerField(label=_("Amount"), min_value=1, max_value=MAX_QUOTA)
    # New each time the form is shown, so that a double click grants once.
    reference = forms.UUIDField(initial=uuid4, widget=forms.HiddenInput)

    def run(self) -> Done:
        data = self.cleaned_data
        row = quotas.grant(
            self.client.subject, data["policy"], data["amount"], str(data["reference"])
        )
        if not row:
            return Done(gettext("That grant was made already."), changed=False)
        words = gettext("Granted %(amount)d more under the policy “%(policy)s”, for this period.")
        return Done(words % data)


class Erase(Action):
    permission = "erase_client"
    sure = forms.BooleanField(label=_("I know that this cannot be undone"))

    def run(self) -> Done:
        return Done(clients.erase(self.client))


ACTIONS: dict[str, type[Action]] = {
    "reset": Reset,
    "override": AddOverride,
    "lift": Lift,
    "grant": Grant,
    "erase": Erase,
}


def add_to_history(request: Any, subject: str, words: str) -> None:
    """Log an action under the subject, and not the name, which an erasure would leave behind."""
    LogEntry.objects.create(
        user_id=request.user.pk,
        content_type=_content_type(),
        object_id=subject,
        object_repr=subject,
        action_flag=CHANGE,
        change_message=words,
    )


def history_of(subject: str) -> list[LogEntry]:
    entries = LogEntry.objects.filter(content_type=_content_type(), object_id=subject)
    return list(entries.select_related("user").order_by("-pk")[:_HISTORY])


def _content_type() -> ContentType:
    return ContentType.objects.get_for_model(models.Client, for_concrete_model=False)
