"""The list of denials."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.contrib.admin.views.main import PAGE_VAR
from django.core.paginator import Paginator
from django.db.models import Sum
from django.http import HttpRequest
from django.utils.formats import date_format
from django.utils.functional import cached_property
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext_lazy as _

from django_throttlekit.admin.base import ReadOnlyPage, SearchPage
from django_throttlekit.admin.denial_actions import DenialActions
from django_throttlekit.admin.denial_filters import (
    OutcomeFilter,
    PolicyFilter,
    SpanFilter,
    SpanForm,
)
from django_throttlekit.admin.links import subject_links
from django_throttlekit.audit import denial_search, export
from django_throttlekit.models import Denial

MAX_COUNTED = 10_000

if TYPE_CHECKING:
    _Paginator = Paginator[Any]
else:
    _Paginator = Paginator


class CappedPaginator(_Paginator):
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
class DenialAdmin(SearchPage, DenialActions, ReadOnlyPage):
    change_list_template = "throttlekit/admin/denials.html"
    list_display = ["when", "client", "limit", "outcome", "count"]
    list_filter = [OutcomeFilter, SpanFilter, PolicyFilter]
    fields = ["client", *denial_search.FIELDS]
    readonly_fields = ["client"]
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

    @admin.display(description=_("last"))
    def when(self, denial: Denial) -> str:
        return date_format(export.local(denial.last_at), "SHORT_DATETIME_FORMAT")

    @admin.display(description=_("client"))
    def client(self, denial: Any) -> str:
        return _in_lines(*denial.links)

    @admin.display(description=_("policy and request"))
    def limit(self, denial: Denial) -> str:
        reached = f"{denial.policy}, {denial.rate}" if denial.rate else denial.policy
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
        found = (
            queryset.filter(denial_search.search(search_term)) if search_term.strip() else queryset
        )
        return found, False


def _add_links(request: HttpRequest, rows: Iterable[Any]) -> None:
    """Give each row links to its subject, and to its user and address where those differ."""
    every = [
        (row, (row.subject, denial_search.user_of(row), row.ip and f"ip:{row.ip}")) for row in rows
    ]
    links = subject_links(request, {each for _row, own in every for each in own if each})
    for row, own in every:
        row.links = [links[subject] for subject in dict.fromkeys(own) if subject]


def _in_lines(first: str, *others: str) -> str:
    quiet = format_html_join("", '<div class="tk-quiet">{}</div>', ((line,) for line in others))
    return format_html("<div>{}{}</div>", first, quiet)
