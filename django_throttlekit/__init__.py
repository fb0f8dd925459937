"""Exact rate limiting for Django."""

from django_throttlekit import limiter
from django_throttlekit.core.decision import Decision, Usage
from django_throttlekit.decorators import ratelimit
from django_throttlekit.engine.outcome import RateLimited
from django_throttlekit.engine.reservation import Reservation
from django_throttlekit.policies.options import ALL, UNSAFE
from django_throttlekit.policies.policy import Policy
from django_throttlekit.quotas.plans import Plan
from django_throttlekit.web.state import decision_for

__all__ = [
    "ALL",
    "UNSAFE",
    "Decision",
    "Plan",
    "Policy",
    "RateLimited",
    "Reservation",
    "Usage",
    "decision_for",
    "limiter",
    "ratelimit",
]
