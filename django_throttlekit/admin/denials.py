"""The list of denials, its filters, and what can be done with those that an operator selects."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin, messages
from django.contrib.admin.views.main import PAGE_VAR
from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.db.models import Sum
from django.http import HttpRequest, StreamingHttpResponse
from django.utils import timezone
from django.utils.formats import date_format
from django.utils.functional import cached_property
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from django_throttlekit.admin.base import (
    ReadOnlyPage,
    SearchPage,
    policy_label,
    searched_names,
    subject_links,
)
from django_throttlekit.admin.client_actions import add_to_history
from django_throttlekit.audit import export
from django_throttlekit.audit.denial_search import FIELDS, search, user_of
from django_throttlekit.audit.summaries import REFUSED
from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.core.rates import DAY, HOUR, MINUTE
from django_throttlekit.models import Denial
from django_throttlekit.overrides import editing
from django_throttlekit.overrides.effects import states
from django_throttlekit.overrides.index import ANY_POLICY, BLOCK
from django_throttlekit.policies import inventory, subjects
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support import client_status, clients, resets
from django_throttlekit.support.names import names
from django_throttlekit.support.targets import Target, of_subject

MAX_COUNTED = 10_000
MAX_ACTED_ON = 1000
_MAX_CHECKED = 10  # after a reset, so many clients are looked at for what still refuses them
_NAMES_AT_ONCE = 500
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
        times = {name: at and export.local(at) for name, at in self.cleaned_data.items()}
        return SpanForm(initial=times)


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


class CappedPaginator(Paginator):  # type: ignore[type-arg]
    """Stops counting at MAX_COUNTED, since a full count can take longer than the page."""

    @cached_property
    def _found(self) -> int:
        rows: Any = self.object_list
        return int(rows.order_by()[: MAX_COUNTED + 1].count())

    @cached_property
    def count(self) -> int:
        return min(self._found, MAX_COUNTED)

    @property
    def has_more(self) -> bool:
        return self._found > MAX_COUNTED

    def requests(self) -> int:
        rows: Any = self.object_list
        return int(rows.aggregate(total=Sum("count"))["total"] or 0)


@admin.register(Denial)
class DenialAdmin(SearchPage, ReadOnlyPage):
    change_list_template = "throttlekit/admin/denials.html"
    list_display = ["when", "client", "limit", "outcome", "count"]
    list_filter = [OutcomeFilter, SpanFilter, PolicyFilter]
    fields = ["client", "policy_name", *(f for f in FIELDS if f != "policy")]
    readonly_fields = ["client", "policy_name"]
    search_fields = ["subject"]
    search_help_text = _(
        "An address, or a network such as 203.0.113.0/24; a user's name, email or ID; "
        "or a key's value."
    )
    ordering = ["-minute", "-id"]
    sortable_by = ["count"]
    paginator = CappedPaginator
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    actions = ["reset_subjects", "reset_quotas", "block_subjects", "export_csv"]

    @admin.display(description=_("last"))
    def when(self, denial: Denial) -> str:
        return date_format(export.local(denial.last_at), "SHORT_DATETIME_FORMAT")

    @admin.display(description=_("client"))
    def client(self, denial: Any) -> str:
        return _in_lines(*denial.links)

    @admin.display(description=_("policy"))
    def policy_name(self, denial: Denial) -> str:
        return policy_label(denial.policy)

    @admin.display(description=_("policy and request"))
    def limit(self, denial: Denial) -> str:
        reached = ", ".join(filter(None, [policy_label(denial.policy), denial.rate]))
        return _in_lines(reached, f"{denial.method} {denial.route}")

    def get_object(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if denial := super().get_object(request, *args, **kwargs):
            _add_links(request, [denial])
        return denial

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        changelist = super().get_changelist_instance(request)
        _add_links(request, changelist.result_list)
        if changelist.paginator.has_more:  # or django-unfold's header would give the capped count
            changelist.full_result_count = changelist.result_count
        return changelist

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        replaced = (*SpanForm.base_fields, PAGE_VAR)
        context = {
            "title": _("Denials"),
            "span": SpanForm(request.GET).to_show(),
            "kept": [pair for pair in request.GET.items() if pair[0] not in replaced],
        }
        return super().changelist_view(request, {**context, **(extra_context or {})})

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        if search_term.strip():
            queryset = queryset.filter(search(search_term))
        return queryset, False

    def has_reset_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_throttlekit.reset_subject"))

    def has_grant_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_throttlekit.grant_quota"))

    def has_block_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_throttlekit.add_override"))

    def has_export_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_throttlekit.export_denial"))

    def _chosen(self, request: HttpRequest, queryset: Any) -> list[Denial]:
        chosen = list(queryset[: MAX_ACTED_ON + 1])
        if len(chosen) <= MAX_ACTED_ON:
            return chosen
        messages.error(request, gettext("Select at most %d denials.") % MAX_ACTED_ON)
        return []

    @admin.action(description=_("Reset the limits that refused them"), permissions=["reset"])
    def reset_subjects(self, request: HttpRequest, queryset: Any) -> None:
        chosen, done = self._chosen(request, queryset), set[str]()
        for policy, rate in sorted({(row.policy, row.rate) for row in chosen}):
            if not rate or resets.is_quota(policy, rate):
                messages.warning(request, _why_no_reset(policy, rate))
                continue
            rows = [row for row in chosen if (row.policy, row.rate) == (policy, rate)]
            if resets.reset_limit({(r.subject, r.counters) for r in rows}, policy, rate) is None:
                messages.error(request, resets.STORE_DOWN)
                return
            words = gettext("Reset their count of %(rate)s under the policy “%(policy)s”.")
            for subject in {row.subject for row in rows}:
                add_to_history(request, subject, words % {"rate": rate, "policy": policy})
                done.add(subject)
        _report_reset(request, chosen, len(done))

    @admin.action(description=_("Reset their quotas under those policies"), permissions=["grant"])
    def reset_quotas(self, request: HttpRequest, queryset: Any) -> None:
        chosen, done = self._chosen(request, queryset), set[str]()
        for policy in sorted({row.policy for row in chosen}):
            spent = resets.reset_quotas((r.subject for r in chosen if r.policy == policy), policy)
            if spent is None:
                messages.error(request, resets.STORE_DOWN)
                return
            words = gettext("Reset their quota under the policy “%s”.") % policy
            for subject in spent:
                add_to_history(request, subject, words)
                done.add(subject)
        if chosen and not done:
            messages.warning(request, gettext("Nothing was found to reset."))
        _report_reset(request, chosen, len(done))

    @admin.action(description=_("Block the subjects for a day"), permissions=["block"])
    def block_subjects(self, request: HttpRequest, queryset: Any) -> None:
        blocks = []
        note = gettext("Blocked from the list of denials.")
        for subject in sorted({denial.subject for denial in self._chosen(request, queryset)}):
            try:
                of_subject("" if subject == subjects.GLOBAL else subject)
                block, created = editing.put(Target(subject), BLOCK, DAY, note=note)
            except (ValueError, ValidationError):
                words = gettext("%s stands for many clients, and is left alone.")
                messages.warning(request, words % subject)
                continue
            blocks.append(block)
            (self.log_addition if created else self.log_change)(request, block, note)
            add_to_history(request, subject, note)
        count = 0
        for block, state in zip(blocks, states(blocks), strict=True):
            if state.code == "in_force":
                count += 1
            else:
                words = gettext("The block on %s is saved, but refuses nobody.") % block.subject
                messages.warning(request, " ".join([words, *state.notes]))
        if count:
            messages.success(
                request, ngettext("Blocked %d subject.", "Blocked %d subjects.", count) % count
            )

    @admin.action(description=_("Export as CSV"), permissions=["export"])
    def export_csv(self, request: HttpRequest, queryset: Any) -> StreamingHttpResponse:
        chunks = export.csv_chunks([*FIELDS, "name"], _records(queryset, searched_names(request)))
        disposition = {"Content-Disposition": 'attachment; filename="denials.csv"'}
        return StreamingHttpResponse(chunks, export.CONTENT_TYPE, headers=disposition)


def _add_links(request: HttpRequest, rows: Iterable[Any]) -> None:
    """Give each row links to its subject, and to its user and address where those differ."""
    every = [(row, (row.subject, user_of(row), row.ip and f"ip:{row.ip}")) for row in rows]
    named = {each for _row, own in every for each in own if each}
    links = subject_links(request, named, searched_names(request))
    for row, own in every:
        row.links = [links[subject] for subject in dict.fromkeys(own) if subject]


def _in_lines(first: str, *others: str) -> str:
    quiet = format_html_join("", '<div class="tk-quiet">{}</div>', ((line,) for line in others))
    return format_html("<div>{}{}</div>", first, quiet)


def _records(queryset: Any, typed: dict[str, str]) -> Iterator[list[object]]:
    """Each row's `FIELDS`, with its user by name, and then its subject's name."""
    coming = queryset.iterator()
    while batch := list(islice(coming, _NAMES_AT_ONCE)):
        named = names((each for row in batch for each in (row.subject, user_of(row))), typed)
        for row in batch:
            cells = {field: getattr(row, field) for field in FIELDS}
            cells["user"] = named[user_of(row)]
            yield [*cells.values(), named[row.subject]]


def _why_no_reset(policy: str, rate: str) -> str:
    if rate:
        words = gettext("%(rate)s under “%(policy)s” is a quota, whose reset is another action.")
    else:
        words = gettext("Some denials under “%(policy)s” came from no counter, so reset nothing.")
    return words % {"rate": rate, "policy": policy_label(policy)}


def _report_reset(request: HttpRequest, chosen: list[Denial], count: int) -> None:
    if count:
        words = ngettext("Reset %d subject.", "Reset %d subjects.", count)
        messages.success(request, words % count)
    for sentences in _still_refused(chosen, searched_names(request)):
        messages.warning(request, sentences)


def _still_refused(chosen: list[Denial], typed: dict[str, str]) -> Iterator[str]:
    people = list(dict.fromkeys(user_of(denial) or denial.subject for denial in chosen))
    for subject in people[:_MAX_CHECKED]:
        try:
            client = clients.load(Target(subject), typed)
        except ValueError:  # the row of denials for which there was no room
            continue
        if sentences := client_status.of(client).still_refused():
            yield " ".join(sentences)
    if len(people) > _MAX_CHECKED:
        yield gettext("A block or another limit may still hold some. Each client's page says so.")
