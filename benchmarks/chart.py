"""Draws a bar chart as SVG."""

import os
from html import escape
from pathlib import Path

IMAGES = Path(__file__).parent.parent / "docs/images"


def save(name, width, height, shapes):
    body = "\n".join(shapes)
    (IMAGES / name).write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="13" fill="#222">\n'
        f'<rect width="100%" height="100%" fill="#fff"/>\n{body}\n</svg>\n'
    )


def bars(name, title, values):
    if not os.environ.get("DRAW"):
        return
    shapes = [f'<text x="12" y="22" font-weight="bold">{escape(title)}</text>']
    for row, (label, value) in enumerate(sorted(values.items(), key=lambda item: item[1])):
        y, width = 38 + 26 * row, 420 * value / max(values.values())
        colour = "#2b7a3d" if label.startswith("throttlekit") else "#999"
        shapes += [
            f'<text x="220" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="228" y="{y}" width="{width:.0f}" height="19" fill="{colour}"/>',
            f'<text x="{234 + width:.0f}" y="{y + 14}">{value:.0f}</text>',
        ]
    save(name, 700, 48 + 26 * len(values), shapes)
