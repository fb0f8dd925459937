"""The ledger: what each subject has used of each quota, whatever becomes of the store."""

from datetime import datetime

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_throttlekit.core.clock import moment, ms_of
from django_throttlekit.core.quotas import KEEP_GRANT
from django_throttlekit.models.base import InternalModel, PrimaryManager
from django_throttlekit.models.fields import ExactCharField


class QuotaUsage(models.Model):
    """One subject's use of one quota in one period."""

    policy = ExactCharField(_("policy"), max_length=200)
    subject = ExactCharField(_("subject"), max_length=200)
    starts_at = models.DateTimeField(_("from"))
    ends_at = models.DateTimeField(_("until"))
    # All that was used in the period, which is what to bill. A reset leaves it alone.
    used = models.BigIntegerField(_("used"), default=0)
    # The period's credit: the grants that count in it, less what was revoked or spent elsewhere.
    granted = models.BigIntegerField(_("granted"), default=0)
    # The use past the plan and the credit, and the most that the latest plan allows.
    overage = models.BigIntegerField(_("overage"), default=0, db_default=0)
    overage_limit = models.BigIntegerField(_("overage allowed"), default=0, db_default=0)
    # The rate of the latest charge or refusal, and its number without the grants.
    rate = models.CharField(_("rate"), max_length=64, blank=True)
    limit = models.BigIntegerField(_("limit"), default=0)
    used_since_reset = models.BigIntegerField(_("used since the last reset"), default=0)
    # `used_since_reset` over `limit` and `granted`, stored so that an index can order by it.
    share = models.FloatField(_("share used"), default=0)
    reset_at = models.DateTimeField(_("last reset"), null=True, blank=True)

    counter = ExactCharField(max_length=64, editable=False)
    generation = models.BigIntegerField(default=0, editable=False)  # the number of resets
    # What settlements have taken off `used_since_reset` after it had gone on the bill.
    returned = models.BigIntegerField(default=0, editable=False)
    # What has been taken off `granted`. Like `returned`, it only grows.
    withdrawn = models.BigIntegerField(default=0, db_default=0, editable=False)
    # The use since the last reset that a plan has covered, and that a lower plan still covers.
    covered = models.BigIntegerField(default=0, db_default=0, editable=False)
    # Whether this is the policy's longest quota, and when that, `rate` and `limit` were judged by.
    takes_credit = models.BooleanField(default=False, db_default=False, editable=False)
    rated_at = models.DateTimeField(null=True, editable=False)
    # The credit that the period has spent: lasting, the part of that from before the last reset,
    # and lapsing, by the millisecond at which it lapses. Then all that it has ever handed back.
    lasting_spent = models.BigIntegerField(default=0, db_default=0, editable=False)
    lasting_before_reset = models.BigIntegerField(default=0, db_default=0, editable=False)
    lapsing_spent = models.JSONField(null=True, editable=False)
    credit_returned = models.BigIntegerField(default=0, db_default=0, editable=False)
    # The time of the last grant, reset or use in an outage, any of which the store may have missed.
    adjusted_at = models.DateTimeField(null=True, editable=False)
    # The last write, and from which store if that is one host's. Stores catch up by these.
    written_at = models.DateTimeField(null=True, editable=False)
    written_by = models.BigIntegerField(null=True, editable=False)
    # Whether we have checked the store for a count from before the ledger existed.
    adopted = models.BooleanField(default=False, editable=False)
    # The thresholds that have been reached, each as "share@limit".
    announced = models.TextField(default="", editable=False)
    keep_until = models.DateTimeField(editable=False)

    objects = PrimaryManager["QuotaUsage"]()

    class Meta:
        verbose_name = verbose_name_plural = _("quota usage")
        default_permissions = ("view",)
        permissions = [
            ("grant_quota", _("Can add to a subject's quota")),
            ("export_quotausage", _("Can export quota usage")),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["subject", "starts_at", "counter"], name="throttlekit_usage_once"
            )
        ]
        indexes = [
            models.Index(fields=["policy", "starts_at"], name="throttlekit_usage_policy"),
            models.Index(fields=["share", "ends_at"], name="throttlekit_usage_share"),
            models.Index(fields=["adjusted_at"], name="throttlekit_usage_adjusted"),
            models.Index(fields=["written_at"], name="throttlekit_usage_written"),
            models.Index(fields=["keep_until"], name="throttlekit_usage_keep"),
        ]

    def __str__(self) -> str:
        return f"{self.subject}, {self.policy}"

    @property
    def past_plan(self) -> int:
        """The use since the last reset that no plan has covered."""
        uncovered = self.used_since_reset - self.covered
        # Older rows leave it to `limit` to say what is covered. But `limit` may be an override's,
        # which does not cover what credit and overage have paid for.
        lapsing = sum(self.lapsing_spent.values()) if self.lapsing_spent else 0
        paid = self.lasting_spent - self.lasting_before_reset + lapsing + self.overage
        return max(min(uncovered, max(self.used_since_reset - self.limit, paid)), 0)

    @property
    def credit(self) -> int:
        """What is unspent of the period's credit."""
        return max(self.granted - self.past_plan, 0)

    @property
    def remaining(self) -> int:
        return max(self.limit + self.granted - self.used_since_reset, self.credit)


class QuotaGrant(models.Model):
    """One addition to a quota. It outlives its period, so that its reference still counts once."""

    policy = ExactCharField(_("policy"), max_length=200)
    subject = ExactCharField(_("subject"), max_length=200)
    reference = ExactCharField(_("reference"), max_length=200, null=True, blank=True)
    amount = models.BigIntegerField(_("amount"))
    lasting = models.BooleanField(_("lasting"), default=False, db_default=False)
    revoked = models.BigIntegerField(_("revoked"), default=0, db_default=0)  # a part of `amount`
    created_at = models.DateTimeField(_("time"))
    keep_until = models.DateTimeField(editable=False)

    objects = PrimaryManager["QuotaGrant"]()

    class Meta:
        verbose_name = _("grant")
        verbose_name_plural = _("grants")
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(
                fields=["subject", "policy", "reference"], name="throttlekit_grant_once"
            )
        ]
        indexes = [models.Index(fields=["keep_until"], name="throttlekit_grant_keep")]

    def __str__(self) -> str:
        return f"{self.subject}, {self.policy}: {self.amount}"

    @property
    def ends_at(self) -> datetime | None:
        """The end of the period that it was made in, or None if it is lasting."""
        return None if self.lasting else moment(ms_of(self.keep_until) - KEEP_GRANT)


class QuotaNotice(InternalModel):
    """A threshold that has been reached. The worker that deletes this row sends the signal."""

    policy = ExactCharField(max_length=200)
    subject = ExactCharField(max_length=200)
    threshold = models.FloatField()
    usage = models.TextField()  # the other fields of a `Usage`, as JSON that release 1.1 can read
    credit = models.BigIntegerField(default=0, db_default=0)
    overage = models.BigIntegerField(default=0, db_default=0)


class LedgerMark(InternalModel):
    """The last batch that a worker wrote, so that retrying a commit never bills twice."""

    worker = models.UUIDField(primary_key=True)
    batch = models.BigIntegerField(default=0)
    # A batch that met locked rows has a mark of its own, with those that it has yet to write.
    waiting = models.JSONField(null=True)
    keep_until = models.DateTimeField()
