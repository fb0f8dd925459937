"""How `python dev.py docs` builds the manual. A broken link or anchor fails the build."""

project = html_title = "django-throttlekit"
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = False
