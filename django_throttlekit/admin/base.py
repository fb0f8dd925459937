"""What the admin's pages share."""

from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib import admin
from django.core.paginator import Paginator
from django.http import HttpRequest
from django.utils.functional import cached_property

from django_throttlekit.admin import lockout

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
    ModelForm = forms.ModelForm[Any]
    _Paginator = Paginator[Any]
else:
    ModelAdmin, ModelForm, _Paginator = admin.ModelAdmin, forms.ModelForm, Paginator


class Page(ModelAdmin):
    class Media:
        css = {"all": ["throttlekit/admin.css"]}

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        """Forms ask who the editor is, so as not to lock them out."""
        form: Any = super().get_form(request, obj, change, **kwargs)
        form.request, form.site = request, self.admin_site.name
        return form

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        deleted, counts, permissions, protected = super().get_deleted_objects(objs, request)
        if lockout.locks_out(
            request, self.admin_site.name, {getattr(o, "name", o.pk) for o in objs}
        ):
            protected = [*protected, str(lockout.MESSAGE)]
        return deleted, counts, permissions, protected


class ReadOnlyPage(Page):
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class CappedPaginator(_Paginator):
    """Counting a million rows takes longer than showing a page of them."""

    @cached_property
    def count(self) -> int:
        rows: Any = self.object_list
        return int(rows.order_by()[:10_000].count())
