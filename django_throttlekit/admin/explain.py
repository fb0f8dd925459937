"""The form that explains a request."""

from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _

from django_throttlekit.admin.base import SinglePage, subject_links
from django_throttlekit.models import Explanation
from django_throttlekit.overrides.effects import describe
from django_throttlekit.policies.options import METHODS
from django_throttlekit.runtime.lifetime import current_runtime
from django_throttlekit.support import targets
from django_throttlekit.support.explain import explain


class ExplainForm(forms.Form):
    method = forms.ChoiceField(label=_("Method"), choices=[(m, m) for m in METHODS], initial="GET")
    path = forms.CharField(label=_("Path"), max_length=2000, initial="/")
    ip = forms.CharField(label=_("Address"), max_length=100)
    user = forms.CharField(label=_("User"), required=False, help_text=_("A name, email or ID."))
    value = forms.CharField(
        label=_("Key's value"),
        required=False,
        help_text=_("A token, or what a policy reads from a header, a form field or a callable."),
        widget=forms.TextInput({"autocomplete": "off"}),
    )

    def clean_user(self) -> Any:
        try:
            return self.cleaned_data["user"] and targets.one_user(self.cleaned_data["user"])
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None


@admin.register(Explanation)
class ExplanationAdmin(SinglePage):
    template = "throttlekit/admin/explain.html"

    def respond(self, request: HttpRequest) -> HttpResponse:
        # By POST, which keeps a key's value out of access logs.
        own = current_runtime().addressing.client(request.META).text
        form = ExplainForm(request.POST or None, initial={"ip": own})
        if not form.is_valid():
            return self.render(request, form=form)
        try:
            found = explain(*form.cleaned_data.values())
        except ValueError as error:
            form.add_error(None, str(error))
            return self.render(request, form=form)
        blocked = [found.block.subject] if found.block else []
        links = subject_links(
            request, [*blocked, *(line.subject for line in found.policies)], found.typed
        )
        lines = [
            (line, links[line.subject], line.override and describe(line.override))
            for line in found.policies
        ]
        return self.render(
            request,
            form=form,
            found=found,
            lines=lines,
            blocked=[links[s] for s in blocked],
            store_down=current_runtime().stores.primary.error,
        )
