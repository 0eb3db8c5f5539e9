"""Draws the README's plot: speed-ups over stock Inductor, as bars that start at 1."""

import math
from html import escape

_LEFT, _PLOT, _RIGHT, _BAR = 150, 400, 70, 15
_COLOUR = "#1f6feb"
_TICK = 0.1


def speed_ups(results: list[dict], machine: str) -> str:
    measured = [result for result in results if "speed-up" in result]
    sections = {
        "Unedited language models, prefill of 4 \N{MULTIPLICATION SIGN} 2048 tokens": {
            each["case"].split()[0]: each["speed-up"]
            for each in measured
            if each["suite"] == "models" and each["case"].endswith(" prefill")
        },
        "Other unedited models, one forward pass": {
            each["case"]: each["speed-up"] for each in measured if each["suite"] == "jobs"
        },
    }
    values = [1.0, *(value for section in sections.values() for value in section.values())]
    low, high = math.floor(min(values) / _TICK + 1e-9), math.floor(max(values) / _TICK + 1e-9) + 1

    def x(value: float) -> float:
        return round(_LEFT + _PLOT * (value / _TICK - low) / (high - low), 1)

    marks, y = [], 64
    for title, section in sections.items():
        marks.append(_text(16, y + 14, title, 'font-weight="600"'))
        y += 26
        for label, value in section.items():
            start, end = sorted((x(1), x(value)))
            marks.append(_text(_LEFT - 10, y + 11, label, 'text-anchor="end"'))
            marks += [_box(start, y, end - start, _BAR - 2, _COLOUR), _text(end + 5, y + 11, f"{value:.2f}")]
            y += _BAR + 8
    axis = []
    for tick in range(low, high + 1):
        axis += [_box(x(tick * _TICK), 86, 1, y - 86, "#dde1e6")]
        axis += [_text(x(tick * _TICK), y + 16, f"{tick * _TICK:.2f}", 'text-anchor="middle"')]
    header = [_text(16, 26, "Speed-up over stock Inductor", 'font-size="17" font-weight="600"')]
    header += [_text(16, 46, f"{machine}, bf16", 'fill="#59636e"')]
    width, height = _LEFT + _PLOT + _RIGHT, y + 30
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    )
    style = 'font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([opening, style, _box(0, 0, width, height, "#fff"), *header, *axis, *marks, "</svg>\n"])


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{colour}"/>'
