"""What the forms of policies and of overrides share."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from django import forms
from django.contrib import messages
from django.core import signing
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from django_throttlekit.admin.base import ModelForm, Page
from django_throttlekit.policies.editing.policy_text import tidy
from django_throttlekit.runtime.edit_lock import edit_lock


def shown_by(data: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a posted form first showed. Empty if the form began blank."""
    try:
        return dict(signing.loads(data.get("shown", ""), salt=__name__))
    except signing.BadSignature:
        return {}


class _Shown(forms.CharField):
    def has_changed(self, initial: object, data: object) -> bool:
        return False  # the signature holds a timestamp, so it always differs


class EditForm(ModelForm):
    """A form that posts back the values it first showed, to detect what others saved since."""

    shown = _Shown(widget=forms.HiddenInput, required=False)

    one_a_line: Collection[str] = ()  # the inputs whose lines are merged one by one
    _replaces_theirs = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shown = shown_by(self.data)
        self._present: dict[str, Any] = {}  # by input, as a browser would post what is saved

    def _show(self) -> None:
        self.initial["shown"] = signing.dumps(self._present, salt=__name__, compress=True)

    def _posted(self, name: str) -> object:
        return tidy(self.data.get(name, ""))

    def _take_in_changes(self) -> list[str]:
        """Merge what others have saved into the inputs. Gives the changed inputs' names.

        The list is empty if this form would change nothing, since there is then no conflict.
        """
        shown, present = self._shown, self._present
        theirs = [name for name in present if shown.get(name, present[name]) != present[name]]
        if not theirs:
            return []
        merged = {name: self._merged(name) for name in theirs}
        data = {key: self.data[key] for key in self.data}
        self.data = {**data, **merged, "shown": self.initial["shown"]}
        return theirs if self._would_change() else []

    def _merged(self, name: str) -> object:
        """The value for an input that somebody else has changed."""
        shown, theirs, ours = self._shown[name], self._present[name], self._posted(name)
        if ours in (shown, theirs):
            return theirs
        if name in self.one_a_line:
            old, their_lines, our_lines = (str(text).splitlines() for text in (shown, theirs, ours))
            kept = [line for line in their_lines if line in our_lines or line not in old]
            return "\n".join(kept + [line for line in our_lines if line not in old + their_lines])
        self._replaces_theirs = True
        return ours

    def _would_change(self) -> bool:
        return any(self._posted(name) != value for name, value in self._present.items())

    def _hold_back(self, changes: Iterable[str]) -> None:
        sentences = [
            _("Nothing was saved, because this was changed while you were editing it."),
            *changes,
            _("Where you both changed a field, the form has your value, which will replace theirs.")
            if self._replaces_theirs
            else _("The form now has those changes and yours."),
            _("Check it, and save again."),
        ]
        self.add_error(None, " ".join(sentences))


class EditPage(Page):
    """A page that saves under the edit lock, and logs no save that changes nothing."""

    class Media:
        css = {"all": ["throttlekit/forms.css"]}

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if request.method != "POST":
            return super().changeform_view(request, *args, **kwargs)
        with edit_lock():
            return super().changeform_view(request, *args, **kwargs)

    def log_addition(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        return message and super().log_addition(request, obj, message)

    def log_change(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        return message and super().log_change(request, obj, message)

    def report(self, request: HttpRequest, done: str, warnings: Iterable[str] = ()) -> None:
        """Say what a save or a deletion did, in place of Django's "changed successfully"."""
        vars(request)["throttlekit_reported"] = True
        if done:
            messages.success(request, done)
        else:
            messages.info(request, _("Nothing was changed."))
        for warning in warnings:
            messages.warning(request, warning)

    def message_user(self, request: HttpRequest, *args: Any, **kwargs: Any) -> None:
        if "throttlekit_reported" not in vars(request):
            super().message_user(request, *args, **kwargs)
