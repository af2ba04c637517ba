"""Learning curves as SVG.

`python -m benchmarks.support.curve REWARD METRICS_FILE...` prints a chart with a line for each run.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

_LEFT, _TOP, _WIDTH, _HEIGHT = 40, 34, 540, 150
_GREY, _BLUE, _ORANGE = "#888", "#3b82f6", "#ea7a1a"


def learning_curve(*runs: list[dict[str, Any]], reward: str = "correct") -> str:
    """Draw a reward that is 1 for a right answer and 0 otherwise. A run is the lines of its metrics.jsonl."""
    last = max(lines[-1]["step"] for lines in runs)
    trained, evaluated = f"reward/{reward}", f"eval/{reward}"

    def at(step: float, value: float) -> tuple[float, float]:
        return round(_LEFT + _WIDTH * step / last, 1), round(_TOP + _HEIGHT * (1 - value), 1)

    def text(x: float, y: float, words: object, colour: str = _GREY, anchor: str = "start") -> str:
        return f'<text x="{x}" y="{y}" fill="{colour}" text-anchor="{anchor}">{words}</text>'

    parts = [text(_LEFT, 16, "right answers in each step", _BLUE), text(_LEFT + 190, 16, "held-out accuracy", _ORANGE)]
    for value in (0, 0.5, 1):
        x, y = at(0, value)
        parts += [
            f'<path d="M{x} {y}h{_WIDTH}" stroke="{_GREY}" opacity="0.3"/>',
            text(x - 8, y + 4, value, anchor="end"),
        ]
    parts += [text(at(n, 0)[0], _TOP + _HEIGHT + 18, f"step {n}", anchor="middle") for n in range(0, last + 1, 10)]
    held_out = defaultdict(list)
    for lines in runs:
        points = " ".join("{},{}".format(*at(n["step"], n[trained])) for n in lines if trained in n)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{_BLUE}" stroke-width="{2 / len(runs):.2g}"/>')
        for line in (line for line in lines if evaluated in line):
            held_out[line["step"]].append(line[evaluated])
    for step, values in held_out.items():
        parts += ['<circle cx="{}" cy="{}" r="4" fill="{}"/>'.format(*at(step, value), _ORANGE) for value in values]
        x, y = at(step, max(values))
        parts.append(text(x + 6, y - 8, round(sum(values) / len(values), 3), _ORANGE))
    opening = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="630" height="210" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    name, *files = sys.argv[1:]
    metrics = ([json.loads(line) for line in Path(file).read_text().splitlines()] for file in files)
    print(learning_curve(*metrics, reward=name), end="")
