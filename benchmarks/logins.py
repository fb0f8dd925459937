"""The time that the login guard adds to a failed login, beside django-axes on the same Redis."""

import logging

from django.contrib.auth import authenticate
from django.test import override_settings

from benchmarks.harness import check_limits, project, race, request, table, timed

GUARD, AXES = "django_throttlekit.auth.LoginGuard", "axes.backends.AxesStandaloneBackend"
CONTRIB = "admin", "auth", "contenttypes", "sessions", "messages"
ONE_COUNT = [["ip_address", "username"]]
THREE_COUNTS = [*ONE_COUNT, "ip_address", "username"]  # as the guard has
CLIENTS = 1_000_000  # so that each guess is a new client's, and none is refused


class Counting:
    """Turns every password down at once. A real hash would drown what is being measured."""

    checks = 0

    def authenticate(self, request, username, password):
        Counting.checks += 1


def guess(sent):
    """Whether the password was checked."""
    before = Counting.checks
    authenticate(sent, username=f"user@{sent.META['REMOTE_ADDR']}", password="guess")
    return Counting.checks > before


def login_from(ip):
    sent = request(ip, "/login/")
    sent.method = "POST"
    return sent


def checked(sent):
    assert guess(sent)


batch = timed(checked, login_from, CLIENTS)


def using(first=None, counts=ONE_COUNT):
    """axes counts in a receiver of Django's signal, so it is switched off for the others."""
    return override_settings(
        AUTHENTICATION_BACKENDS=[*filter(None, [first]), f"{__name__}.Counting"],
        AXES_ENABLED=first == AXES,
        AXES_LOCKOUT_PARAMETERS=counts,
    )


def contender(*setup):
    def run():
        with using(*setup):
            batch()  # to warm up, since a change of settings makes the limiter start anew
            return batch()

    return run


def main():
    logging.disable()  # axes logs each failure, which is not held against it
    with project(
        INSTALLED_APPS=[
            *(f"django.contrib.{app}" for app in CONTRIB),
            "django_throttlekit",
            "axes",
        ],
        AXES_HANDLER="axes.handlers.cache.AxesCacheHandler",
        AXES_FAILURE_LIMIT=5,
        AXES_COOLOFF_TIME=0.25,
        SILENCED_SYSTEM_CHECKS=["axes.W002", "axes.W003"],
    ):
        for backend in GUARD, AXES:
            with using(backend):
                check_limits(backend, lambda: guess(login_from("192.0.2.2")), 5)
        setups = {"bare": (), "ours": (GUARD,), "three": (AXES, THREE_COUNTS), "one": (AXES,)}
        times = race({name: contender(*setup) for name, setup in setups.items()}, 11)
    ours, three, one = (times[name] - times["bare"] for name in ("ours", "three", "one"))
    table(
        ["Added to a failed login, µs", "The guard", "django-axes", "Ratio"],
        ["axes keeps the guard's three counts", ours, three, f"{ours / three:.2f}"],
        ["axes keeps one count", ours, one, f"{ours / one:.2f}"],
    )


if __name__ == "__main__":
    main()
