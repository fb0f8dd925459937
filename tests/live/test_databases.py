"""Real workers on MariaDB, and on a database that has few connections to give."""

import pytest

from tests.live.test_exact import RACE, assert_healthy, caches
from tests.project.settings import MIDDLEWARE
from tests.support.mariadb import mariadb  # noqa: F401
from tests.support.site import Site
from tests.support.suites import DATABASE_SIDE, assert_passes

ALIKE = ["aB3", "Ab3", "áb3", "ab3", "ab3 "]
FIRST_ROWS = """
INSERT INTO django_throttlekit_counter VALUES ('aB3', 7, 'state');
INSERT INTO django_throttlekit_storedpolicy
    (name, enabled, rate, algorithm, penalty, on_store_error)
    VALUES ('aB3', 1, '1/h', '', '', '');
INSERT INTO django_throttlekit_override (action, subject, alias, policy, rate, note, created_at)
    VALUES ('block', 'aB3', '', 'aB3', '', '', now());
INSERT INTO django_throttlekit_denial (policy, subject, outcome, minute, count, first_at, last_at,
        ip, user, method, route, rate, digest, counters)
    VALUES ('aB3', 'aB3', 'denied', '2027-01-15', 1, '2027-01-15', '2027-01-15',
        '', 'aB3', '', '', '', '', '')
"""
ADD_AND_COUNT = f"""
for text in {ALIKE[1:]}:
    Counter.objects.create(name=text, expires=0, state=b"")
    for model, fields in [
        (StoredPolicy, ["name"]),
        (Override, ["subject", "policy"]),
        (Denial, ["subject", "policy", "user"]),
    ]:
        row = model.objects.first()
        vars(row).update(dict.fromkeys(fields, text), id=None)
        row.save()
        for field in fields:
            model.objects.get(**{{field: text}})
print(
    bytes(Counter.objects.get(name="aB3").state),
    [model.objects.count() for model in (Counter, StoredPolicy, Override, Denial)],
    Override.objects.filter(subject__icontains="AB3").count(),
)
"""


@pytest.fixture
def maria(request):
    return request.getfixturevalue("mariadb")


def test_on_mariadb_old_rows_stay_and_names_that_look_alike_are_then_apart(maria):
    database = maria.database()
    site = Site(DATABASES={"default": database})
    try:
        site.manage("migrate", "django_throttlekit", "0001")
        for sql in FIRST_ROWS.split(";"):
            maria.query(sql, database["NAME"])
        site.manage("migrate")
        assert site.shell(ADD_AND_COUNT) == "b'state' [5, 5, 5, 5] 5"
    finally:
        site.__exit__()


def test_the_database_side_passes_on_mariadb(maria):
    # Django's own table of users cannot hold both "ada" and "Ada" there.
    arguments = [*DATABASE_SIDE, "-k", "not a_name_that_fits_two_users"]
    assert_passes(arguments, DATABASES={"default": maria.database()})


def test_the_race_holds_on_mariadb_and_every_denial_is_written(request, maria):
    database = maria.database(ATOMIC_REQUESTS=True)
    with Site(DATABASES={"default": database}, **caches("mariadb", request)) as site:
        assert site.flood("/race/", 400) == {200: 100, 429: 300}
        site.stop()
        assert_healthy(site)
    denied = maria.query("SELECT sum(count) FROM django_throttlekit_denial", database["NAME"])
    assert denied == [(300,)]


def test_four_workers_and_a_role_with_five_connections_serve_every_view(request, postgres):
    database = postgres.database(ATOMIC_REQUESTS=True)  # so each request has one before we ask
    role = database["USER"] = database["NAME"]
    postgres.query(f"CREATE USER {role} CONNECTION LIMIT 5; ALTER DATABASE {role} OWNER TO {role}")
    with Site(
        arguments=["--threads", "1"],
        DATABASES={"default": database},
        MIDDLEWARE=["tests.project.views.one_connection_at_a_time", *MIDDLEWARE],
        **caches("database", request),
    ) as site:
        assert site.flood("/race/", 200) == {200: 100, 429: 100}
        assert_healthy(site)


@pytest.mark.parametrize("store", ["embedded", "pymemcache", "database"])
def test_the_race_holds_under_gevent(request, postgres, store):
    more = {"DATABASES": {"default": postgres.database()}} if store == "database" else {}
    gevent = ["--worker-class", "gevent", "--preload"]
    with Site(
        workers=2, arguments=gevent, THROTTLEKIT=RACE, **more, **caches(store, request)
    ) as site:
        assert site.flood("/ok/", 300, threads=50, ip="203.0.113.77") == {200: 100, 429: 200}
        assert_healthy(site)
