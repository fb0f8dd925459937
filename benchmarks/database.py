"""The admin on PostgreSQL: 1,000 denials and 100 ledger rows, and then a thousand times as many."""

import time
from datetime import timedelta

from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.test import Client
from django.utils import timezone

from benchmarks.harness import project, race, table
from tests.support.servers import Postgres

SMALL, LARGE = 1000, 1_000_000
POLICIES = {
    **{f"p{n}": {"rate": "5/min"} for n in range(4)},
    "trial": {"rate": "5/min", "dry_run": True},
    "api": {"rate": "1000/month", "key": "user"},
}
# All the denials lie in the last 24 hours, which is what the dashboard adds up. Each address has
# five, every tenth is a dry run's, and one in a hundred is the operator's own.
ROWS = """
INSERT INTO django_throttlekit_denial (policy, subject, outcome, minute, count, first_at, last_at,
    ip, "user", method, route, rate, digest, counters)
SELECT CASE WHEN n % 10 = 0 THEN 'trial' ELSE 'p' || n % 4 END, 'ip:' || ip,
    CASE WHEN n % 10 = 0 THEN 'dry_run' ELSE 'denied' END, at, 3, at, at, ip,
    CASE WHEN n % 100 = 1 THEN '1' ELSE '' END, 'GET', 'ok/', '5/min',
    CASE WHEN n = 2 THEN '{digest}' ELSE '' END, ''
FROM generate_series(1, {size}) n,
    LATERAL (SELECT host('10.0.0.0'::inet + n % ({size} / 5)) AS ip,
        date_trunc('minute', now()) - ({size} - n)::bigint * 1400 / {size} * interval '1 min' AS at
    ) r
"""
PAGES = {  # the URL, what is typed in its search box, and what the page must show
    "Denials": ("denial/", None, "ip:10."),
    "Denials of a policy": ("denial/?policy=p1&outcome=refused", None, "ip:10."),
    "Search for an address": ("denial/", "10.0.0.1", "10.0.0.1<"),
    "Search for a network": ("denial/", "10.0.0.0/28", "10.0.0.1<"),
    "Search for a key's value": ("denial/", "secret", "10.0.0.2<"),
    "A member's page": ("client/", "admin", "Quota periods"),
    "An address's page": ("client/", "10.0.0.1", "All their denials"),
    "Policies": ("storedpolicy/", None, "trial"),
    "Dashboard, last hour": ("dashboard/?period=hour", None, "ip:10."),
    "Dashboard, last 24 hours": ("dashboard/", None, "ip:10."),
    "Dashboard, last 30 days": ("dashboard/?period=month", None, "ip:10."),
}


def main(postgres):
    from django.contrib.auth.models import User

    from django_throttlekit.audit import summaries
    from django_throttlekit.policies.subjects import opaque
    from django_throttlekit.runtime.lifetime import current_runtime

    [quota] = current_runtime().config.policies["api"].limits
    databases = {SMALL: settings.DATABASES["default"]["NAME"], LARGE: postgres.database()["NAME"]}
    loads = {}
    for size, name in databases.items():
        switch_to(name)
        call_command("migrate", verbosity=0)
        postgres.query(ROWS.format(size=size, digest=opaque("secret")), name)
        fill_ledger(size // 10, quota.counter)
        postgres.query("VACUUM ANALYZE", name)
        client = Client()
        client.force_login(User.objects.create_superuser("admin"))
        loads.update({(page, size): loading(client, name, *PAGES[page]) for page in PAGES})
    started = time.perf_counter()
    summaries.catch_up()  # what workers do as each half hour ends
    summarising = time.perf_counter() - started
    took = race(loads, 7)
    table(
        ["Admin page", "1,000 denials, ms", "1,000,000 denials", "Ratio"],
        *([p, took[p, SMALL], took[p, LARGE], took[p, LARGE] / took[p, SMALL]] for p in PAGES),
    )
    print(f"Summarising the million rows, which is done once, took {summarising:.1f} s.")


def fill_ledger(size, counter):
    """Ten months for each customer, up to the present one."""
    from django_throttlekit.models import QuotaUsage

    month = timezone.now().replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    starts = [
        (month + timedelta(15 - 30.4 * ago)).replace(day=1, hour=0, minute=0)
        for ago in range(-1, 10)
    ]
    same = {"policy": "api", "rate": "1000/month", "limit": 1000, "counter": counter}
    rows = (
        QuotaUsage(
            subject=f"user:{n // 10 + 1}",
            starts_at=starts[n % 10 + 1],
            ends_at=starts[n % 10],
            keep_until=starts[0],
            used=(used := n * 37 % 997),
            used_since_reset=used,
            share=used / 1000,
            **same,
        )
        for n in range(size)
    )
    QuotaUsage.objects.bulk_create(rows, batch_size=2000)


def loading(client, database, url, text, expected):
    url = f"/admin/django_throttlekit/{url}"

    def load():
        switch_to(database)
        for _connected in False, True:
            started = time.perf_counter()
            response = client.post(url, {"q": text}, follow=True) if text else client.get(url)
            assert expected in response.text, url
        return (time.perf_counter() - started) * 1000

    return load


def switch_to(name):
    connection.close()
    connection.settings_dict["NAME"] = name


if __name__ == "__main__":
    with Postgres() as server:
        ours = {"POLICIES": POLICIES, "STATE_DIR": str(server.dir / "state")}
        with project(DATABASES={"default": server.database()}, THROTTLEKIT=ours):
            main(server)
