"""The admin with 1,000 audit rows, and with 1,000,000, on PostgreSQL."""

import time
from functools import partial

from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.test import Client

from benchmarks.harness import against, project, race, table
from tests.support.servers import Postgres

ROWS = """
INSERT INTO django_throttlekit_denial (policy, subject, outcome, minute, count, first_at, last_at,
    ip, "user", method, route, rate, digest, counters)
SELECT 'p' || n % 5, 'ip:' || ip, 'denied', at, 3, at, at, ip, '', 'GET', 'ok/', '5/min', '', ''
FROM generate_series({first}, {last}) n,
    LATERAL (SELECT host('10.0.0.0'::inet + n % 200000) AS ip,
        date_trunc('minute', now()) - {age} AS at) r;
ANALYZE
"""
PAGES = {  # the URL, and what is typed in its search box
    "List": ("denial/", None),
    "Search for an address": ("denial/", "10.0.1.1"),
    "Search for a key's value": ("denial/", "secret"),
    "Dashboard": ("dashboard/", None),
}


def main(postgres):
    from django.contrib.auth.models import User

    from django_throttlekit.models import Denial
    from django_throttlekit.policies.subjects import opaque

    batches = {}
    for size, name in (
        (1000, settings.DATABASES["default"]["NAME"]),
        (1_000_000, postgres.database()["NAME"]),
    ):
        switch_to(name)
        call_command("migrate", verbosity=0)
        postgres.query(ROWS.format(first=1, last=1000, age="n * interval '1 minute'"), name)
        postgres.query(
            ROWS.format(first=1001, last=size, age="(2880 + n % 37000) * interval '1 minute'"), name
        )
        Denial.objects.filter(ip="10.0.1.2").update(digest=opaque("secret"))
        client = Client()
        client.force_login(User.objects.create_superuser("admin"))
        for page, (url, text) in PAGES.items():

            def load(name=name, client=client, url=url, text=text):
                switch_to(name)
                send = partial(client.post, data={"q": text}) if text else client.get
                for _connected in False, True:
                    started = time.perf_counter()
                    assert "10.0." in send(f"/admin/django_throttlekit/{url}", follow=True).text
                return (time.perf_counter() - started) * 1000

            batches[page, size] = load
    took = race(batches, 11)
    table(
        ["Admin page", "1,000 rows, ms", "1,000,000 rows", "Ratio", "Target"],
        *(
            [p, took[p, 1000], took[p, 10**6], *against(took[p, 10**6] / took[p, 1000], 3)]
            for p in PAGES
        ),
    )


def switch_to(name):
    connection.close()
    connection.settings_dict["NAME"] = name


if __name__ == "__main__":
    with Postgres() as server, project(DATABASES={"default": server.database()}):
        main(server)
