"""Exact rate limiting for Django."""

from django_throttlekit import limiter
from django_throttlekit.core.decision import Decision
from django_throttlekit.decorators import ratelimit
from django_throttlekit.policies.options import ALL, UNSAFE
from django_throttlekit.policies.policy import Policy

__all__ = ["ALL", "UNSAFE", "Decision", "Policy", "limiter", "ratelimit"]
