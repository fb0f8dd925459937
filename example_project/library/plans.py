"""Members of the group "pro" get more. A member's month starts on the day that they joined."""

from django.contrib.auth.models import AnonymousUser, User

from django_throttlekit import Plan

Visitor = User | AnonymousUser
API = {"free": "10/min, 1000/month", "pro": "600/min, 500000/month"}
WORDS = {"free": "50/month", "pro": "100/month"}  # so few that a few clicks spend them
OVERAGE = {"free": 0, "pro": 1000}  # the words past the plan and the credit, to be billed later
TOP_UP = 100


def plan_name(user: Visitor) -> str:
    return "pro" if user.groups.filter(name="pro").exists() else "free"


def api_plan(user: Visitor) -> Plan:
    return Plan(API[plan_name(user)], renews=getattr(user, "date_joined", None))


def reading_plan(user: Visitor) -> Plan:
    name, joined = plan_name(user), getattr(user, "date_joined", None)
    return Plan(WORDS[name], renews=joined, overage=OVERAGE[name], concurrency=1)
