"""The filters of the list of denials."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from django_throttlekit.admin.base import policy_label
from django_throttlekit.audit.export import local
from django_throttlekit.audit.summaries import REFUSED
from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import DAY, HOUR, MINUTE
from django_throttlekit.models import Denial
from django_throttlekit.overrides.precedence import ANY_POLICY
from django_throttlekit.policies import inventory
from django_throttlekit.runtime.lifetime import current_runtime

_SPANS = {HOUR: _("Last hour"), DAY: _("Last 24 hours"), 7 * DAY: _("Last 7 days")}


class _TextFilter(admin.SimpleListFilter):
    def value(self) -> str | None:
        """The chosen text, without the NUL characters that PostgreSQL refuses."""
        text = super().value()
        return text and text.replace("\0", "\N{REPLACEMENT CHARACTER}")


class PolicyFilter(_TextFilter):
    """Lists the policies in force. Asking the table for its names would read all of it."""

    title, parameter_name = _("policy"), "policy"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        names = {policy.name for policy in inventory.in_force(current_runtime().loader.snapshot)}
        names.update(filter(None, [ANY_POLICY, self.value()]))
        return [(name, policy_label(name)) for name in sorted(names)]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(policy=self.value()) if self.value() else queryset


class OutcomeFilter(_TextFilter):
    title, parameter_name = _("outcome"), "outcome"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("refused", _("Refused, but not shed")), *Denial.Outcome.choices]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        outcomes = REFUSED if self.value() == "refused" else [self.value()]
        return queryset.filter(outcome__in=outcomes) if self.value() else queryset


class _Minute(forms.DateTimeField):
    """A time without its seconds, since a row of denials covers a whole minute."""

    widget = forms.DateTimeInput({"type": "datetime-local"}, "%Y-%m-%dT%H:%M")

    def to_python(self, value: Any) -> datetime | None:
        when: datetime | None = super().to_python(value)
        if when and not 1970 <= when.year < 9999:
            raise forms.ValidationError(self.error_messages["invalid"])
        if when and when.tzinfo and not settings.USE_TZ:
            when = timezone.make_naive(when)
        return when and when.replace(second=0, microsecond=0)


class SpanForm(forms.Form):
    since = _Minute(label=_("From"), required=False)
    until = _Minute(label=_("Before"), required=False)

    def clean(self) -> Any:
        since, until = map(self.cleaned_data.get, ("since", "until"))
        if since and until and until <= since:
            raise forms.ValidationError(_("The span must end after it starts."))
        return self.cleaned_data

    def to_show(self) -> "SpanForm":
        """The form, with its times in the current zone and as the browser's inputs take them."""
        if not self.is_valid():
            return self
        return SpanForm(initial={name: at and local(at) for name, at in self.cleaned_data.items()})


class SpanFilter(admin.SimpleListFilter):
    """Any span of time. The form above the list sets the same two parameters."""

    title, parameter_name = _("time"), "since"

    def __init__(self, request: HttpRequest, params: Any, *args: Any) -> None:
        super().__init__(request, params, *args)
        self._form = SpanForm(request.GET)
        if until := params.pop("until", None):
            self.used_parameters["until"] = until[-1]

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        now = clock.now() // MINUTE * MINUTE
        return [(moment(now - span).isoformat(), name) for span, name in _SPANS.items()]

    def expected_parameters(self) -> list[Any]:
        return list(SpanForm.base_fields)

    def choices(self, changelist: Any) -> Iterator[Any]:
        spans = [({"since": since}, name) for since, name in self.lookup_choices]
        for parameters, name in ({}, _("Any time")), *spans:
            yield {
                "selected": parameters == self.used_parameters,
                "query_string": changelist.get_query_string(parameters, self.expected_parameters()),
                "display": name,
            }

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        if not self._form.is_valid():
            return queryset.none()
        times = self._form.cleaned_data
        bounds = {"minute__gte": times["since"], "minute__lt": times["until"]}
        return queryset.filter(**{lookup: when for lookup, when in bounds.items() if when})
