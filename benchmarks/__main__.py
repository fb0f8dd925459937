"""python -m benchmarks [--write] [NAME...]

Prints each section as Markdown. With --write, puts it in docs/performance.md too.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

SECTIONS = [
    "views",
    "release",
    "library",
    "memory",
    "servers",
    "crowd",
    "scanner",
    "scale",
    "database",
    "faults",
    "quotas",
    "logins",
    "growth",
    "globs",
    "replay",
]
PAGE = Path(__file__).parent.parent / "docs/performance.md"

write = "--write" in sys.argv
names = [name for name in sys.argv[1:] if name != "--write"] or SECTIONS
if set(names) - set(SECTIONS):
    sys.exit(f"{__doc__}\nThe sections are: {' '.join(SECTIONS)}")
for name in names:
    # A process each, so that one section's settings and garbage cannot touch the next.
    command = [sys.executable, "-m", f"benchmarks.{name}"]
    env = {**os.environ, "DRAW": "yes" if write else ""}
    text = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout
    print(f"## {name}\n\n{text}", flush=True)
    if write:
        start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
        old = re.search(f"{start}.*{end}", PAGE.read_text(), re.DOTALL)[0]
        PAGE.write_text(PAGE.read_text().replace(old, start + text + end))
