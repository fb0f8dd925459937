"""What all our pages share: their base classes, the health banner, and links between them."""

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from django import forms
from django.apps import apps
from django.conf import settings
from django.contrib import admin, messages
from django.contrib.admin.views.main import PAGE_VAR, SEARCH_VAR
from django.core.exceptions import PermissionDenied
from django.db import DEFAULT_DB_ALIAS, connections
from django.http import (
    Http404,
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    HttpResponseRedirect,
    QueryDict,
)
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, URLPattern, path, reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext
from django.views.decorators.debug import sensitive_post_parameters

from django_throttlekit.audit.denial_buffer import OTHERS
from django_throttlekit.overrides.index import ANY_POLICY
from django_throttlekit.support import clients, health, targets
from django_throttlekit.support.names import names

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
    ModelForm = forms.ModelForm[Any]
else:
    ModelAdmin, ModelForm = admin.ModelAdmin, forms.ModelForm
    if apps.is_installed("unfold"):  # its templates need its own ModelAdmin
        from unfold.admin import ModelAdmin

View = Callable[..., HttpResponseBase]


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
    """Each subject by its name, as a link to its client's page if this user may open that."""
    page = page_url(request, "client")

    def link(subject: str, name: str) -> SafeString:
        if not page or subject == OTHERS:
            return format_html('<span title="{}">{}</span>', subject, name)
        query = urlencode({"subject": subject})
        return format_html('<a href="{}?{}" title="{}">{}</a>', page, query, subject, name)

    return {subject: link(subject, name) for subject, name in names(subjects, typed).items()}


def policy_label(name: str) -> str:
    """The policy of a denial, as pages show it."""
    return gettext("All policies") if name == ANY_POLICY else name


def searched_names(request: HttpRequest) -> dict[str, str]:
    """A name for each login digest of the users whom the operator has searched a list for."""
    query = request.GET
    if "_changelist_filters" in query:  # on the page of one row
        query = QueryDict(query["_changelist_filters"])
    text = query.get(SEARCH_VAR, "")
    return targets.typed_by(targets.users(text) or targets.users_called(text))


def _in_tenant() -> bool:
    """Whether django-tenants has chosen a tenant's schema. Our tables are about all tenants."""
    public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
    connection = connections[getattr(settings, "TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)]
    return getattr(connection, "schema_name", public) != public


def _framed(view: View) -> View:
    @wraps(view)
    @sensitive_post_parameters("q", "who", "value")  # each may hold a key, which error reports omit
    def framed(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        if _in_tenant():
            raise Http404
        response = view(request, *args, **kwargs)
        if isinstance(response, TemplateResponse):
            # As messages, which every admin theme shows. This response has yet to render them.
            for warning in health.warnings():
                messages.warning(request, warning, extra_tags="tk-health")
        return response

    return framed


class Page(ModelAdmin):
    class Media:
        css = {"all": ["throttlekit/admin.css"]}

    @property
    def urls(self) -> list[URLPattern]:
        return [
            URLPattern(url.pattern, _framed(url.callback), url.default_args, url.name)
            for url in self.get_urls()
        ]

    def has_module_permission(self, request: HttpRequest) -> bool:
        return not _in_tenant() and super().has_module_permission(request)


class ReadOnlyPage(Page):
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class SinglePage(ReadOnlyPage):
    """A page of its own, which a proxy model gives a place in the menu and a permission."""

    template: str

    def get_urls(self) -> list[URLPattern]:
        name = f"{self.opts.app_label}_{self.opts.model_name}_changelist"
        return [path("", self.admin_site.admin_view(self._view), name=name)]

    def _view(self, request: HttpRequest) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return self.respond(request)

    def respond(self, request: HttpRequest) -> HttpResponse:
        raise NotImplementedError

    def render(self, request: HttpRequest, **context: object) -> TemplateResponse:
        request.current_app = self.admin_site.name
        title = str(self.opts.verbose_name_plural).capitalize()
        frame = {**self.admin_site.each_context(request), "opts": self.opts, "title": title}
        return TemplateResponse(request, self.template, {**frame, **context})


class SearchPage(Page):
    """A list whose search box keeps a key's value, which may be a secret, out of the URL."""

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
        """What to put in the URL: the text if it is no secret, and else its digests or its user."""
        if clients.plainly_named(text) or targets.users_called(text):
            return text
        digests, rows = " ".join(targets.of_key(text)), self.get_queryset(request)
        by_text, by_digest = (self.get_search_results(request, rows, q)[0] for q in (text, digests))
        if by_text.exclude(pk__in=by_digest.values("pk")).exists():
            return text
        return " ".join(clients.find(text)[-1]).strip()
