"""The admin's form for a policy, with a text field for each option that can be stored."""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

from django import forms
from django.utils.html import format_html
from django.utils.translation import gettext

from django_throttlekit.admin.editing import EditForm
from django_throttlekit.policies.editing import lint, listing, policy_edits
from django_throttlekit.policies.editing.policy_fields import Field, difference, fields
from django_throttlekit.policies.editing.policy_text import tidy
from django_throttlekit.policies.options import STORED, Option
from django_throttlekit.policies.snapshot import Row


def _field(option: Option) -> forms.Field:
    given: dict[str, Any] = {"label": option.label, "required": False}
    if option.choices:
        return forms.ChoiceField(choices=option.choices, **given)
    if option.one_a_line:
        area = forms.Textarea({"rows": 2, "class": "vLargeTextField", "spellcheck": "false"})
        return forms.CharField(widget=area, max_length=100_000, **given)
    return forms.CharField(widget=forms.TextInput({"class": "vTextField"}), max_length=500, **given)


def stamp(data: Mapping[str, Any], row: Row) -> str:
    """A digest of a posted form and the row it saves. A post with no ID is known by its content."""
    form = data.get("form_id") or sorted((k, data[k]) for k in data if k != "csrfmiddlewaretoken")
    saved = [row.name, row.enabled, *(field.text for field in fields(row).values())]
    return hashlib.blake2b(ascii((form, saved)).encode(), digest_size=16).hexdigest()


class _PolicyForm(EditForm):
    form_id = forms.CharField(widget=forms.HiddenInput, required=False)

    one_a_line = [name for name, option in STORED.items() if option.one_a_line]
    may_add = False  # whether the operator has the permission
    before: Row
    after: Row  # set once the form is valid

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
        self._was_deleted = bool(self._shown) and not self.before.name
        if self._was_deleted:  # what was typed stays, as the form of a new policy
            self.data = {key: self.data[key] for key in self.data if key != "shown"}
        is_own = self._shown and self.instance.stamp == stamp(self.data, self.before)
        self._conflict = [] if is_own or self._was_deleted else self._take_in_changes()

    def _describe(self, option: str, field: Field) -> None:
        """Mark a field with its source, and lock it if only code can change it."""
        own, spec, remark = self.fields[option], STORED[option], ""
        declared = " | ".join("; ".join(text.splitlines()) or "-" for text in field.declared)
        if field.source == "admin" and field.declared:
            remark = gettext("Without this change: %s.") % declared
        elif len(field.declared) > 1:
            remark = gettext("Its declarations differ: %s. Blank keeps each as it is.") % declared
        if len(field.declared) > 1 and isinstance(own, forms.ChoiceField):
            own.choices = [("", gettext("As declared")), *(c for c in spec.choices if c[0])]
        if spec.one_a_line:
            own.widget.attrs["rows"] = min(field.text.count("\n") + 2, 12)
        # A row that already replaces a function stays open, so that the value can be taken out.
        own.disabled = bool(field.locked) and field.source != "admin"
        mark = '<span class="tk-source tk-from-{}">{}</span> ' if field.source else ""
        own.help_text = format_html(
            "{}{} {}",
            format_html(mark, field.source, listing.SOURCES.get(field.source)),
            field.locked or spec.help,
            remark,
        )

    def _posted(self, name: str) -> object:
        if name not in self.fields or self.fields[name].disabled:
            return self._present[name]
        value = self.fields[name].widget.value_from_datadict(self.data, self.files, name)
        return value if name == "enabled" else tidy(value or "")

    def clean(self) -> Any:
        super().clean()  # makes Django check that the name is unique
        data = self.cleaned_data
        if self._was_deleted:
            reason = gettext(
                "Nothing was saved, because this policy was deleted while you were editing it. "
                "To add it anew, save again."
            )
            self.add_error(None, reason)
        if self._conflict:
            shown, present = self._shown, self._present
            self._hold_back(s for n in self._conflict for s in difference(n, shown[n], present[n]))
        typed = {option: tidy(data[option]) for option in STORED if option in data}
        edits = {option: text for option, text in typed.items() if text != self._present[option]}
        if "name" in data and (reason := self._wrong_name(data["name"])):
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

    def _wrong_name(self, name: str) -> str:
        old, known = self.before.name, listing.names()
        if name == old:
            return ""
        if self.declared:
            return gettext("Settings or code give this policy its name, so it cannot change here.")
        if old in (named := lint.Urls().named):
            return gettext("A view applies the policy %s by name, so it must keep it.") % old
        alike = [other for other in known - {old} if other.casefold() == name.casefold()]
        # A stored policy may take a declared one's name, to follow a rename in settings or code.
        if (alike and name not in known) or (listing.bases(name) and not old):
            reason = gettext("There is a policy named %s. Open it, or use another name.")
            return reason % (name if name in known else alike[0])
        if not self.may_add and (listing.bases(name) or name in named):
            reason = gettext("This would change the policy %s, which takes the permission to add.")
            return reason % name
        for option, field in fields(Row(name, True, {})).items():
            if field.locked and option in self.before.options:
                reason = gettext(
                    "There is a policy named %(name)s, and this would replace its %(option)s. "
                    "Open it from the list, or use another name."
                )
                return reason % {"name": name, "option": option}
        return ""


PolicyForm = type("PolicyForm", (_PolicyForm,), {name: _field(STORED[name]) for name in STORED})
