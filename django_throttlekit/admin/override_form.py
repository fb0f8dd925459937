"""The form of an override."""

import copy
from contextlib import suppress
from datetime import datetime, time, timedelta
from typing import Any

from django import forms
from django.contrib.admin.widgets import AdminSplitDateTime
from django.utils.translation import gettext_lazy as _

from django_throttlekit.admin.editing import EditForm
from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import parse_duration
from django_throttlekit.overrides import editing
from django_throttlekit.overrides.effects import describe
from django_throttlekit.policies.editing.policy_text import tidy
from django_throttlekit.support import targets

DOUBLE_CLICK = timedelta(seconds=10)


class EndField(forms.SplitDateTimeField):
    """A date with no time stands for the end of that day."""

    widget = AdminSplitDateTime

    def compress(self, data_list: Any) -> datetime | None:
        if data_list and data_list[0] and data_list[1] is None:
            data_list = [data_list[0], time(23, 59, 59)]
        return super().compress(data_list)


class OverrideForm(EditForm):
    repeats = False  # whether saving it only repeated what was saved a moment ago

    kind = forms.ChoiceField(
        label=_("Applies to"),
        choices=[
            ("ip", _("An address or network")),
            ("user", _("A user, by name, email or ID")),
            ("key", _("A key's value, such as an API key")),
            ("subject", _("A subject, as a denial shows it")),
        ],
    )
    who = forms.CharField(
        label=_("Who"),
        max_length=10_000,
        help_text=_("Of a key's value, only a digest is stored."),
        widget=forms.TextInput({"class": "vTextField", "autocomplete": "off"}),
    )
    duration = forms.ChoiceField(
        label=_("Lasts"),
        required=False,
        choices=[
            ("", _("Until the date below, if any")),
            ("15min", _("For 15 minutes")),
            ("1h", _("For an hour")),
            ("1d", _("For a day")),
            ("7d", _("For a week")),
            ("30d", _("For 30 days")),
        ],
    )
    expires_at = EndField(
        label=_("Expires"),
        required=False,
        help_text=_(
            "Blank for no end. With no time, it lasts through that day. "
            "A block answers 429 if it has an end, else 403."
        ),
    )

    class Meta:
        help_texts = {
            "policy": _("The name of one policy, or blank for all."),
            "rate": _("For another rate only, such as 1000/min."),
        }
        widgets = {"note": forms.Textarea({"rows": 3, "class": "vLargeTextField"})}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._before = copy.copy(self.instance)
        if self.instance.pk:
            self.initial.update(kind="subject", who=self.instance.subject)
        if self.instance.expires_at:
            self.initial["expires_at"] = editing.showable(self.instance.expires_at)
        self._conflict = []
        if self.instance.pk and "action" in self.fields:  # a viewer's form has no inputs
            self._present = self._as_inputs()
            self._show()
            self._conflict = self._take_in_changes()

    def _as_inputs(self) -> dict[str, str]:
        names = "action", "kind", "who", "policy", "rate", "note"
        found = {name: tidy(self.initial[name]) for name in names}
        widget: Any = self.fields["expires_at"].widget
        parts = zip(widget.widgets, widget.decompress(self.initial["expires_at"]), strict=True)
        for number, (part, value) in enumerate(parts):
            found[f"expires_at_{number}"] = part.format_value(value) or ""
        return found

    def _would_change(self) -> bool:
        """A duration is an edit too, unless the first half of a double click has just saved it."""
        with suppress(ValueError):
            asked = moment(clock.now() + parse_duration(self.data.get("duration", "")))
            if not self._before.expires_at or abs(asked - self._before.expires_at) > DOUBLE_CLICK:
                return True
        return super()._would_change()

    def clean(self) -> Any:
        data, override = self.cleaned_data, self.instance
        if self._conflict:
            now = _("It is now: %s.") % describe(self._before.rule())
            note = [_("Its note says: %s") % self._before.note] if "note" in self._conflict else []
            self._hold_back([now, *note])
        if "kind" in data and "who" in data and {"kind", "who"} & {*self.changed_data}:
            try:
                override.subject, override.alias = targets.READERS[data["kind"]](data["who"])
            except ValueError as error:
                self.add_error("who", str(error))
        override.expires_at = self._end()
        override.policy = data.get("policy", "")
        if "action" in data and "rate" in data:
            override.action, override.rate = data["action"], data["rate"]
        try:
            editing.validate(override, self._before)
        except forms.ValidationError as error:
            for field, reasons in error.error_dict.items():
                self.add_error("who" if field == "subject" else field, reasons)
        data.update(policy=override.policy, expires_at=override.expires_at)
        return data

    def _end(self) -> datetime | None:
        typed: datetime | None = self.cleaned_data.get("expires_at")
        if duration := self.cleaned_data.get("duration"):
            if typed and "expires_at" in self.changed_data:
                self.add_error("duration", _("Choose how long it lasts or give a date, not both."))
            return moment(clock.now() + parse_duration(duration))
        return typed if "expires_at" in self.changed_data else self._before.expires_at
