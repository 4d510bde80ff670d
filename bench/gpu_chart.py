"""Draws docs/gpu-speed.svg from the H100's table in docs/performance.md."""

from collections.abc import Iterator
from pathlib import Path

from cpu_chart import FAINT, KEEL, MARGIN, PEER, box, picture, text

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOURS = {"Keel": KEEL, "baseline": "#d1802b", "llama.cpp": PEER, "limit": "#dde2e7"}
NAMES_WIDTH, PANEL_WIDTH, LONGEST_BAR, TOP, BAR_STEP, GAP = 165, 138, 76, 86, 14, 12

Rates = dict[str, list[int]]  # by engine, one for each figure; 0 where the table has none


def read_table(page: str) -> tuple[list[str], dict[str, Rates]]:
    table = page[page.index("| Model |") :].split("\n\n")[0]
    head, _, *rows = ([c.strip(" *") for c in line.split("|")[1:-1]] for line in table.split("\n"))
    models: dict[str, Rates] = {}
    model = ""
    for name, engine, *cells in rows:
        model = name or model
        models.setdefault(model, {})[engine] = [int(cell.replace(",", "") or 0) for cell in cells]
    return head[2:], models


def heading(figures: list[str], width: int) -> Iterator[str]:
    yield text(MARGIN, 26, "Tokens a second on an H100", size=15, weight=600)
    yield text(MARGIN, 44, "Each group of bars has its own scale.", FAINT)
    for index, (engine, colour) in enumerate(COLOURS.items()):
        x = width - 350 + 88 * index
        yield box(x, 16, 11, colour)
        yield text(x + 16, 26, engine)
    for panel, figure in enumerate(figures):
        yield text(NAMES_WIDTH + panel * PANEL_WIDTH, TOP - 12, figure, weight=600)


def bars(x: int, y: int, rates: dict[str, int]) -> Iterator[str]:
    for index, (engine, rate) in enumerate(rates.items()):
        if rate:
            top, length = y + index * BAR_STEP, LONGEST_BAR * rate / max(rates.values())
            yield box(x, top, length, COLOURS[engine])
            yield text(x + length + 4, top + 10, f"{rate:,}", size=11)


def draw(figures: list[str], models: dict[str, Rates]) -> str:
    width, y = NAMES_WIDTH + len(figures) * PANEL_WIDTH, TOP
    parts = list(heading(figures, width))
    for model, rates in models.items():
        parts.append(text(MARGIN, y + 10, model))
        for panel in range(len(figures)):
            column = {engine: row[panel] for engine, row in rates.items()}
            parts += bars(NAMES_WIDTH + panel * PANEL_WIDTH, y, column)
        y += len(rates) * BAR_STEP + GAP
    return picture(width, y, parts)


if __name__ == "__main__":
    (DOCS / "gpu-speed.svg").write_text(draw(*read_table((DOCS / "performance.md").read_text())))
