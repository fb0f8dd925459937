"""Policies that are stored in the database."""

from typing import ClassVar

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_throttlekit.models.base import InternalModel, PrimaryManager
from django_throttlekit.models.fields import ExactCharField
from django_throttlekit.policies.options import STORED
from django_throttlekit.policies.snapshot import Row


class StoredPolicy(models.Model):
    """A policy made in the admin, or the changes to a declared policy of the same name."""

    name = ExactCharField(_("name"), max_length=200, unique=True)
    enabled = models.BooleanField(_("enabled"), default=True)
    rate = models.CharField(_("rate"), max_length=500, blank=True)
    key = models.JSONField(_("key"), null=True, blank=True)
    algorithm = models.CharField(_("algorithm"), max_length=32, blank=True)
    burst = models.PositiveBigIntegerField(_("burst"), null=True, blank=True)
    buckets = models.PositiveIntegerField(_("buckets"), null=True, blank=True)
    cost = models.PositiveBigIntegerField(_("cost"), null=True, blank=True)
    method = models.JSONField(_("method"), null=True, blank=True)
    paths = models.JSONField(_("paths"), null=True, blank=True)
    views = models.JSONField(_("views"), null=True, blank=True)
    exclude = models.JSONField(_("exclude"), null=True, blank=True)
    tiers = models.JSONField(_("tiers"), null=True, blank=True)
    dry_run = models.BooleanField(_("dry run"), null=True, blank=True)
    count_if = models.JSONField(_("count if"), null=True, blank=True)
    penalty = models.CharField(_("penalty"), max_length=500, blank=True)
    concurrency = models.PositiveIntegerField(_("concurrency"), null=True, blank=True)
    on_store_error = models.CharField(_("on store error"), max_length=16, blank=True)
    notify_at = models.JSONField(_("notify at"), null=True, blank=True)
    max_wait = models.CharField(
        _("max wait"), max_length=500, blank=True, default="", db_default=""
    )
    ban = models.CharField(_("ban"), max_length=500, blank=True, default="", db_default="")
    headers = models.BooleanField(_("headers"), null=True, blank=True)
    message = models.CharField(_("message"), max_length=500, blank=True, default="", db_default="")
    # The declared options that this row takes away. Taking away the rate makes it unlimited.
    removed = models.JSONField(_("removed"), null=True, blank=True)
    # A digest of the last form that saved the row, so that resending that form is no conflict.
    stamp = models.CharField(max_length=32, blank=True, editable=False)

    objects: ClassVar[PrimaryManager["StoredPolicy"]] = PrimaryManager()

    class Meta:
        verbose_name = _("policy")
        verbose_name_plural = _("policies")

    def __str__(self) -> str:
        return self.name

    def row(self) -> Row:
        removed = self.removed if isinstance(self.removed, list) else []
        options: dict[str, object] = {}
        for option in STORED:
            if (value := getattr(self, option, None)) not in (None, "", [], {}):
                options[option] = value
            elif option in removed:
                options[option] = None
        return Row(self.name.strip(), self.enabled, options)

    def hold(self, row: Row) -> None:
        """Take the values of a row, as `row()` would give them."""
        self.name, self.enabled = row.name, row.enabled
        for field in self._meta.fields:
            if field.name in STORED:
                value = row.options.get(field.name)
                setattr(self, field.name, field.get_default() if value is None else value)
        self.removed = [option for option, value in row.options.items() if value is None] or None


class PolicySwitch(InternalModel):
    """A use of the command `disable` or `enable`. The admin's own log cannot do without a user."""

    policy = ExactCharField(max_length=200)
    enabled = models.BooleanField()
    created_at = models.DateTimeField(auto_now_add=True)
