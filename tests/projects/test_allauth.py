"""allauth, with second factors."""

import pytest

from tests.projects.project import start
from tests.projects.promises import EveryProject


@pytest.fixture(scope="module")
def pair(programs, tmp_path_factory):
    directory, command = tmp_path_factory.mktemp("allauth"), ["django-admin", "startproject"]
    return start(programs, directory, "allauth", command, ["allauth"])


class TestAllauth(EveryProject):
    def test_guesses_at_a_code_are_stopped_as_without_us(self, pair):
        stopped = {"checked": 5, "signed in": False}
        assert pair.limited.visits["codes"] == pair.plain.visits["codes"] == stopped

    def test_a_stranger_no_longer_locks_the_owner_out(self, pair):
        assert (pair.plain.visits["owner"], pair.limited.visits["owner"]) == (200, 302)
