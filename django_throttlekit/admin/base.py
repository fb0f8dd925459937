"""The frame of all our pages: where they are served, the health banner and the stylesheet."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from django import forms
from django.apps import apps
from django.conf import settings
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db import DEFAULT_DB_ALIAS, connections
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.views.decorators.debug import sensitive_post_parameters

from django_throttlekit.support import health

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
    ModelForm = forms.ModelForm[Any]
else:
    ModelAdmin, ModelForm = admin.ModelAdmin, forms.ModelForm
    if apps.is_installed("unfold"):  # its templates need its own ModelAdmin
        from unfold.admin import ModelAdmin

View = Callable[..., HttpResponseBase]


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
