"""What a newcomer does with the README, outside this checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
import zipfile

import django
import pytest

from tests.support.environment import STARTUP, new_venv
from tests.support.programs import need
from tests.support.samples import samples
from tests.support.servers import Server, wait_for
from tests.support.site import ROOT, Site

README = samples("README.md")
INSTALL, MIGRATE, TRY, EXAMPLE, DOCS, TEST = (
    line.split("#")[0].strip() for line in README["sh"].splitlines()
)
URLS = """
from django.contrib import admin
from django.contrib.auth import authenticate
from django.http import HttpResponse
from django.urls import path
import api, billing, views

urlpatterns = [
    path("admin/", admin.site.urls),
    path("contact/", views.contact),
    path("orders/", api.Orders.as_view()),
    path("report/", billing.report),
    path("top-up/", lambda request: HttpResponse(billing.top_up(request.user, "inv-7"))),
    path("guess/", lambda request: HttpResponse(authenticate(request, username="a", password="b"))),
]
views.contact.csrf_exempt = True
"""
ADMIN_SESSION = """
from django.contrib.auth.models import User
from django.test import Client
client = Client()
client.force_login(User.objects.create_superuser("admin"))
print(client.cookies["sessionid"].value)
"""


def run(command, cwd, **env):
    done = subprocess.run(command, cwd=cwd, env=clean(**env), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def clean(**more):
    ours = ("DJANGO_SETTINGS_MODULE", "VENV", "REDIS_URL")
    inherited = {name: value for name, value in os.environ.items() if name not in ours}
    return {**inherited, "PYTHONPATH": str(STARTUP), **more}


class Command(Server):
    """Serves a command that takes its address last."""

    request = Site.request

    def __init__(self, words, cwd):
        super().__init__()
        self.words, self.cwd = words, cwd

    def options(self):
        return {"cwd": self.cwd, "env": clean(XDG_STATE_HOME=str(self.dir), PYTHONUNBUFFERED="1")}

    def command(self):
        return [*self.words, f"127.0.0.1:{self.port}"]

    def ready(self):
        return wait_for(super().ready, 600, [OSError])  # it may have libraries to install


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository with the files of this working tree."""
    target, git = tmp_path_factory.mktemp("home") / "django-throttlekit", need("git")
    shutil.copytree(
        ROOT, target, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.sqlite3*", "dist")
    )
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "All"],
    ):
        run([git, *words], target)
    return target


@pytest.fixture(scope="module")
def dist(clone):
    run([sys.executable, "-m", "build", "--outdir", clone.parent / "dist"], clone)
    return clone.parent / "dist"


def test_the_wheel_and_the_sdist_carry_every_file(clone, dist):
    wanted = {
        str(p.relative_to(clone)) for p in clone.glob("django_throttlekit/**/*") if p.is_file()
    }
    assert {name.rpartition(".")[2] for name in wanted} == {
        "py",
        "lua",
        "html",
        "css",
        "js",
        "typed",
    }
    with (
        zipfile.ZipFile(*dist.glob("*.whl")) as wheel,
        tarfile.open(*dist.glob("*.tar.gz")) as sdist,
    ):
        assert wanted <= set(wheel.namelist())
        assert wanted <= {name.partition("/")[2] for name in sdist.getnames()}


@pytest.mark.parametrize("source", ["path", "wheel", "git"])
def test_a_new_project_runs_each_example_of_the_readme(clone, dist, tmp_path, source):
    pip = new_venv(tmp_path / "venv")
    env = {"PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}", "XDG_STATE_HOME": str(tmp_path)}
    *command, path = shlex.split(INSTALL)
    assert command == ["pip", "install"]
    what = {"path": path, "wheel": next(dist.glob("*.whl")), "git": f"git+{clone.as_uri()}"}[source]
    run([*pip, what, f"Django=={django.__version__}", "djangorestframework"], clone.parent, **env)
    run(["django-admin", "startproject", "mysite"], tmp_path, **env)
    project = tmp_path / "mysite"
    with open(project / "mysite/settings.py", "a") as settings:
        settings.write(README["settings.py"])
    assert "no issues" in run(["python", "manage.py", "check"], project, **env)  # still bare
    for name in README.keys() - {"sh", "settings.py"}:
        (project / name).write_text(README[name])
    (project / "mysite/urls.py").write_text(URLS)
    run(shlex.split(MIGRATE), project, **env)
    session = run(
        ["python", "manage.py", "shell", "--no-imports", "-c", ADMIN_SESSION], project, **env
    ).strip()
    with Command(
        [tmp_path / "venv/bin/python", "manage.py", "runserver", "--noreload"], project
    ) as site:
        signed_in = {"Cookie": f"sessionid={session}"}

        def send(path, count, method="GET"):
            return [site.request(path, None, method, headers=signed_in) for _ in range(count)]

        passing = [("/contact/", 5, "POST"), ("/orders/", 10), ("/guess/", 5)]
        for path, count, *method in passing:
            assert [a.status for a in send(path, count + 1, *method)] == [200] * count + [429]
        send("/top-up/", 2)
        assert send("/report/", 2)[1].body == b'{"used": 2, "limit": 1500}'
        so_far = 23 + 2 + 2
        need("curl")
        tried = run(["sh", "-c", TRY.replace(":8000", f":{site.port}")], project, no_proxy="*")
        counts = re.findall(r"(\d+) HTTP/1.1 (\d+)", tried)
        assert counts == [(str(300 - so_far), "404"), (str(1 + so_far), "429")]
        wait_for(
            lambda: (
                b"127.0.0.1"
                in site.request("/admin/django_throttlekit/denial/", headers=signed_in).body
            ),
            5,
        )
        assert site.request("/static/throttlekit/admin.css").status == 200


def test_the_readmes_command_serves_the_example(clone):
    for command in DOCS, TEST:
        assert command.removeprefix("python ") in (ROOT / ".ci/run").read_text()
    with Command([sys.executable, *shlex.split(EXAMPLE)[1:]], clone) as site:
        assert re.search(r"as admin, with the password \S+", site.log())
        answers = [site.request("/suggest/") for _ in range(6)]
        assert [(a.status, a.headers["X-RateLimit-Remaining"]) for a in answers] == [
            *((200, n) for n in "43210"),
            (429, "0"),
        ]
        time.sleep(int(answers[-1].headers["Retry-After"]))
        assert site.request("/suggest/").status == 200


def test_the_text_that_people_see_can_be_translated(clone, tmp_path):
    need("msgfmt")
    package = shutil.copytree(clone / "django_throttlekit", tmp_path / "package")
    (package / "locale").mkdir()
    run(
        [sys.executable, "-P", "-m", "django", "makemessages", "--locale", "nl", "--no-wrap"],
        package,
    )
    catalogue = package / "locale/nl/LC_MESSAGES/django.po"
    text = catalogue.read_text()
    for message in "Denials over time", "Once over the limit", "has no window", "Would deny":
        assert message in text
    source = 'msgid "Please try again in %(wait)s."\nmsgstr "'
    catalogue.write_text(text.replace(source, source + "Wacht %(wait)s."))
    run([sys.executable, "-P", "-m", "django", "compilemessages"], package)
    policies = {"POLICIES": {"site": {"rate": "1/h", "paths": ["/*"]}}}
    with Site(
        workers=1, THROTTLEKIT=policies, LANGUAGE_CODE="nl", LOCALE_PATHS=[str(package / "locale")]
    ) as site:
        site.request("/ok/")
        assert "Wacht 1 uur." in site.request("/ok/", headers={"Accept": "text/html"}).body.decode()
