"""A search box that keeps a key's value, which may be a secret, out of the URL."""

from contextlib import suppress
from typing import Any

from django.contrib.admin.views.main import PAGE_VAR, SEARCH_VAR
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponseRedirect

from django_throttlekit.admin.base import Page
from django_throttlekit.support import clients, targets


class SearchPage(Page):
    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        if SEARCH_VAR not in request.POST:
            return super().changelist_view(request, extra_context)
        if not self.has_view_or_change_permission(request):
            raise PermissionDenied
        query, text = request.GET.copy(), request.POST[SEARCH_VAR].replace("\0", "").strip()
        query.pop(PAGE_VAR, None)
        query[SEARCH_VAR] = text and self._for_url(request, text)
        return HttpResponseRedirect(f"?{query.urlencode()}")

    def _for_url(self, request: HttpRequest, text: str) -> str:
        """The text, if it names somebody or stands in a row. Else its digests, or its owner."""
        for read in targets.of_address, clients.read_subject, targets.of_digests:
            with suppress(ValueError):
                read(text)
                return text
        if targets.users(text):
            return text
        digests, rows = " ".join(targets.of_key(text)), self.get_queryset(request)
        by_text, by_digest = (self.get_search_results(request, rows, q)[0] for q in (text, digests))
        if by_text.exclude(pk__in=by_digest.values("pk")).exists():
            return text
        return " ".join(clients.find(text)[-1]).strip()
