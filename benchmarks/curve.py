"""The README's learning curve, as SVG."""

from typing import Any

_LEFT, _TOP, _WIDTH, _HEIGHT = 40, 34, 540, 150
_GREY, _BLUE, _ORANGE = "#888", "#3b82f6", "#ea7a1a"


def learning_curve(lines: list[dict[str, Any]]) -> str:
    last = lines[-1]["step"]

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
    points = " ".join("{},{}".format(*at(n["step"], n["reward/correct"])) for n in lines if "reward/correct" in n)
    parts.append(f'<polyline points="{points}" fill="none" stroke="{_BLUE}" stroke-width="2"/>')
    for line in (line for line in lines if "eval/correct" in line):
        x, y = at(line["step"], line["eval/correct"])
        parts += [
            f'<circle cx="{x}" cy="{y}" r="4" fill="{_ORANGE}"/>',
            text(x + 6, y - 8, line["eval/correct"], _ORANGE),
        ]
    opening = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="630" height="210" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
