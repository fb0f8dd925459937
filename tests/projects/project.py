"""Makes a real project as its package does, and a copy with the lines from our docs.

`sites/NAME` holds what the project's owner wrote: more settings and URLs, and `visits.py`, which
uses the site through Django's test client, outside any test runner. `sites/common` is for all.
"""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.support.environment import python_path
from tests.support.samples import samples
from tests.support.servers import Server
from tests.support.site import ROOT, Site

SITES = Path(__file__).with_name("sites")


@dataclass
class Project:
    programs: Path
    root: Path
    settings_file: str
    visits: dict = field(default_factory=dict)

    def environment(self):
        inherited = os.environ.keys() - {"DJANGO_SETTINGS_MODULE"}
        ours = {"PYTHONPATH": python_path(ROOT), "XDG_STATE_HOME": str(self.root / "state")}
        return {**{name: os.environ[name] for name in inherited}, **ours}

    def run(self, program, *arguments):
        command = [self.programs / program, *arguments]
        done = subprocess.run(
            command, cwd=self.root, env=self.environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
        return done

    def manage(self, *arguments):
        return self.run("python", "manage.py", *arguments)

    def append(self, name, code):
        """Add to the end of a file. `settings.py` and `urls.py` are the project's own."""
        own = {"settings.py": self.settings_file, "urls.py": "mysite/urls.py"}
        path = self.root / own.get(name, name)
        path.parent.mkdir(exist_ok=True)
        with open(path, "a") as file:
            file.write(f"\n{code}")

    def migrate(self):
        self.manage("migrate")
        shutil.copy(self.root / "db.sqlite3", self.root / "test.sqlite3")  # saves migrating again

    def visit(self):
        """Keep what `visits.py` sees: the "steps" of ordinary use, and the answers to guesses."""
        self.manage("shell", "--no-imports", "-c", "import visits")
        self.visits = json.loads((self.root / "seen.json").read_text())

    def own_tests(self):
        """Run the project's tests, which must pass, and give their number."""
        return int(re.search(r"Ran (\d+) test", self.manage("test", "--keepdb").stderr)[1])


@dataclass
class Pair:
    plain: Project
    limited: Project


def start(programs, directory, site, command, headings, settings_file="mysite/settings.py"):
    """Start a project by `command`. Its copy gets the README's lines, and those of `headings`."""
    plain = Project(programs, directory / "plain", settings_file)
    plain.root.mkdir()
    plain.run(*command, "mysite", ".")
    for path in [*SITES.glob("common/*.py"), *SITES.glob(f"{site}/*.py")]:
        plain.append(path.name, path.read_text())
    plain.migrate()

    limited = replace(plain, root=shutil.copytree(plain.root, directory / "limited"))
    limited.append("settings.py", samples("README.md")["settings.py"])
    for heading in headings:
        for name, code in samples("docs/logins.md", heading).items():
            limited.append(name, code)
    limited.migrate()

    plain.visit()
    limited.visit()
    return Pair(plain, limited)


class Runserver(Server):
    request = Site.request

    def __init__(self, project):
        super().__init__()
        self.project = project

    def options(self):
        return {"cwd": self.project.root, "env": self.project.environment()}

    def command(self):
        python = self.project.programs / "python"
        return [python, "manage.py", "runserver", "--noreload", f"127.0.0.1:{self.port}"]
