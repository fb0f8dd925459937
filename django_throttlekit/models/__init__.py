"""What is stored in the project's database."""

from django_throttlekit.models.audit import Client, Dashboard, Denial, Explanation
from django_throttlekit.models.ledger import LedgerMark, QuotaGrant, QuotaNotice, QuotaUsage
from django_throttlekit.models.overrides import Override
from django_throttlekit.models.policies import PolicySwitch, StoredPolicy
from django_throttlekit.models.totals import DenialSummary, PolicyTotal
from django_throttlekit.models.workers import Counter, Host, Revision

__all__ = [
    "Client",
    "Counter",
    "Dashboard",
    "Denial",
    "DenialSummary",
    "Explanation",
    "Host",
    "LedgerMark",
    "Override",
    "PolicySwitch",
    "PolicyTotal",
    "QuotaGrant",
    "QuotaNotice",
    "QuotaUsage",
    "Revision",
    "StoredPolicy",
]
