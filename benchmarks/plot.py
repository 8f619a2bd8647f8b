"""Draw docs/performance.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
LEFT, TOP, UNIT, BAR = 130, 44, 150, 16


def read_table():
    """The tests' names, and each model's ratios."""
    table = re.search(r"(^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    head, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines())
    ratios = {row[0]: list(map(float, re.findall(r"([\d.]+)×", " ".join(row)))) for row in rows}
    return head[1:], {name.replace("`", ""): values for name, values in ratios.items()}


def bar(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y + 12}" text-anchor="{anchor}">{words}</text>'


def main():
    tests, models = read_table()
    group = BAR * (len(models) + 1)
    bottom, peer = TOP + group * len(tests), LEFT + UNIT
    parts = [text(LEFT - 10, TOP + n * group + BAR, test, "end") for n, test in enumerate(tests)]
    for place, ((model, ratios), colour) in enumerate(zip(models.items(), COLOURS, strict=True)):
        parts += [bar(LEFT + 170 * place, 12, 14, colour), text(LEFT + 170 * place + 20, 12, model)]
        for number, ratio in enumerate(ratios):
            y, width = TOP + number * group + place * BAR, ratio * UNIT
            parts += [bar(LEFT, y, width, colour), text(LEFT + width + 5, y, f"{ratio:.2f}×")]
    parts.append(f'<path d="M{peer} {TOP - 6}V{bottom - 6}" stroke="#000" stroke-dasharray="4"/>')
    parts.append(text(peer, bottom - 4, "llama.cpp", "middle"))
    size = f'width="830" height="{bottom + 20}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    lines = [opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"]
    (DOCS / "performance.svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
