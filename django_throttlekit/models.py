"""What is stored: policies, overrides, the audit of denials, and the database store's counters."""

from typing import Any

from django.db import connections, models, transaction
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from django_throttlekit import runtime
from django_throttlekit.core import clock
from django_throttlekit.db.access import moment
from django_throttlekit.policies.options import READERS
from django_throttlekit.policies.overrides import Rule
from django_throttlekit.policies.snapshot import Row


class StoredPolicy(models.Model):
    """A new policy or, under the name of one from code, a change to the fields filled in."""

    name = models.CharField(_("name"), max_length=200, unique=True)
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
    penalty = models.CharField(_("penalty"), max_length=64, blank=True)
    concurrency = models.PositiveIntegerField(_("concurrency"), null=True, blank=True)
    on_store_error = models.CharField(_("on store error"), max_length=16, blank=True)

    class Meta:
        verbose_name = _("policy")
        verbose_name_plural = _("policies")

    def __str__(self) -> str:
        return self.name

    def row(self) -> Row:
        options = {option: getattr(self, option) for option in READERS}
        filled = {
            option: value for option, value in options.items() if value not in (None, "", [], {})
        }
        return Row(self.name.strip(), self.enabled, filled)


class OverrideManager(models.Manager["Override"]):
    def live(self) -> models.QuerySet["Override"]:
        return self.exclude(expires_at__lte=moment(clock.now()))


class Override(models.Model):
    """Blocks, allows or re-rates an address, a network, a user or a key's value."""

    class Action(models.TextChoices):
        BLOCK = "block", _("Block")
        ALLOW = "allow", _("Allow")
        RATE = "rate", _("Give another rate")

    action = models.CharField(_("action"), max_length=8, choices=Action.choices)
    subject = models.CharField(_("subject"), max_length=200, db_index=True)
    # A key's value has a second digest, for `post:` keys, which fold it first.
    alias = models.CharField(max_length=64, blank=True, editable=False)
    policy = models.CharField(_("policy"), max_length=200, blank=True)
    rate = models.CharField(_("rate"), max_length=500, blank=True)
    expires_at = models.DateTimeField(_("expires"), null=True, blank=True)
    note = models.TextField(_("note"), blank=True)
    created_at = models.DateTimeField(_("created"), auto_now_add=True)

    objects = OverrideManager()

    class Meta:
        verbose_name = _("override")
        verbose_name_plural = _("overrides")

    def __str__(self) -> str:
        return f"{self.action} {self.subject} {self.rate}".strip()

    def rule(self) -> Rule:
        """As a worker would hold it. One that is not saved yet is the newest."""
        values = [getattr(self, field) for field in Rule._fields[1:-1]]
        return Rule.of([self.pk or 2**63, *values, self.expires_at])


class Denial(models.Model):
    """The denials of one subject by one policy, with one outcome, in one minute."""

    class Outcome(models.TextChoices):
        DENIED = "denied", _("Denied")
        BLOCKED = "blocked", _("Blocked")
        DRY_RUN = "dry_run", _("Dry run")
        FLAGGED = "flagged", _("Flagged for the view")
        UNAVAILABLE = "unavailable", _("Store down")

    policy = models.CharField(_("policy"), max_length=200)
    subject = models.CharField(_("subject"), max_length=200)
    outcome = models.CharField(_("outcome"), max_length=16, choices=Outcome.choices)
    minute = models.DateTimeField(_("time"), editable=False)
    count = models.PositiveBigIntegerField(_("count"), default=1)
    first_at = models.DateTimeField(_("first"))
    last_at = models.DateTimeField(_("last"))
    ip = models.CharField(_("address"), max_length=45, blank=True)
    # The primary key as text: users may be in another database, or deleted since.
    user = models.CharField(_("user"), max_length=200, blank=True)
    method = models.CharField(_("method"), max_length=16, blank=True)
    route = models.CharField(_("route"), max_length=300, blank=True)
    rate = models.CharField(_("limit reached"), max_length=64, blank=True)
    # The opaque part of the subject, so that a search for a key's value can use an index.
    digest = models.CharField(max_length=64, blank=True, editable=False)
    # The counters behind the denial, so that a reset finds those of a rate that a callable gave.
    counters = models.CharField(max_length=200, blank=True, editable=False)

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
                fields=["subject", "minute", "policy", "outcome"], name="throttlekit_denial_once"
            )
        ]
        indexes = [
            models.Index(fields=["minute", "id"], name="throttlekit_denial_minute"),
            models.Index(fields=["policy", "minute"], name="throttlekit_denial_policy"),
            models.Index(fields=["ip"], name="throttlekit_denial_ip"),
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
    """Likewise for the explain form."""

    class Meta:
        proxy = True
        default_permissions = ("view",)
        verbose_name = _("explanation")
        verbose_name_plural = _("explain a request")


class Counter(models.Model):
    """A counter of the database store."""

    name = models.CharField(max_length=255, primary_key=True)
    expires = models.BigIntegerField(db_index=True)
    state = models.BinaryField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


def _announce() -> None:
    if not runtime.under_test():
        runtime.current().loader.announce()


@receiver([post_save, post_delete], sender=StoredPolicy)
@receiver([post_save, post_delete], sender=Override)
def _on_change(using: str, **kwargs: Any) -> None:
    # Once a transaction, however many rows it changes.
    if not any(entry[1] is _announce for entry in connections[using].run_on_commit):
        transaction.on_commit(_announce, using, robust=True)
