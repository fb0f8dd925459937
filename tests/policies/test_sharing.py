import pytest

from django_throttlekit import ratelimit
from django_throttlekit.errors import ConfigError
from django_throttlekit.testing import isolated
from tests.project.views import ok
from tests.support import left


def test_tests_may_give_one_group_different_rates(rf):
    not_collected_yet = []
    for limit in 2, 5:
        with isolated():
            view = ratelimit(f"{limit}/h", group="tests")(ok)
            not_collected_yet.append(view)
            assert left(view(rf.get("/"))) == limit - 1


def test_the_views_of_one_test_must_agree():
    with isolated():
        view = ratelimit("2/h", group="tests")(ok)
        with pytest.raises(ConfigError, match="E008"):
            ratelimit("5/h", group="tests")(view)
