"""What a client's page can do, and the history of it in the admin's log.

Each action is a form, with a permission and a `run`.
"""

from functools import cached_property
from typing import Any, NamedTuple
from uuid import uuid4

from django import forms
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_throttlekit import models
from django_throttlekit.core.rates import MAX_QUOTA, parse_duration
from django_throttlekit.models import Override, QuotaGrant
from django_throttlekit.overrides import editing
from django_throttlekit.overrides.effects import describe, state
from django_throttlekit.policies import inventory
from django_throttlekit.quotas import operations as quotas
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support import client_status, erasure, resets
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

    def __init__(self, client: ClientProfile, operator: Any, data: Any = None) -> None:
        super().__init__(data, auto_id=f"{type(self).__name__.lower()}_%s")
        self.client, self.operator = client, operator

    @classmethod
    def is_open_to(cls, operator: Any) -> bool:
        return bool(operator.has_perm(f"django_throttlekit.{cls.permission}"))

    def run(self) -> Done:
        """Do the action, once the form is valid. Raises ValidationError or ValueError."""
        raise NotImplementedError


class Reset(Action):
    """Resets all the client's counters, those of one policy, or one limit. Quotas stay."""

    permission, frees = "reset_subject", True
    subject = forms.CharField(required=False, max_length=200)
    policy = forms.CharField(required=False, max_length=200)
    rate = forms.CharField(required=False, max_length=64)

    def run(self) -> Done:
        subject, policy, rate = map(self.cleaned_data.get, ("subject", "policy", "rate"))
        if not (subject and policy):
            also = client_status.counted_as(self.client)
            spent = resets.reset_clients([self.client.targets], also=also, with_quotas=False)
            return _after_reset(spent, gettext("Reset their counters."))
        if rate:
            spent = resets.reset_limit([(subject, "")], policy, rate)
        else:
            spent = resets.reset_clients([[Target(subject)]], policy, with_quotas=False)
        words = gettext("Reset the counters of %(subject)s under the policy “%(policy)s”.")
        return _after_reset(spent, words % self.cleaned_data)


class ResetQuota(Action):
    permission, frees = "grant_quota", True
    subject = forms.CharField(max_length=200)
    policy = forms.CharField(max_length=200)

    def run(self) -> Done:
        spent = resets.reset_quotas([self.cleaned_data["subject"]], self.cleaned_data["policy"])
        words = gettext("Reset the quota of %(subject)s under the policy “%(policy)s”.")
        return _after_reset(spent, words % self.cleaned_data)


def _after_reset(spent: list[str] | None, words: str) -> Done:
    if spent is None:
        return Done(str(resets.STORE_DOWN), changed=False)
    return Done(words) if spent else Done(gettext("Nothing was found to reset."), changed=False)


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

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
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
        fields = {name: data[name] for name in ("policy", "rate", "note")}
        override, created = editing.put(self.client.target, data["action"], data["lasts"], **fields)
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
        if row.banned_by:
            words = gettext("Lifted the ban on %s, and reset the counter behind it.") % row.subject
        else:
            words = gettext("Deleted the override: %s.") % describe(row.rule())
        return Done(words, deleted=row)


class Grant(Action):
    permission, frees = "grant_quota", True
    policy = forms.CharField(label=_("Policy"), max_length=200, widget=forms.Select)
    amount = forms.IntegerField(label=_("Amount"), min_value=1, max_value=MAX_QUOTA)
    lasting = forms.ChoiceField(
        label=_("Lasts"),
        choices=[("", _("Until this period ends")), ("yes", _("Until it is spent"))],
        required=False,
    )
    # New each time the form is shown, so that a double click grants once.
    reference = forms.UUIDField(initial=uuid4, widget=forms.HiddenInput)

    def run(self) -> Done:
        data = self.cleaned_data
        policy, amount, lasting = data["policy"], data["amount"], bool(data["lasting"])
        reference = str(data["reference"])
        if not quotas.grant(self.client.subject, policy, amount, reference, lasting=lasting):
            return Done(gettext("That grant was made already."), changed=False)
        if lasting:
            words = gettext("Granted %(amount)d under the policy “%(policy)s”, which never lapses.")
        else:
            words = gettext("Granted %(amount)d under the policy “%(policy)s”, for this period.")
        return Done(words % data)


class Revoke(Action):
    permission = "grant_quota"
    grant = forms.IntegerField(min_value=0, max_value=2**63 - 1)

    def run(self) -> Done:
        theirs = client_status.of(self.client).billed_as
        made = QuotaGrant.objects.filter(pk=self.cleaned_data["grant"], subject__in=theirs).first()
        if not (made and (taken := quotas.revoke(made))):
            return Done(gettext("Nothing is left of that grant."), changed=False)
        words = gettext("Took back %(taken)d of a grant of %(amount)d under “%(policy)s”.")
        return Done(words % {"taken": taken, "amount": made.amount, "policy": made.policy})


class Erase(Action):
    permission = "erase_client"
    sure = forms.BooleanField(label=_("I know that this cannot be undone"))

    @cached_property
    def at_stake(self) -> list[str]:
        return list(erasure.at_stake(self.client))

    @property
    def is_allowed(self) -> bool:
        """Erasing what was used gives a quota back, and erasing credit takes it away."""
        return not self.at_stake or Grant.is_open_to(self.operator)

    def run(self) -> Done:
        if not self.is_allowed:
            raise ValueError(gettext("Nothing was erased."))
        return Done(erasure.erase(self.client))


ACTIONS: dict[str, type[Action]] = {
    "reset": Reset,
    "reset_quota": ResetQuota,
    "override": AddOverride,
    "lift": Lift,
    "grant": Grant,
    "revoke": Revoke,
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
