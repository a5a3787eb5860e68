"""Draws docs/speed.svg from the table of whole steps against autocast in docs/benchmarks.md."""

import itertools
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
# The table's column, the legend's words, and the colour.
SERIES = [
    ("halfwise", "halfwise", "#14589c"),
    ("halfwise, master", "halfwise, master weights", "#6aa9e0"),
]
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 720, 132, 56, 92, 13, 14


def read_speeds() -> dict[str, list[float]]:
    lines = (DOCS / "benchmarks.md").read_text().splitlines()
    lines = itertools.dropwhile(lambda line: not line.startswith("| against autocast,"), lines)
    rows = [line.split("|")[1:-1] for line in itertools.takewhile(bool, lines)]
    head, _, *body = ([cell.strip() for cell in row] for row in rows)
    columns = [head.index(column) for column, _, _ in SERIES]
    return {row[0]: [float(row[i].rstrip("x")) for i in columns] for row in body}


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} fill="{colour}"/>'


def chart() -> str:
    speeds = read_speeds()
    scale = (WIDTH - LEFT - RIGHT) / max(map(max, speeds.values()))
    pitch = BAR * len(SERIES) + GAP
    bottom = TOP + pitch * len(speeds) - GAP
    title = "Speed of a bfloat16 training step on two CPU cores, against torch.autocast"
    parts = [box(0, 0, WIDTH, bottom + 16, "#fff"), text(16, 26, title, 'font-size="16"')]
    for place, (_, label, colour) in enumerate(SERIES):
        x = LEFT + 100 * place
        parts += [box(x, 42, 12, 12, colour), text(x + 17, 53, label)]
    for row, (model, ratios) in enumerate(speeds.items()):
        y = TOP + row * pitch
        parts.append(text(LEFT - 10, y + BAR + 4, model, 'text-anchor="end"'))
        for place, (ratio, (_, _, colour)) in enumerate(zip(ratios, SERIES, strict=True)):
            parts.append(box(LEFT, y + place * BAR, ratio * scale, BAR - 1, colour))
            # Past the line, so that the line never crosses a number.
            x = LEFT + max(ratio, 1) * scale + 5
            parts.append(text(x, y + place * BAR + 10, f"{ratio:.2f}x", 'font-size="11"'))
    parts.append(box(LEFT + scale, TOP - 8, 1, bottom - TOP + 12, "#1f2328"))
    parts.append(text(LEFT + scale, TOP - 13, "autocast", 'text-anchor="middle"'))
    size = f'width="{WIDTH}" viewBox="0 0 {WIDTH} {bottom + 16}"'
    style = 'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#1f2328"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}><title>{title}</title>'
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart())
