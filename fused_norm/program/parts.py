"""Cuts a program into parts, for kernels that each run some of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fused_norm.program.ir import Operand, Program, Step, Store


class Part(NamedTuple):
    """Numbers are those of the whole program."""

    program: Program
    given: tuple[int, ...]  # the stores that hold its first operands
    operands: tuple[int, ...]  # its others
    stores: tuple[int, ...]


def part(whole: Program, stores: Sequence[int], given: Sequence[int] = (), quantizes: bool = False) -> Part:
    """What it takes to make these stores, once the `given` ones are in memory."""
    quantize = whole.quantize if quantizes else None
    loads = {whole.stores[store].step: place for place, store in enumerate(given)}
    kept = whole.needed_for([*(whole.stores[store].step for store in stores), *(quantize or ())[:1]], given=loads)
    operands = whole.operands_for(step for step in kept if step not in loads)
    places: dict[int | None, int] = {old: new for new, old in enumerate(operands, len(given))}

    def moved(number: int) -> Step:
        op, arguments, parameter = whole.steps[number]
        if number in loads or op == "load":
            return Step("load", (), loads[number] if number in loads else places[parameter])
        return Step(op, tuple(map(kept.index, arguments)), parameter)

    others = (whole.operands[number] for number in operands)
    program = Program(
        (
            *(Operand(whole.stores[store].dtype) for store in given),
            *(each._replace(indexed_by=places.get(each.indexed_by)) for each in others),
        ),
        tuple(map(moved, kept)),
        tuple(Store(kept.index(step), dtype) for step, dtype in map(whole.stores.__getitem__, stores)),
        whole.scalar_count,
        quantize and quantize._replace(step=kept.index(quantize.step)),
    )
    return Part(program, tuple(given), tuple(operands), tuple(stores))


def after(whole: Program, given: Sequence[int]) -> Part:
    """All that follows from these stores."""
    sources = [whole.stores[store].step for store in given]
    following = (step not in sources and whole.follows(step, sources) for step, _ in whole.stores)
    return part(whole, [number for number, follows in enumerate(following) if follows], given, quantizes=True)


def resumed(whole: Program) -> Part | None:
    """From the last norm's input that is stored with the very bits that the norm reads, if there is one."""
    inputs = (whole.steps[norm].arguments[0] for norm in reversed(whole.norms))
    exact = (Store(x, whole.steps[x].parameter) for x in inputs if whole.steps[x].op == "round")
    return next((after(whole, [whole.stores.index(store)]) for store in exact if store in whole.stores), None)


def copies_of(whole: Program, operands: int) -> dict[int, int]:
    """For those of the first operands that it stores as they are, the number of the store."""
    return {
        operand: number
        for number, (step, dtype) in enumerate(whole.stores)
        for op, _, operand in [whole.steps[step]]
        if op == "load" and operand < operands and whole.operands[operand].dtype == dtype
    }


def first_norm(whole: Program) -> int | None:
    """That its first operand leads to."""
    return next((norm for norm in whole.norms if whole.follows(norm, _loads_of_first(whole))), None)


def around_first_reduction(whole: Program, dtype: str) -> tuple[Part, Part] | None:
    """A pointwise part that takes the first operand as far as a norm, or with none as far as the quantizer, and the
    rest, if that can do without the operand.

    The input of either passes between them in `dtype`. Unless the whole has that store, it comes after its last.
    """
    if (norm := first_norm(whole)) is not None:
        handed = Store(whole.steps[norm].arguments[0], dtype)
    elif whole.quantize and not whole.norms:
        handed = Store(whole.quantize.step, dtype)
    else:
        return None
    whole = replace(whole, stores=tuple(dict.fromkeys((*whole.stores, handed))))
    early: list[int] = []
    late: list[int] = []
    for number, (step, _) in enumerate(whole.stores):
        is_early = whole.follows(step, _loads_of_first(whole)) and not whole.follows(step, whole.norms)
        (early if is_early else late).append(number)
    rest = part(whole, late, [whole.stores.index(handed)], quantizes=True)
    return (part(whole, early), rest) if rest.given[0] in early and 0 not in rest.operands else None


def with_amax(whole: Program, store: int) -> Program:
    """With a last store for the partials of the largest magnitude in that one."""
    (x, dtype), end = whole.stores[store], len(whole.steps)
    steps = *whole.steps, Step("round", (x,), dtype), Step("amax", (end,))
    return replace(whole, steps=steps, stores=(*whole.stores, Store(end + 1, "float32")))


def deferred(whole: Program) -> Part | None:
    """A pointwise program that leaves its norm's statistics to the next GEMM, if that can apply them.

    It lacks the store of rstd, and a store that would only repeat another. After the whole's last store come the
    partials of the statistics.
    """
    if len(whole.norms) != 1 or whole.quantize:
        return None
    (norm,) = whole.norms
    return _with_moments(whole, norm) if whole.statistic(norm).centerings else _with_squares(whole, norm)


def _with_moments(whole: Program, norm: int) -> Part | None:
    """Stores a LayerNorm's input in the place of its result, and leaves out its weight and bias too.

    The moments are of that input as it is rounded, so that the mean cancels exactly in the next product.
    """
    x, results = whole.steps[norm].arguments[0], [store for store in whole.stores if whole.follows(store.step, [norm])]
    if len(results) != 1 or whole.is_statistic(results[0].step):
        return None
    stand_in, end = results[0]._replace(step=x), len(whole.steps)
    stores = *(stand_in if each in results else each for each in whole.stores), Store(end + 1, "float32")
    steps = *whole.steps, Step("round", (x,), stand_in.dtype), Step("moments", (end,))
    left_out = whole.stores.index(results[0]) if stand_in in whole.stores else None
    return part(replace(whole, steps=steps, stores=stores), [each for each in range(len(stores)) if each != left_out])


def _with_squares(whole: Program, norm: int) -> Part | None:
    """Leaves out an RMSNorm's factor rstd, if all that follows the norm is proportional to it."""
    x = whole.steps[norm].arguments[0]

    def is_proportional(step: int) -> bool:
        op, arguments, _ = whole.steps[step]
        following = [each for each in arguments if whole.follows(each, [norm])]
        return step == norm or (op == "mul" and len(following) == 1 and is_proportional(following[0]))

    def without_rstd(step: int) -> int:
        return x if step == norm else step

    kept = [number for number, (step, _) in enumerate(whole.stores) if not whole.is_statistic(step)]
    scaled = [number for number in kept if whole.follows(whole.stores[number].step, [norm])]
    if len(scaled) > 1 or not all(is_proportional(whole.stores[number].step) for number in scaled):
        return None
    steps = [step._replace(arguments=tuple(map(without_rstd, step.arguments))) for step in whole.steps]
    steps[norm] = Step("squares", (x,))
    stores = [*(Store(without_rstd(step), dtype) for step, dtype in whole.stores), Store(norm, "float32")]
    kept = [number for number in kept if number not in scaled or stores.count(stores[number]) == 1]
    # In the order of their steps, so that fewer values wait in registers.
    kept = sorted([*kept, len(whole.stores)], key=lambda number: stores[number].step)
    return part(replace(whole, steps=tuple(steps), stores=tuple(stores)), kept)


def _loads_of_first(whole: Program) -> list[int]:
    return [whole.steps.index(Step("load", (), 0))]
