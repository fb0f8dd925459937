"""Overrides: blocks, allows and other rates for one client."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_throttlekit.core import clock
from django_throttlekit.core.clock import moment
from django_throttlekit.models.base import PrimaryManager
from django_throttlekit.models.fields import ExactCharField
from django_throttlekit.overrides.index import Rule


class OverrideManager(PrimaryManager["Override"]):
    def live(self) -> models.QuerySet["Override"]:
        return self.exclude(expires_at__lte=moment(clock.now()))


class Override(models.Model):
    """Blocks, allows or re-rates an address, a network, a user or a key's value."""

    class Action(models.TextChoices):
        BLOCK = "block", _("Block")
        ALLOW = "allow", _("Allow")
        RATE = "rate", _("Give another rate")

    action = models.CharField(_("action"), max_length=8, choices=Action.choices)
    subject = ExactCharField(_("subject"), max_length=200, db_index=True)
    # A key's value has a second digest, for `post:` keys, which fold it first.
    alias = models.CharField(max_length=64, blank=True, editable=False)
    policy = ExactCharField(_("policy"), max_length=200, blank=True)
    rate = models.CharField(_("rate"), max_length=500, blank=True)
    expires_at = models.DateTimeField(_("expires"), null=True, blank=True)
    note = models.TextField(_("note"), blank=True)
    # The policy whose `ban` made this block, if one did.
    banned_by = ExactCharField(
        max_length=200, default="", db_default="", editable=False, db_index=True
    )
    created_at = models.DateTimeField(_("created"), auto_now_add=True)

    objects = OverrideManager()

    class Meta:
        verbose_name = _("override")
        verbose_name_plural = _("overrides")

    def __str__(self) -> str:
        return f"{self.action} {self.subject} {self.rate}".strip()

    def rule(self) -> Rule:
        """The override as workers hold it in memory. An unsaved one counts as the newest."""
        values = [getattr(self, field) for field in Rule._fields[1:-1]]
        return Rule.of([self.pk or 2**63, *values, self.expires_at])
