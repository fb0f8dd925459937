"""Overrides: block, allow or re-rate somebody."""

from collections.abc import Sequence
from typing import Any

from django.contrib import admin, messages
from django.db.models import Q
from django.http import HttpRequest
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_throttlekit.admin.base import SearchPage, searched_names, subject_links
from django_throttlekit.admin.editing import EditPage
from django_throttlekit.admin.override_form import DOUBLE_CLICK, OverrideForm
from django_throttlekit.models import Override
from django_throttlekit.overrides import editing, effects
from django_throttlekit.overrides.effects import describe
from django_throttlekit.support.targets import Target

_FEW = 500  # rows


class BanFilter(admin.SimpleListFilter):
    title, parameter_name = _("kind"), "bans"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("only", _("Bans")), ("none", _("All but bans"))]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        wanted = {"only": Q(banned_by__gt=""), "none": Q(banned_by="")}
        return queryset.filter(wanted.get(self.value() or "", Q()))


@admin.register(Override)
class OverrideAdmin(EditPage, SearchPage):
    form = OverrideForm
    change_form_template = "throttlekit/admin/override_form.html"
    fields = ["action", "kind", "who", "policy", "rate", "duration", "expires_at", "note"]
    list_display = ["what", "client", "on", "state", "ends", "note"]
    list_filter = ["action", BanFilter]
    search_fields = ["policy", "note"]
    search_help_text = _("An address, a user, a key's value, a policy or words of the note.")
    ordering = ["-pk"]

    @admin.display(description=_("action"), ordering="action")
    def what(self, row: Any) -> object:
        if row.banned_by:
            return gettext("Ban")
        return gettext("Rate %s") % row.rate if row.action == "rate" else row.get_action_display()

    @admin.display(description=_("client"))
    def client(self, row: Any) -> Any:
        return row.client_link

    @admin.display(description=_("policy"), ordering="policy")
    def on(self, override: Override) -> str:
        return override.policy or gettext("All")

    @admin.display(description=_("expires"), ordering="expires_at")
    def ends(self, override: Override) -> object:
        return editing.showable(override.expires_at) if override.expires_at else _("No end")

    @admin.display(description=_("state"))
    def state(self, row: Any) -> str:
        return render_to_string("throttlekit/admin/override_state.html", {"state": row.found})

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        changelist = super().get_changelist_instance(request)
        rows = list(changelist.result_list)
        links = subject_links(request, (row.subject for row in rows), searched_names(request))
        for row, state in zip(rows, effects.states(rows), strict=True):
            row.found, row.client_link = state, links[row.subject]
        return changelist

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        found, _duplicates = super().get_search_results(request, queryset, search_term)
        if text := search_term.replace("\0", "").strip():
            found |= queryset.filter(editing.search(text) | Q(subject=text))
            # No index serves a search of notes, so the count and the page share one scan.
            if len(few := list(found.order_by().values_list("pk", flat=True)[:_FEW])) < _FEW:
                found = queryset.filter(pk__in=few)
        return found, False

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        if obj and not self.has_change_permission(request, obj):
            return ["action", "subject", "policy", "rate", "ends", "note"]
        return self.fields

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        # A form with errors has left its values on the instance.
        if saved := context["original"] and Override.objects.get(pk=context["original"].pk):
            context["state"] = effects.state(saved)
            context["client"] = subject_links(request, [saved.subject])[saved.subject]
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        done = ""
        if not change:
            kept, created = editing.add(obj)
            obj.pk, obj.expires_at = kept.pk, kept.expires_at
            form.repeats = not created and timezone.now() - kept.created_at < DOUBLE_CLICK
            done = gettext("Saved: %s.") if created else gettext("It was there already: %s.")
        elif form.has_changed():
            if {"action", "kind", "who", "policy"}.intersection(form.changed_data):
                obj.banned_by = ""  # it is now the operator's own override
            obj.save()
            done = gettext("Saved: %s.")
        self.report(request, done and done % describe(obj.rule()), effects.state(obj).notes)

    def construct_change_message(
        self, request: HttpRequest, form: Any, formsets: Any, add: bool = False
    ) -> Any:
        return (
            [] if form.repeats else super().construct_change_message(request, form, formsets, add)
        )

    def delete_model(self, request: HttpRequest, obj: Any) -> None:
        super().delete_model(request, obj)
        self._warn_of_blocks(request, [obj])

    def delete_queryset(self, request: HttpRequest, queryset: Any) -> None:
        rows = list(queryset.filter(action="block")[: self.list_per_page])
        super().delete_queryset(request, queryset)
        self._warn_of_blocks(request, rows)

    def _warn_of_blocks(self, request: HttpRequest, deleted: Sequence[Override]) -> None:
        freed = [Target(row.subject, row.alias) for row in deleted if row.action == "block"]
        for sentence in effects.still_blocked(freed):
            messages.warning(request, sentence)
