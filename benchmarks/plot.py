"""Draws speed-ups over stock Inductor, as bars that start at 1, and the losses of fine-tuning."""

import math
from html import escape

_LEFT, _PLOT, _RIGHT, _BAR = 150, 400, 70, 15
_COLOUR = "#1f6feb"
_TICK = 0.1
_PANEL, _LOSS_TICK = 180, 0.5
_CURVES = ("#afb8c1", 4), ("#d1782c", 2.2), (_COLOUR, 0.9)  # each is drawn within the one before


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
    return _picture("Speed-up over stock Inductor", f"{machine}, bf16", y + 30, [*axis, *marks])


def loss_curves(results: list[dict], machine: str) -> str:
    marks, left, width = [], 56, _LEFT + _PLOT
    runs = [result for result in results if "curves" in result]
    for number, run in enumerate(runs):
        top, losses = 100 + number * (_PANEL + 70), [loss for curve in run["curves"].values() for loss in curve]
        low, high = math.floor(min(losses) / _LOSS_TICK), math.ceil(max(losses) / _LOSS_TICK)

        def y(loss: float, top: int = top, low: int = low, high: int = high) -> float:
            return round(top + _PANEL * (high - loss / _LOSS_TICK) / (high - low), 1)

        marks.append(_text(16, top - 16, run["case"], 'font-weight="600"'))
        for tick in (each * _LOSS_TICK for each in range(low, high + 1)):
            marks += (
                _box(left, y(tick), width, 1, "#dde1e6"),
                _text(left - 8, y(tick) + 4, f"{tick:g}", 'text-anchor="end"'),
            )
        for place, (name, curve) in enumerate(run["curves"].items()):
            points = " ".join(f"{left + width * step / len(curve):.1f},{y(loss):g}" for step, loss in enumerate(curve))
            colour, thickness = _CURVES[place]
            marks.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{thickness}"/>')
            marks.append(_text(left + width - 240 + 80 * place, top - 4, name, f'fill="{colour}"'))
        marks += [
            _text(left + width * part / 4, top + _PANEL + 18, f"{len(curve) * part // 4}", 'text-anchor="middle"')
            for part in range(5)
        ]
    return _picture("Training loss at each step", machine, 70 + len(runs) * (_PANEL + 70), marks)


def _picture(title: str, subtitle: str, height: int, marks: list[str]) -> str:
    header = _text(16, 26, title, 'font-size="17" font-weight="600"'), _text(16, 46, subtitle, 'fill="#59636e"')
    width = _LEFT + _PLOT + _RIGHT
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    )
    style = 'font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([opening, style, _box(0, 0, width, height, "#fff"), *header, *marks, "</svg>\n"])


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{colour}"/>'
