import subprocess
import sys

import pytest

from django_throttlekit import Policy, ratelimit
from django_throttlekit.errors import ConfigError
from django_throttlekit.models import StoredPolicy
from django_throttlekit.policies.options import NOT_ON_DECORATORS, OPTIONS, STORED
from django_throttlekit.policies.typing import Options, PolicyOptions

WITH_A_NEW_ENTRY = """
import django
from django.core.management import call_command
from django_throttlekit.policies import options

options.OPTIONS["tag"] = options.STORED["tag"] = options.Option(
    read=lambda value, where: str(value).upper(), label="Tag"
)
django.setup()
call_command("check")
call_command("makemigrations", "django_throttlekit", dry_run=True)

from django_throttlekit import Policy
from django_throttlekit.admin.policies import StoredPolicyAdmin

assert Policy("p", "1/s", tag="a").parsed["tag"] == "A"
assert "tag" in StoredPolicyAdmin.form.base_fields
assert "tag" in StoredPolicyAdmin.fieldsets[-1][1]["fields"]
"""


def test_every_option_has_its_type():
    assert {"rate", *PolicyOptions.__annotations__} == set(OPTIONS)
    assert {"rate", *Options.__annotations__} == set(OPTIONS) - NOT_ON_DECORATORS


def test_the_options_that_can_be_stored_are_those_with_a_column():
    assert {field.name for field in StoredPolicy._meta.fields} & set(OPTIONS) == set(STORED)


@pytest.mark.parametrize("option", sorted(NOT_ON_DECORATORS))
def test_a_decorator_refuses_what_the_table_keeps_from_it(option):
    with pytest.raises(ConfigError, match="E005"):
        ratelimit("1/s", **{option: None})


def test_a_policy_has_every_option_parsed_or_its_default():
    parsed = Policy.build("p", {"rate": "1/s", "cost": " 3 "}, "p").parsed
    assert parsed.keys() == OPTIONS.keys()
    assert (parsed["cost"], parsed["buckets"], parsed["burst"]) == (3, 10, None)


def test_django_starts_while_a_new_option_has_no_column_yet():
    ran = subprocess.run([sys.executable, "-c", WITH_A_NEW_ENTRY], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
