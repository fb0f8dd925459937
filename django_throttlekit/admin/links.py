"""Links between our pages. Each is plain text for someone who may not follow it."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlencode

from django.http import HttpRequest
from django.urls import NoReverseMatch, reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString

from django_throttlekit.audit.denial_buffer import OTHERS
from django_throttlekit.support.names import names


def page_url(request: Any, model: str, **query: object) -> str:
    """The address of a model's list or page, or "" if this user or this admin site lacks it."""
    if not any(
        request.user.has_perm(f"django_throttlekit.{a}_{model}") for a in ("view", "change")
    ):
        return ""
    name = f"admin:django_throttlekit_{model}_changelist"
    try:
        url = reverse(name, current_app=request.resolver_match.namespace)
    except NoReverseMatch:
        return ""
    return f"{url}?{urlencode(query)}" if query else url


def subject_links(
    request: HttpRequest, subjects: Iterable[str], typed: Mapping[str, str] | None = None
) -> dict[str, SafeString]:
    """Each subject by its name, as a link to its client's page."""
    page = page_url(request, "client")

    def link(subject: str, name: str) -> SafeString:
        if not page or subject == OTHERS:
            return format_html('<span title="{}">{}</span>', subject, name)
        query = urlencode({"subject": subject})
        return format_html('<a href="{}?{}" title="{}">{}</a>', page, query, subject, name)

    return {subject: link(subject, name) for subject, name in names(subjects, typed).items()}
