"""The audit of denials, and the admin's pages that are built on it."""

from typing import Any, ClassVar

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_throttlekit.models.base import PrimaryManager
from django_throttlekit.models.fields import ExactCharField


class Denial(models.Model):
    """The denials of one subject at one address by one policy, with one outcome, in one minute."""

    class Outcome(models.TextChoices):
        DENIED = "denied", _("Denied")
        BLOCKED = "blocked", _("Blocked")
        DRY_RUN = "dry_run", _("Dry run")
        FLAGGED = "flagged", _("Flagged for the view")
        SHED = "shed", _("Shed")
        INVALID = "invalid", _("Cost unreadable")
        UNAVAILABLE = "unavailable", _("Unavailable")

    policy = ExactCharField(_("policy"), max_length=200)
    subject = ExactCharField(_("subject"), max_length=200)
    outcome = models.CharField(_("outcome"), max_length=16, choices=Outcome.choices)
    minute = models.DateTimeField(_("time"), editable=False)
    count = models.PositiveBigIntegerField(_("count"), default=1)
    first_at = models.DateTimeField(_("first"))
    last_at = models.DateTimeField(_("last"))
    ip = models.CharField(_("address"), max_length=45, blank=True)
    # The primary key as text: users may be in another database, or deleted since.
    user = ExactCharField(_("user"), max_length=200, blank=True)
    method = models.CharField(_("method"), max_length=16, blank=True)
    route = models.CharField(_("route"), max_length=300, blank=True)
    rate = models.CharField(_("limit reached"), max_length=64, blank=True)
    # The opaque part of the subject, so that a search for a key's value can use an index.
    digest = models.CharField(max_length=64, blank=True, editable=False)
    # The counters behind the denial, so that a reset finds those of a rate that a callable gave.
    counters = models.CharField(max_length=200, blank=True, editable=False)

    objects: ClassVar[PrimaryManager["Denial"]] = PrimaryManager()

    class Meta:
        verbose_name = _("denial")
        verbose_name_plural = _("denials")
        default_permissions = ("view",)
        permissions = [
            ("reset_subject", _("Can reset a subject's counters")),
            ("export_denial", _("Can export denials")),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["subject", "minute", "policy", "outcome", "ip"],
                name="throttlekit_denial_once",
            )
        ]
        indexes = [
            models.Index(fields=["minute", "id"], name="throttlekit_denial_minute"),
            models.Index(fields=["policy", "minute"], name="throttlekit_denial_policy"),
            # With this operator class, PostgreSQL finds a network's addresses by how they start.
            models.Index(
                fields=["ip"], name="throttlekit_denial_address", opclasses=["varchar_pattern_ops"]
            ),
            models.Index(fields=["user"], name="throttlekit_denial_user"),
            models.Index(fields=["digest"], name="throttlekit_denial_digest"),
        ]

    def __str__(self) -> str:
        return f"{self.subject}, {self.policy}"

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.minute = self.first_at.replace(second=0, microsecond=0)
        super().save(*args, **kwargs)


class Dashboard(Denial):
    """Gives the dashboard a place in the admin's menu, and a permission."""

    class Meta:
        proxy = True
        default_permissions = ("view",)
        verbose_name = verbose_name_plural = _("dashboard")


class Explanation(Denial):
    """Gives the explain form a place in the admin's menu, and a permission."""

    class Meta:
        proxy = True
        default_permissions = ("view",)
        verbose_name = _("explanation")
        verbose_name_plural = _("explain a request")


class Client(Denial):
    """Gives the client's page a place in the menu, permissions, and a history for each subject."""

    class Meta:
        proxy = True
        default_permissions = ("view",)
        permissions = [("erase_client", _("Can erase what is stored about a client"))]
        verbose_name = _("client")
        verbose_name_plural = _("clients")

    def __str__(self) -> str:
        return self.subject
