"""A made-up day of traffic, for the admin's pictures. A test site imports this in its shell."""

import random
from datetime import timedelta
from ipaddress import ip_address

from django.contrib.auth.models import User
from django.utils import timezone

from django_throttlekit import limiter
from django_throttlekit.core import clock
from django_throttlekit.models import Denial, Override, PolicyTotal
from django_throttlekit.testing import manual_clock

USED = {"acme-corp": 10_000, "globex": 8_640, "initech": 5_120, "umbrella": 1_310}
ROUTE = "api/v2/organisations/<slug:organisation>/reports/"


def fill():
    users = {name: User.objects.create(username=name) for name in USED}
    acme, now, dice = users["acme-corp"], timezone.now(), random.Random(3)
    for days, used in (62, 6_204), (31, 8_917):
        with manual_clock(clock.now() / 1000 - days * 86_400):
            limiter.hit("api", acme, used)
    for name, used in USED.items():
        limiter.hit("api", users[name], used)
    limiter.grant("api", acme, 2_000, reference="inv-1042", lasting=True)
    limiter.hit("api", acme, 2_000)
    limiter.hit("search", acme, 12)
    limiter.hit("site", ip_address("198.51.100.7"), 41)
    Override.objects.create(
        action="rate",
        subject=f"user:{acme.pk}",
        policy="search",
        rate="60/h",
        note="Trial of bulk search",
    )
    Override.objects.create(
        action="block",
        subject="ip:203.0.113.0/24",
        expires_at=now + timedelta(days=7),
        note="A scraper",
    )

    def deny(ago, policy, count, ip, user=None, outcome="denied", rate=""):
        at, subject = now - timedelta(minutes=ago), f"user:{user.pk}" if user else f"ip:{ip}"
        details = {"ip": ip, "user": user.pk if user else "", "method": "GET", "route": ROUTE}
        times = {"first_at": at, "last_at": at}
        Denial(
            policy=policy,
            subject=subject,
            outcome=outcome,
            count=count,
            rate=rate,
            **times,
            **details,
        ).save()

    for ago in range(5, 1400, 4):
        if 380 < ago < 520 and dice.random() < 0.7:
            deny(ago, "site", dice.randint(1, 160), "203.0.113.77", rate="300/min")
        elif dice.random() < 0.4:
            address = f"192.0.2.{dice.randrange(30)}"
            deny(ago, "stricter-site", dice.randint(1, 25), address, outcome="dry_run")
        else:
            deny(
                ago, "site", dice.randint(1, 25), f"198.51.100.{dice.randrange(4)}", rate="300/min"
            )
    for ago in range(840, 930, 5):
        deny(ago, "catalogue", dice.randint(20, 90), f"192.0.2.{ago % 250}", outcome="shed")
    deny(1, "search", 4, "2001:db8:85a3:8d3:1319:8a2e:370:7348", users["globex"], rate="20/h")
    for ago in 2, 6, 11:
        deny(ago, "api", dice.randint(5, 40), "198.51.100.7", acme, rate="10000/month")
    served = {"site": 184_200, "api": 27_070, "search": 3_480, "catalogue": 41_300}
    for policy, allowed in served.items():
        denied = sum(row.count for row in Denial.objects.filter(policy=policy))
        counts = {"requests": allowed + denied, "allowed": allowed, "denied": denied}
        PolicyTotal.objects.create(policy=policy, starts_at=now - timedelta(hours=1), **counts)
