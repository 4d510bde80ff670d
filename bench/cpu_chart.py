"""Draws Keel's speed over llama.cpp's as an SVG file: a row for each model, a panel a figure."""

import textwrap
from collections.abc import Iterator, Sequence
from html import escape

MARGIN, NAMES_WIDTH, PANEL_WIDTH, LONGEST_BAR = 16, 190, 236, 110
TOP, ROW_HEIGHT, BAR_HEIGHT = 86, 38, 11
KEEL, PEER, INK, FAINT = "#0b6bcb", "#aab3bd", "#1f2328", "#59636e"

Rates = dict[str, tuple[float, float]]  # Keel's and llama.cpp's tokens a second, by figure


def text(
    x: float, y: float, words: str, colour: str = INK, size: int = 12, weight: int = 400
) -> str:
    style = f'fill="{colour}" font-size="{size}" font-weight="{weight}"'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, colour: str, height: float = BAR_HEIGHT) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def picture(width: int, height: int, parts: Sequence[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([start, box(0, 0, width, "#fff", height), *parts, "</svg>\n"])


def pair_of_bars(x: int, y: int, keel: float, peer: float, unit: float) -> Iterator[str]:
    """llama.cpp's bar is `unit` long in every pair, so that Keel's shows the ratio."""
    length = unit * keel / peer
    yield box(x, y, length, KEEL)
    yield text(x + length + 5, y + 10, f"{keel:.0f} ({keel / peer:.1f}x)", weight=600)
    yield box(x, y + 14, unit, PEER)
    yield text(x + unit + 5, y + 24, f"{peer:.0f}", FAINT)


def heading(figures: Sequence[str], machine: str, width: int) -> Iterator[str]:
    yield text(MARGIN, 26, "Tokens a second on a CPU", size=15, weight=600)
    yield text(MARGIN, 44, f"{machine}. Each pair is drawn relative to llama.cpp.", FAINT)
    for x, name, colour in (width - 170, "Keel", KEEL), (width - 105, "llama.cpp", PEER):
        yield box(x, 16, BAR_HEIGHT, colour)
        yield text(x + 16, 26, name)
    for panel, figure in enumerate(figures):
        yield text(NAMES_WIDTH + panel * PANEL_WIDTH, TOP - 12, figure, weight=600)


def draw(rows: dict[str, Rates], figures: Sequence[str], machine: str) -> str:
    width, height = NAMES_WIDTH + len(figures) * PANEL_WIDTH, TOP + len(rows) * ROW_HEIGHT
    ratios = [keel / peer for rates in rows.values() for keel, peer in rates.values()]
    unit = LONGEST_BAR / max(1, *ratios)
    parts = list(heading(figures, machine, width))
    for row, (name, rates) in enumerate(rows.items()):
        y = TOP + row * ROW_HEIGHT
        lines = textwrap.wrap(name, 25, break_on_hyphens=False)
        for index, line in enumerate(lines):
            parts.append(text(MARGIN, y + 24 - 7 * len(lines) + 14 * index, line))
        for panel, figure in enumerate(figures):
            if figure in rates:
                parts += pair_of_bars(NAMES_WIDTH + panel * PANEL_WIDTH, y, *rates[figure], unit)
    return picture(width, height, parts)
