"""Sums that spare the admin's pages from reading every request, or every denial."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_throttlekit.models.base import InternalModel
from django_throttlekit.models.fields import ExactCharField


class PolicyTotal(InternalModel):
    """What became of the requests that one policy applied to, in five minutes."""

    policy = ExactCharField(_("policy"), max_length=200)
    starts_at = models.DateTimeField(_("from"))
    # Requests that another policy refused are neither allowed nor denied here.
    requests = models.PositiveBigIntegerField(_("requests"), default=0)
    allowed = models.PositiveBigIntegerField(_("allowed"), default=0)
    denied = models.PositiveBigIntegerField(_("denied"), default=0)
    missing = models.PositiveBigIntegerField(_("key missing"), default=0)
    untimed = models.PositiveBigIntegerField(_("wait unknown"), default=0, db_default=0)

    class Meta(InternalModel.Meta):
        constraints = [
            models.UniqueConstraint(fields=["starts_at", "policy"], name="throttlekit_total_once")
        ]


class DenialSummary(InternalModel):
    """Cached sums of half an hour of denials. Whoever deletes one must delete all later ones."""

    start = models.BigIntegerField(primary_key=True)  # in milliseconds since the epoch
    counts = models.JSONField()  # [start, policy, outcome, requests] for each policy and outcome
    minutes = models.JSONField()  # the same for each minute, which only short periods read
    subjects = models.JSONField()  # the requests refused, for the subjects with the most
    last_id = models.BigIntegerField()  # of the newest denial of any time when this was made
