"""Wagtail's starter site."""

import re

import pytest

from tests.projects.project import Runserver, start
from tests.projects.promises import EveryProject, passed


@pytest.fixture(scope="module")
def pair(programs, tmp_path_factory):
    directory, command = tmp_path_factory.mktemp("wagtail"), ["wagtail", "start"]
    return start(programs, directory, "wagtail", command, ["Wagtail"], "mysite/settings/dev.py")


class TestWagtail(EveryProject):
    own_tests = EveryProject.own_tests + 4  # the starter site's

    @pytest.mark.parametrize("guesses", ["old passwords", "passwords of a private page"])
    def test_guesses_outside_the_login_are_stopped(self, pair, guesses):
        assert set(pair.plain.visits[guesses]) == {200}
        assert passed(pair.limited, guesses) == 10

    def test_a_server_refuses_a_flood_but_no_images_or_health_checks(self, pair):
        with Runserver(pair.limited) as site:
            for _ in range(15):
                images = re.findall(r'src="(.*?)"', site.request("/gallery/").body.decode())
                assert [site.request(image).status for image in images] == [200] * 24
            assert [site.request("/health/").status for _ in range(60)] == [200] * 60
            flood = [site.request("/health/").status for _ in range(226)]
            assert flood == [200] * 225 + [429]
            assert site.request("/django-admin/login/").status == 200
