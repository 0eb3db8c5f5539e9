"""Draws launches as SVG: rows of kernels from top to bottom, with the tensors in memory between them."""

import statistics
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape

from fused_norm.page.figures import Buffer, Launch, in_units

_GAP, _ROW_GAP, _MARGIN, _LINE = 14, 24, 6, 15
_CHARACTER = 6.7  # an upper bound on the width of one, in the style sheet's small monospace
_LINE_LENGTH = 34
_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i"}


@dataclass(eq=False)
class _Box:
    """With no lines, it keeps a lane free for an arrow that passes its row."""

    style: str = ""
    lines: Sequence[str] = ()
    hover: str = ""
    sources: list["_Box"] = field(default_factory=list)
    row: int = 0
    x: float = 0  # of its middle
    top: float = 0
    bottom: float = 0

    @property
    def width(self) -> float:
        return max((_CHARACTER * len(line) + 20 for line in self.lines), default=8)

    @property
    def height(self) -> float:
        return _LINE * len(self.lines) + (14 if self.style.startswith("kernel") else 6)


def draw(launches: Sequence[Launch], description: str) -> str:
    boxes = _boxes(launches)
    boxes += _lanes(boxes)
    rows = [[box for box in boxes if box.row == row] for row in sorted({box.row for box in boxes})]
    width, height = _place(rows)
    shapes = [*(_arrow(source, box) for box in boxes for source in box.sources), *map(_shape, boxes)]
    return (
        f'<svg role="img" aria-label="{escape(description)}" viewBox="0 0 {width:.0f} {height:.0f}" '
        f'width="{width:.0f}">{"".join(shapes)}</svg>'
    )


def _boxes(launches: Sequence[Launch]) -> list[_Box]:
    """Weights count among a kernel's bytes, and are not drawn."""
    read = {buffer.name for launch in launches for buffer in launch.reads}
    tensors: dict[str, _Box] = {}
    kernels = []
    for launch in launches:
        reads = [buffer for buffer in launch.reads if not buffer.is_weight]
        row = 1 + max((tensors[buffer.name].row for buffer in reads if buffer.name in tensors), default=0)
        for buffer in reads:
            tensors.setdefault(buffer.name, _tensor(buffer, "tensor", [], row - 1))
        kernels.append(kernel := _kernel(launch, [tensors[buffer.name] for buffer in reads], row))
        for buffer in launch.writes:
            tensors[buffer.name] = _tensor(
                buffer, "tensor inner" if buffer.name in read else "tensor", [kernel], row + 1
            )
    return [*tensors.values(), *kernels]


def _kernel(launch: Launch, sources: list[_Box], row: int) -> _Box:
    title = textwrap.wrap(launch.title, _LINE_LENGTH, max_lines=1, placeholder="…")
    detail = textwrap.wrap(launch.detail, _LINE_LENGTH, max_lines=2, placeholder=" …")
    read, written = (in_units(sum(each.moved for each in side)) for side in (launch.reads, launch.writes))
    hover = f"{launch.title}: {launch.detail}. Reads {read} and writes {written}."
    return _Box(f"kernel {launch.author}", [*title, *detail, f"moves {in_units(launch.moved)}"], hover, sources, row)


def _tensor(buffer: Buffer, style: str, sources: list[_Box], row: int) -> _Box:
    dtype = buffer.dtype
    for long, short in _DTYPES.items():
        dtype = dtype.replace(long, short)
    shape = "\N{MULTIPLICATION SIGN}".join(size for size in buffer.shape if size != "1") or "scalar"
    return _Box(style, [shape, f"{dtype} {in_units(buffer.moved)}"], buffer.name, sources, row)


def _lanes(boxes: Sequence[_Box]) -> list[_Box]:
    """Leads each arrow that skips rows through a lane in each of them."""
    lanes: dict[tuple[_Box, int], _Box] = {}
    for box in boxes:
        for index, source in enumerate(box.sources):
            for row in range(source.row + 1, box.row):
                box.sources[index] = lanes.setdefault((source, row), _Box(sources=[box.sources[index]], row=row))
    return list(lanes.values())


def _place(rows: list[list[_Box]]) -> tuple[float, float]:
    """Returns the drawing's width and height."""
    width = max(map(_row_width, rows)) + 2 * _MARGIN
    top = float(_MARGIN)
    for row in rows:
        _spread(row, width)
        height = max(box.height for box in row)
        for box in row:
            box.top = top + (height - box.height) / 2 if box.lines else top
            box.bottom = box.top + box.height if box.lines else top + height
        top += height + _ROW_GAP
    # Sorting each row by where its neighbours lie, upwards and then downwards, undoes most crossings.
    boxes = [box for row in rows for box in row]
    for row in (*reversed(rows), *rows):
        neighbours = {box: [*box.sources, *(each for each in boxes if box in each.sources)] for box in row}
        wanted = {box: statistics.fmean(each.x for each in neighbours[box] or [box]) for box in row}
        row.sort(key=wanted.__getitem__)
        _spread(row, width)
    return width, top - _ROW_GAP + _MARGIN


def _row_width(row: Sequence[_Box]) -> float:
    return sum(box.width + _GAP for box in row) - _GAP


def _spread(row: Sequence[_Box], width: float) -> None:
    left = (width - _row_width(row)) / 2
    for box in row:
        box.x = left + box.width / 2
        left += box.width + _GAP


def _arrow(source: _Box, target: _Box) -> str:
    start, end = _anchor(source, target), _anchor(target, source)
    tip = target.top - 5 if target.lines else target.top
    middle = (source.bottom + tip) / 2
    curve = f"M{start:.1f} {source.bottom:.1f}C{start:.1f} {middle:.1f} {end:.1f} {middle:.1f} {end:.1f} {tip:.1f}"
    if not target.lines:
        return f'<path class="arrow" d="{curve}V{target.bottom:.1f}"/>'
    return f'<path class="arrow" d="{curve}"/><path class="tip" d="M{end - 3.5:.1f} {tip:.1f}h7l-3.5 5z"/>'


def _anchor(box: _Box, other: _Box) -> float:
    """Where an arrow meets `box`. A tensor takes it in the middle, and a kernel as near to that as its edge allows."""
    reach = box.width / 2 - 14 if box.style.startswith("kernel") else 0
    return min(max(other.x, box.x - reach), box.x + reach)


def _shape(box: _Box) -> str:
    if not box.lines:
        return ""
    outline = f'x="{box.x - box.width / 2:.1f}" y="{box.top:.1f}" width="{box.width:.1f}" height="{box.height:.1f}"'
    return f'<g class="{box.style}"><title>{escape(box.hover)}</title><rect {outline}/>{"".join(_texts(box))}</g>'


def _texts(box: _Box) -> Iterator[str]:
    first = (box.top + box.bottom - _LINE * len(box.lines)) / 2 + 11
    for index, line in enumerate(box.lines):
        yield f'<text x="{box.x:.1f}" y="{first + index * _LINE:.1f}">{escape(line)}</text>'
