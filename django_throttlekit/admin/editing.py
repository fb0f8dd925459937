"""What the forms of policies and of overrides share."""

from collections.abc import Iterable, Mapping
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

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shown = shown_by(self.data)
        self._present: dict[str, Any] = {}  # by input, as a browser would post what is saved

    def _show(self) -> None:
        self.initial["shown"] = signing.dumps(self._present, salt=__name__, compress=True)

    def _posted(self, name: str) -> object:
        return tidy(self.data.get(name, ""))

    def _take_in_changes(self) -> list[str]:
        """Copy others' changes into untouched inputs. Gives the changed names if we edit too."""
        shown, present = self._shown, self._present
        theirs = [name for name in present if shown.get(name, present[name]) != present[name]]
        if not theirs:
            return []
        data = {key: self.data[key] for key in self.data}
        data.update({name: present[name] for name in theirs if self._posted(name) == shown[name]})
        self.data = {**data, "shown": self.initial["shown"]}
        return theirs if self._would_change() else []

    def _would_change(self) -> bool:
        return any(self._posted(name) != value for name, value in self._present.items())

    def _hold_back(self, changes: Iterable[str]) -> None:
        message = _(
            "Nothing was saved, because this was changed while you were editing it. "
            "%s The form now has those changes and yours. Check it, and save again."
        )
        self.add_error(None, message % " ".join(changes))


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
