"""Writes a program step by step. A step that is there already is not added again."""

import torch

from fused_norm.program.ir import Operand, Program, Quantize, Statistic, Step, Store
from fused_norm.program.pointwise import ACTIVATIONS, COMMUTATIVE
from fused_norm.program.recipe import Recipe, name_of


class Builder:
    def __init__(self) -> None:
        self._operands: list[Operand] = []
        self._steps: dict[Step, int] = {}
        self._stores: dict[Store, int] = {}
        self._scalar_count = 0

    def operand(self, operand: Operand) -> int:
        self._operands.append(operand)
        return len(self._operands) - 1

    def load(self, operand: Operand) -> int:
        return self.step("load", parameter=self.operand(operand))

    def scalar(self) -> int:
        self._scalar_count += 1
        return self.step("scalar", parameter=self._scalar_count - 1)

    def step(self, op: str, *arguments: int, parameter: object = None) -> int:
        arguments = tuple(sorted(arguments)) if op in COMMUTATIVE else arguments
        if op in ("add", "sub") and (fused := self._as_fma(op, *arguments)) is not None:
            return fused
        return self._steps.setdefault(Step(op, arguments, parameter), len(self._steps))

    def rounded(self, x: int, dtype: torch.dtype) -> int:
        return self.step("round", x, parameter=name_of(dtype))

    def norm(self, x: int, eps: int, centered: bool, eps_is_floor: bool = False, scale: float | None = None) -> int:
        # In a row far from zero, the fp32 sum of fp32 values loses the digits that tell them apart.
        centerings = centered * (2 if self._has_fp32_digits(x) else 1)
        return self.step("norm", x, eps, parameter=tuple(Statistic(centerings, eps_is_floor, scale)))

    def store(self, step: int, dtype: torch.dtype) -> int:
        """Returns the number of the output."""
        return self._stores.setdefault(Store(step, name_of(dtype)), len(self._stores))

    def finish(self, quantized: int | None = None, recipe: Recipe | None = None) -> Program:
        quantize = None if quantized is None or recipe is None else Quantize(quantized, recipe)
        return Program(tuple(self._operands), tuple(self._steps), tuple(self._stores), self._scalar_count, quantize)

    def _as_fma(self, op: str, first: int, second: int) -> int | None:
        """Of two products, the compiler would fuse one into the sum in one kernel and the other in the next."""
        steps = list(self._steps)
        ops = steps[first].op, steps[second].op
        if "mul" not in ops or not set(ops) <= {"mul", *ACTIVATIONS}:
            return None
        sign = (lambda step: self.step("neg", step)) if op == "sub" else (lambda step: step)
        if ops[0] == "mul":
            return self.step("fma", *steps[first].arguments, sign(second))
        a, b = steps[second].arguments
        return self.step("fma", sign(a), b, first)

    def _has_fp32_digits(self, number: int) -> bool:
        found: list[bool] = []
        for op, arguments, parameter in self._steps:
            if op == "load":
                found.append(self._operands[parameter].dtype == "float32")
            else:
                found.append(parameter == "float32" if op == "round" else any(found[each] for each in arguments))
        return found[number]
