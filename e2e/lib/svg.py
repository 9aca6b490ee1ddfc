"""Draws the coloured terminal output on standard input as an SVG picture."""

import re
import sys
from html import escape

CELL, LINE, MARGIN = 8.4, 19, 16
STYLES = {
    "1": 'font-weight="bold"',
    "2": 'fill-opacity="0.6"',
    "31": 'fill="#ff7b72"',
    "32": 'fill="#56d364"',
    "33": 'fill="#e3b341"',
}
ESCAPE = re.compile(r"\x1b\[(\d+)m")


def spans(line: str) -> str:
    drawn = ""
    styles: list[str] = []
    for index, part in enumerate(ESCAPE.split(line)):
        if index % 2:
            styles = [] if part == "0" else [*styles, STYLES[part]]
        elif part:
            drawn += f"<tspan {' '.join(styles)}>{escape(part)}</tspan>" if styles else escape(part)
    return drawn


def main() -> None:
    lines = sys.stdin.read().splitlines()
    width = round(CELL * max(len(ESCAPE.sub("", line)) for line in lines)) + 2 * MARGIN
    height = LINE * len(lines) + 2 * MARGIN
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">')
    print('<rect width="100%" height="100%" rx="8" fill="#161b22"/>')
    print('<g font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="14" fill="#e6edf3">')
    for number, line in enumerate(lines, 1):
        if line:
            baseline = MARGIN + LINE * number - 5
            print(f'<text x="{MARGIN}" y="{baseline}" xml:space="preserve">{spans(line)}</text>')
    print("</g>\n</svg>")


if __name__ == "__main__":
    main()
