class EveryProject:
    """What holds for each project. A subclass's module has the fixture `pair`."""

    own_tests = 20

    def test_ordinary_use_gets_the_same_statuses_and_redirects(self, pair):
        assert pair.limited.visits["steps"] == pair.plain.visits["steps"] != []

    def test_its_own_tests_pass_with_no_runner_set(self, pair):
        assert pair.limited.own_tests() == pair.plain.own_tests() == self.own_tests

    def test_our_checks_have_nothing_to_say(self, pair):
        done = pair.limited.manage("check")
        assert "throttlekit" not in done.stdout + done.stderr

    def test_guesses_at_a_password_are_stopped(self, pair):
        assert passed(pair.limited, "passwords from one address") == 5
        assert passed(pair.limited, "passwords from many addresses") == 25  # 30 with those

    def test_reset_mails_to_one_inbox_are_stopped(self, pair):
        assert (pair.plain.visits["mails"], pair.limited.visits["mails"]) == (5, 3)


def passed(project, guesses):
    """How many of a series of guesses got through, before all the rest were refused."""
    statuses = project.visits[guesses]
    count = statuses.index(429)
    assert set(statuses[count:]) == {429}
    assert set(statuses[:count]) <= {200, 400}
    return count
