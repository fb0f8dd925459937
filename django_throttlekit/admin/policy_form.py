"""The form of a policy. It holds the present values, and knows what it showed."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

from django import forms
from django.utils.html import format_html
from django.utils.text import format_lazy
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_throttlekit.admin.editing import EditForm
from django_throttlekit.policies.editing import lint, listing, policy_edits
from django_throttlekit.policies.editing.policy_changes import LABELS, difference
from django_throttlekit.policies.editing.policy_fields import Field, fields
from django_throttlekit.policies.editing.policy_text import EDITABLE, ONE_A_LINE, tidy
from django_throttlekit.policies.keys import FORMS
from django_throttlekit.policies.options import ALGORITHM_NAMES, STORE_ERROR_MODES
from django_throttlekit.policies.snapshot import Row

_HELP = {
    "rate": _("Such as 100/min, 5/15min, or 60/min, 10000/month; or unlimited."),
    "key": format_lazy(
        _("Who is counted: {others} or {last}, with commas between several. Blank for ip."),
        others=", ".join(FORMS[:-1]),
        last=FORMS[-1],
    ),
    "method": _("Such as POST, or GET, POST. Blank for every method."),
    "paths": _("One on each line, such as /api/*."),
    "views": _("URL names, one on each line, such as login or api:*."),
    "exclude": _("Paths or URL names to leave out, one on each line."),
    "tiers": _("One on each line, such as pro: 600/min, or staff: unlimited."),
    "dry_run": _("Count and audit, but deny nothing."),
    "burst": _("For token_bucket: the most that can be spent at once."),
    "buckets": _("For sliding_counter: the slices in a window."),
    "cost": _("How much each request counts. Blank for 1."),
    "count_if": _("Count only these outcomes: statuses such as 401 or 4xx, or login_failed."),
    "penalty": _(
        "How long a subject stays denied once over the limit, such as 30min. "
        "With several, such as 1min, 15min, 1day, each repeat takes the next."
    ),
    "notify_at": _("The shares of a quota at which a signal is sent, such as 80%, 100%."),
    "concurrency": _("The most requests in progress at once."),
}
_CHOICES: dict[str, list[tuple[str, Any]]] = {
    "dry_run": [("false", _("No")), ("true", _("Yes"))],
    "algorithm": [(name, name) for name in ALGORITHM_NAMES],
    "on_store_error": [("", _("As ON_STORE_ERROR says")), *((m, m) for m in STORE_ERROR_MODES)],
}


def _field(option: str) -> forms.Field:
    given: dict[str, Any] = {"label": LABELS[option], "required": False}
    if option in _CHOICES:
        return forms.ChoiceField(choices=_CHOICES[option], **given)
    if option in ONE_A_LINE:
        area = forms.Textarea({"rows": 2, "class": "vLargeTextField", "spellcheck": "false"})
        return forms.CharField(widget=area, max_length=100_000, **given)
    return forms.CharField(widget=forms.TextInput({"class": "vTextField"}), max_length=500, **given)


def stamp(data: Mapping[str, Any], row: Row) -> str:
    """Tells whether a row is as this very form saved it. A bare post is known by its content."""
    form = data.get("form_id") or sorted((k, data[k]) for k in data if k != "csrfmiddlewaretoken")
    saved = [row.name, row.enabled, *(field.text for field in fields(row).values())]
    return hashlib.blake2b(ascii((form, saved)).encode(), digest_size=16).hexdigest()


class _PolicyForm(EditForm):
    form_id = forms.CharField(widget=forms.HiddenInput, required=False)

    may_add = False  # whether the operator has the permission
    before: Row
    after: Row  # once it is valid

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        name = self._shown.get("name") or self.initial.get("name", "")
        self.before = self.instance.row() if self.instance.pk else Row(name, True, {})
        self.declared = bool(listing.bases(self.before.name))
        if not (self.instance.pk or self.declared):
            self.before = Row("", True, {})
        present = fields(self.before)
        self._present = {"name": self.before.name, "enabled": self.before.enabled}
        for option, field in present.items():
            self._present[option] = self.initial[option] = tidy(field.text)
            self._describe(option, field)
        if self.declared and "name" in self.fields:
            self.fields["name"].widget.attrs["readonly"] = True
        self.initial["form_id"] = secrets.token_hex(16)
        if self.before.name:
            self._show()
        is_own = self._shown and self.instance.stamp == stamp(self.data, self.before)
        self._conflict = [] if is_own else self._take_in_changes()

    def _describe(self, option: str, field: Field) -> None:
        """Mark a field with its source, and lock it if only code can change it."""
        own, remark = self.fields[option], ""
        declared = " | ".join("; ".join(text.splitlines()) or "-" for text in field.declared)
        if field.source == "admin" and field.declared:
            remark = gettext("Without this change: %s.") % declared
        elif len(field.declared) > 1:
            remark = gettext("Its declarations differ: %s. Blank keeps each as it is.") % declared
        if len(field.declared) > 1 and isinstance(own, forms.ChoiceField):
            own.choices = [("", gettext("As declared")), *(c for c in _CHOICES[option] if c[0])]
        if option in ONE_A_LINE:
            own.widget.attrs["rows"] = min(field.text.count("\n") + 2, 12)
        # A row that already replaces a function stays open, so that the value can be taken out.
        own.disabled = bool(field.locked) and field.source != "admin"
        mark = '<span class="tk-source tk-from-{}">{}</span> ' if field.source else ""
        own.help_text = format_html(
            "{}{} {}",
            format_html(mark, field.source, listing.SOURCES.get(field.source)),
            field.locked or _HELP.get(option, ""),
            remark,
        )

    def _posted(self, name: str) -> object:
        if name not in self.fields or self.fields[name].disabled:
            return self._present[name]
        value = self.fields[name].widget.value_from_datadict(self.data, self.files, name)
        return value if name == "enabled" else tidy(value or "")

    def clean(self) -> Any:
        super().clean()  # this has the name checked for being unique
        data = self.cleaned_data
        if self._conflict:
            shown, present = self._shown, self._present
            self._hold_back(s for n in self._conflict for s in difference(n, shown[n], present[n]))
        typed = {option: tidy(data[option]) for option in EDITABLE if option in data}
        edits = {option: text for option, text in typed.items() if text != self._present[option]}
        if "name" in data and (reason := self._wrong_name(data["name"], edits)):
            self.add_error("name", reason)
        name = data.get("name") or self.before.name or "*"
        row = Row(name, data.get("enabled", True), self.before.options)
        try:
            self.after = policy_edits.revise(row, edits, blank_removes=bool(self._shown))
        except forms.ValidationError as error:
            for field, reasons in error.error_dict.items():
                if field not in self.errors:
                    self.add_error(field, reasons)
        # The options are text here. `after` has them as they are stored.
        return {key: data[key] for key in ("name", "enabled") if key in data}

    def _wrong_name(self, name: str, edits: Mapping[str, str]) -> str:
        old, known = self.before.name, listing.names()
        if name == old:
            return ""
        if self.declared:
            return gettext("Settings or code give this policy its name, so it cannot change here.")
        if old in (named := lint.Urls().named):
            return gettext("A view applies the policy %s by name, so it must keep it.") % old
        for other in known - {old} if name not in known else ():
            if other.casefold() == name.casefold():
                return gettext("There is a policy named %s. Open it, or use another name.") % other
        if not self.may_add and (listing.bases(name) or name in named):
            reason = gettext("This would change the policy %s, which takes the permission to add.")
            return reason % name
        for option, field in fields(Row(name, True, {})).items():
            dropped = set(field.text.splitlines()) - set(edits.get(option, field.text).splitlines())
            unseen = not old and dropped and option in ONE_A_LINE
            if unseen or (field.locked and option in self.before.options):
                reason = gettext(
                    "There is a policy named %(name)s, and this would replace its %(option)s. "
                    "Open it from the list, or use another name."
                )
                return reason % {"name": name, "option": option}
        return ""


PolicyForm = type("PolicyForm", (_PolicyForm,), {option: _field(option) for option in EDITABLE})
