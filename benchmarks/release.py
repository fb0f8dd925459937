"""This checkout beside the last release. Each runs in a process of its own, and they take turns."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import project, race, request, table, timed

RELEASE = "7804806"
ROOT = Path(__file__).resolve().parents[1]
GUARDED = ["django_throttlekit.auth.LoginGuard", f"{__spec__.name}.Instant"]
CASES = {
    "allowed": "An allowed request, with its headers read",
    "denied": "A repeated denial, with a session cookie and its headers read",
    "failed": "A failed login",
    "signed_in": "A good login",
}


class Instant:
    """Checks a password at once. A real hash would drown what is being measured."""

    user = None

    def authenticate(self, request, username, password):
        return Instant.user if password == "right" else None


def contenders():
    from django.contrib.auth import authenticate, get_user_model

    from benchmarks.views import bare
    from django_throttlekit import ratelimit

    def with_session(ip):
        sent = request("192.0.2.1")
        sent.META["HTTP_COOKIE"] = f"sessionid={'a' * 32}"
        return sent

    def read(view, status):
        def call(sent):
            response = view(sent)
            assert response.status_code == status
            return list(response.items())

        return call

    def sign_in(sent):
        assert authenticate(sent, username="ada", password="right")

    def guess(sent):
        authenticate(sent, username=sent.META["REMOTE_ADDR"], password="guess")

    Instant.user = get_user_model().objects.create(username="ada")
    sys.modules[__spec__.name] = sys.modules[__name__]  # Django imports the backend by this name
    spent = ratelimit("1/h")(bare)
    spent(with_session(None))
    return {
        "allowed": timed(read(ratelimit("1000/h")(bare), 200)),
        "denied": timed(read(spent, 429), with_session),
        "failed": timed(guess, clients=1_000_000),
        "signed_in": timed(sign_in),
    }


def serve():
    with project(AUTHENTICATION_BACKENDS=GUARDED):
        batches = contenders()
        for case in sys.stdin:
            print(batches[case.strip()](), flush=True)


@contextmanager
def running(package_parent):
    """Gives a function that times a batch of a case, with the package of that folder."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(package_parent), str(ROOT)])}
    command = [sys.executable, "-P", "-m", __spec__.name, "serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as child:

        def batch(case):
            print(case, file=child.stdin, flush=True)
            return float(child.stdout.readline())

        yield batch


def main():
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        files = subprocess.check_output(["git", "archive", RELEASE, "django_throttlekit"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
        trees = {tree: stack.enter_context(running(tree)) for tree in (ROOT, folder)}
        took = race({(case, tree): partial(trees[tree], case) for case in CASES for tree in trees})
    rows = [(words, took[case, ROOT], took[case, folder]) for case, words in CASES.items()]
    table(
        ["Case", "Now, µs", "1.1.0, µs", "Ratio"],
        *([words, now, then, f"{now / then:.2f}"] for words, now, then in rows),
    )


if __name__ == "__main__":
    serve() if sys.argv[1:] else main()
