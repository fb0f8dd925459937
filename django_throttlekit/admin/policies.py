"""Policies: one list of all that are in force, and the pages that change or revert one."""

from typing import Any
from urllib.parse import urlencode

from django.contrib import admin
from django.contrib.admin.models import DELETION, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from django_throttlekit.admin.editing import EditPage, shown_by
from django_throttlekit.admin.policy_form import PolicyForm, stamp
from django_throttlekit.audit import totals_report
from django_throttlekit.models import Override, PolicySwitch, StoredPolicy
from django_throttlekit.policies import inventory
from django_throttlekit.policies.editing import listing, policy_edits
from django_throttlekit.policies.editing.policy_fields import changes, counts_afresh
from django_throttlekit.policies.options import STORED
from django_throttlekit.policies.snapshot import Row
from django_throttlekit.runtime.edit_lock import edit_lock

_STATES = {
    "enforced": _("Enforced"),
    "dry_run": _("Dry run"),
    "off": _("Off"),
    "invalid": _("Invalid"),
    "failing": _("Failing"),
    "idle": _("Matches no URL"),
    "waiting": _("Changes no known policy"),
}


def _shown(entry: listing.Listed) -> dict[str, Any]:
    values = [(o, *pair, listing.SOURCES[pair[1]]) for o, pair in entry.options.items()]
    return {**entry._asdict(), "status": _STATES[entry.state], "values": values}


def _reverting(name: str) -> str:
    """The label of the button that reverts a declared policy. Blank if nothing declares it."""
    sources = {listing.source_of(base) for base in listing.bases(name)}
    if sources == {"code"}:
        return gettext("Revert to code")
    return gettext("Revert to settings") if sources else ""


def _of_deleting(row: Row) -> list[str]:
    if listing.bases(row.name):
        return changes(row, Row(row.name, True, {})) or [gettext("No value changes.")]
    found = [gettext("It no longer limits anything.")]
    if count := Override.objects.live().filter(policy=row.name).count():
        sentence = ngettext(
            "Its %d override stops applying.", "Its %d overrides stop applying.", count
        )
        found.append(sentence % count)
    return found


def _deleted(row: Row) -> str:
    done = gettext("Reverted %s.") if _reverting(row.name) else gettext("Deleted %s.")
    return " ".join([done % row.name, *_of_deleting(row)])


def _history(name: str) -> list[LogEntry]:
    """The policy's history, the oldest first. A revert deletes its row, so it may have had many."""
    entries = LogEntry.objects.filter(content_type=get_content_type_for_model(StoredPolicy))
    # MySQL compares names whatever their case.
    named = entries.filter(object_repr=name).values_list("object_id", "object_repr")
    rows = {pk for pk, logged_name in named if logged_name == name}
    rows.update(map(str, StoredPolicy.objects.filter(name=name).values_list("pk", flat=True)))
    history = list(entries.filter(object_id__in=rows).select_related("user").order_by("pk"))
    on, off = gettext("Switched on from a shell."), gettext("Switched off from a shell.")
    for switch in PolicySwitch.objects.filter(policy=name).order_by("pk"):
        message = on if switch.enabled else off
        history.append(LogEntry(action_time=switch.created_at, change_message=message))
    return sorted(history, key=lambda entry: entry.action_time)


def _fieldsets() -> list[Any]:
    """The form's sections. An option that is not placed in one of them comes under "More"."""
    sections: list[tuple[object, list[str]]] = [
        (None, ["name", "enabled", "rate", "tiers", "key", "dry_run"]),
        (_("Where it applies"), ["paths", "views", "exclude", "method"]),
        (_("How it counts"), ["algorithm", "burst", "buckets", "cost", "count_if"]),
        (_("Under load"), ["concurrency", "max_wait"]),
        (_("When it refuses"), ["penalty", "ban", "message"]),
    ]
    placed = {name for _title, names in sections for name in names}
    sections.append((_("More"), [name for name in STORED if name not in placed]))
    return [(title, {"fields": names}) for title, names in sections]


@admin.register(StoredPolicy)
class StoredPolicyAdmin(EditPage):
    form = PolicyForm
    actions = None
    change_list_template = "throttlekit/admin/policies.html"
    change_form_template = "throttlekit/admin/policy_form.html"
    delete_confirmation_template = "throttlekit/admin/policy_delete.html"
    fieldsets = _fieldsets()

    class Media:
        js = ["throttlekit/policy_form.js"]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        stored = {name.strip(): pk for name, pk in StoredPolicy.objects.values_list("name", "pk")}
        flags = totals_report.flags(inventory.in_force(listing.stored_snapshot()))
        listed = [
            {**_shown(entry), "pk": stored.get(entry.name), "flags": flags.get(entry.name)}
            for entry in listing.listing()
        ]
        context = {"policies": listed, "title": _("Policies"), **(extra_context or {})}
        return super().changelist_view(request, context)

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        """Open the change page instead if the policy has been stored since the link was made."""
        if request.method != "POST":
            if stored := self._stored(request, request.GET.get("name", "")):
                return HttpResponseRedirect(self._url("change", stored.pk))
            return super().add_view(request, form_url, extra_context)
        with edit_lock():
            opened = shown_by(request.POST).get("name")
            stored = self._stored(request, opened or request.POST.get("name", ""))
            if stored and (opened or stored.stamp == stamp(request.POST, stored.row())):
                return self.change_view(request, str(stored.pk), form_url, extra_context)
            return super().add_view(request, form_url, extra_context)

    def changeform_view(
        self, request: HttpRequest, object_id: str | None = None, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        """Keep what was typed if somebody has reverted or deleted the policy meanwhile."""
        if not (object_id and "form_id" in request.POST and self.has_add_permission(request)):
            return super().changeform_view(request, object_id, *args, **kwargs)
        with edit_lock():
            if self.get_object(request, object_id):
                return super().changeform_view(request, object_id, *args, **kwargs)
            return self.add_view(request, *args, **kwargs)

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        stored = self.get_object(request, object_id)
        entries = _history(stored.name) if stored else []
        one_page = Paginator(entries, len(entries) + 1).page(1)
        whole = {"action_list": one_page, "pagination_required": False}
        return super().history_view(request, object_id, {**whole, **(extra_context or {})})

    def _url(self, page: str, *args: object) -> str:
        return reverse(
            f"{self.admin_site.name}:{self.opts.app_label}_storedpolicy_{page}", args=args
        )

    def _stored(self, request: HttpRequest, name: str) -> StoredPolicy | None:
        if not (name.isprintable() and self.has_change_permission(request)):
            return None
        return StoredPolicy.objects.filter(name=name.strip()).first()

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        if obj and not self.has_change_permission(request, obj):
            return [(None, {"fields": ["name", "enabled"]})]  # the summary has the values
        return self.fieldsets

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        form: Any = super().get_form(request, obj, change, **kwargs)  # a new class each time
        form.may_add = self.has_add_permission(request)
        return form

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if name := context["adminform"].form.before.name:
            context["policies"] = [_shown(entry) for entry in listing.listing(name)]
            context["history"] = _history(name)[::-1]
            context["revert"] = _reverting(name)
            context["show_delete"] = not context["revert"]
            if not context["original"]:
                context.update(title=gettext("Change policy"), subtitle=name)
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        after = form.after
        before = form.before if form.before.name else Row(after.name, True, {})
        form.changes = changes(before, after)
        if before == after and (change or listing.bases(after.name)):
            self.report(request, "")
            return
        obj.stamp = stamp(form.data, after)
        followed = policy_edits.save(obj, before, after)
        said = [gettext("Saved %s.") % after.name]
        if change or listing.bases(after.name):
            said += form.changes
        if followed:
            sentence = ngettext("%d override follows it.", "%d overrides follow it.", followed)
            said.append(sentence % followed)
        entries = listing.listing(after.name)
        said += dict.fromkeys(word for entry in entries for word in entry.words)
        notes = [note for entry in entries for note in entry.notes]
        if counts_afresh(before, after):
            notes.append(
                gettext("What clients have spent is counted afresh where this changed it.")
            )
        self.report(request, " ".join(said), dict.fromkeys(notes))

    def construct_change_message(
        self, request: HttpRequest, form: Any, formsets: Any, add: bool = False
    ) -> Any:
        return " ".join(form.changes)

    def response_add(self, request: HttpRequest, obj: Any, *args: Any, **kwargs: Any) -> Any:
        if obj.pk:
            return super().response_add(request, obj, *args, **kwargs)
        if "_continue" in request.POST:
            return HttpResponseRedirect(f"{self._url('add')}?{urlencode({'name': obj.name})}")
        return self.response_post_save_add(request, obj)

    def render_delete_form(self, request: HttpRequest, context: dict[str, Any]) -> Any:
        row = context["object"].row()
        revert = _reverting(row.name)
        context.update(revert=revert, effects=_of_deleting(row), subtitle=row.name)
        context["title"] = revert or gettext("Delete policy")
        return super().render_delete_form(request, context)

    def log_deletions(self, request: Any, queryset: Any) -> Any:
        [stored] = queryset  # the list has no action that deletes several
        message = _deleted(stored.row())
        return LogEntry.objects.log_actions(request.user.pk, queryset, DELETION, message)

    def delete_model(self, request: HttpRequest, obj: Any) -> None:
        self.report(request, _deleted(obj.row()))
        policy_edits.cut_short(obj.row(), Row(obj.name, True, {}))
        super().delete_model(request, obj)
