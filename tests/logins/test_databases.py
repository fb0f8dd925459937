"""Names under the collations that take different spellings for one."""

import json
import shutil

import pytest

from django_throttlekit.logins.folding import fold
from tests.logins.conftest import GUARD, MODEL
from tests.support.mariadb import mariadb  # noqa: F401
from tests.support.site import Site

SCRIPT = """
import json
from django.contrib.auth import authenticate
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.test import RequestFactory

call_command("migrate", "auth", verbosity=0)
call_command("migrate", "django_throttlekit", verbosity=0)
if connection.vendor == "postgresql":
    with connection.cursor() as cursor:
        cursor.execute(
            "CREATE COLLATION loose (provider=icu, locale='und-u-ks-level1', deterministic=false);"
            "DROP INDEX auth_user_username_6821ab7c_like;"
            "ALTER TABLE auth_user ALTER username TYPE varchar(150) COLLATE loose"
        )
    User._meta.get_field("username").db_collation = "loose"
User.objects.create_user("ada", password="right")
request = RequestFactory().post("/")
guesses = [(name, "guess") for name in "ada áda àda adä Ada".split()]
tries = [("ÁDA", "right"), *guesses, ("âda", "right")]
print(json.dumps([bool(authenticate(request, username=n, password=p)) for n, p in tries]))
"""


@pytest.mark.parametrize("server", ["postgres", "mariadb"])
def test_spellings_count_as_one(request, server):
    databases = {"default": request.getfixturevalue(server).database()}
    site = Site(DATABASES=databases, AUTHENTICATION_BACKENDS=[GUARD, MODEL])  # never started
    request.addfinalizer(lambda: shutil.rmtree(site.dir))
    found = json.loads(site.shell(SCRIPT))
    assert found == [True] + [False] * 6


def test_no_character_passes_for_a_plain_one_or_for_none_unless_it_folds_so(mariadb):  # noqa: F811
    letter = "CONVERT(CHAR(seq USING utf32) USING utf8mb4) COLLATE utf8mb4_unicode_520_ci"
    every = "seq_1_to_130000 WHERE seq NOT BETWEEN 0xD800 AND 0xDFFF"
    weights = dict(mariadb.query(f"SELECT seq, WEIGHT_STRING({letter}) FROM {every}"))
    plain = {b"": "", **{weights[code]: chr(code) for code in range(33, 127)}}
    alike = {chr(code): plain[weight] for code, weight in weights.items() if weight in plain}
    assert len(alike) > 2000
    assert [odd for odd, same in alike.items() if fold(f"x{odd}x") != fold(f"x{same}x")] == []
