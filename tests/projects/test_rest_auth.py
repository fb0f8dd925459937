"""dj-rest-auth, with its registration and its second factors."""

import pytest

from tests.projects.project import start
from tests.projects.promises import EveryProject, passed


@pytest.fixture(scope="module")
def pair(programs, tmp_path_factory):
    directory, command = tmp_path_factory.mktemp("rest_auth"), ["django-admin", "startproject"]
    return start(programs, directory, "rest_auth", command, ["allauth", "dj-rest-auth"])


class TestRestAuth(EveryProject):
    @pytest.mark.parametrize(
        ("guesses", "limit"), [("codes", 5), ("old passwords", 10), ("codes to deactivate", 10)]
    )
    def test_guesses_outside_the_login_are_stopped(self, pair, guesses, limit):
        assert set(pair.plain.visits[guesses]) == {400}
        assert passed(pair.limited, guesses) == limit

    def test_after_those_guesses_the_right_code_is_not_checked(self, pair):
        assert (pair.plain.visits["right code"], pair.limited.visits["right code"]) == (200, 429)
