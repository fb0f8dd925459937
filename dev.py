"""Sets up what it needs, then runs it. It needs only Python.

    python dev.py example [ADDRESS]    serve the example site
    python dev.py test [PYTEST ARGS]   run the tests
    python dev.py lint                 run ruff, mypy and the check of imports
    python dev.py docs                 build the manual into build/docs, and check its links
    python dev.py bench [NAMES]        run the benchmarks

VENV names the virtual environment (default .venv), and DJANGO a version, such as 5.2.
OLDEST=1 installs the oldest version that pyproject.toml allows of each optional library.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / os.environ.get("VENV", ".venv")
PYTHON = str(VENV / ("Scripts" if os.name == "nt" else "bin") / "python")


def run(*command, **options):
    if code := subprocess.call(command, cwd=ROOT, **options):
        sys.exit(code)


def pins():
    """The versions that the environment variables ask for."""
    found = [f"Django=={os.environ['DJANGO']}.*"] if "DJANGO" in os.environ else []
    if os.environ.get("OLDEST"):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        for extra in project["optional-dependencies"].values():
            found += [each.replace(">=", "==") for each in extra]
    return found


def install_libraries(group):
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr(pins()).encode())
    stamp = VENV / f"installed-{group}"
    if stamp.exists() and stamp.read_text() == wanted.hexdigest():
        return
    print(f"Installing the {group} libraries into {VENV.name} ...", flush=True)
    if not Path(PYTHON).exists():
        run(sys.executable, "-m", "venv", str(VENV))
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    run(*pip, "pip>=25.1")
    run(*pip, "--editable", ".[redis,drf]", "--group", group, *pins())
    stamp.write_text(wanted.hexdigest())


def install_programs(*extra):
    sys.path.insert(0, str(ROOT))
    from tests.support.programs import PACKAGES, find

    needed = {**PACKAGES, **{name: name for name in extra}}
    missing = sorted({package for program, package in needed.items() if not find(program)})
    if missing and shutil.which("apt-get"):
        sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
        if not sudo or (shutil.which("sudo") and subprocess.call([*sudo, "true"]) == 0):
            print(f"Installing {', '.join(missing)} ...", flush=True)
            apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
            subprocess.call([*apt, "update"])
            if subprocess.call([*apt, "install", "-y", "--no-install-recommends", *missing]) == 0:
                return
    if missing:
        print(f"Some tests will be skipped. To run them, install: {' '.join(missing)}", flush=True)


def main(task="", *arguments):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # libraries are compiled at their first use
    if task == "example":
        install_libraries("example")
        manage = [PYTHON, "example_project/manage.py"]
        run(*manage, "migrate", "--verbosity", "0")
        run(*manage, "prepare")
        run(*manage, "runserver", "--noreload", *arguments)
    elif task == "test":
        install_programs()
        install_libraries("test")
        # Many tests wait for a server, so even two cores keep four workers busy.
        workers = min((os.cpu_count() or 1) + 2, 8)
        in_parallel = [f"-n{workers}", "--dist=loadfile", "--no-loadscope-reorder"]
        run(PYTHON, "-m", "pytest", *(arguments or in_parallel))
    elif task == "lint":
        install_programs()
        install_libraries("lint")
        run(PYTHON, "-m", "ruff", "check")
        run(PYTHON, "-m", "ruff", "format", "--check")
        run(PYTHON, "-m", "mypy")
        run(PYTHON, "-m", "mypy", "tests/typed/shop.py")  # our types, as a user's project sees them
        run(str(Path(PYTHON).with_name("lint-imports")))
    elif task == "docs":
        install_libraries("docs")
        run(
            PYTHON,
            "-m",
            "sphinx",
            "--quiet",
            "--fail-on-warning",
            "--fresh-env",
            "docs",
            "build/docs",
        )
        print("The manual is in build/docs/index.html.")
    elif task == "bench":
        install_programs("wrk")
        install_libraries("bench")
        run(PYTHON, "-m", "benchmarks", *arguments)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
