"""Turns a GEMM and its program into launches.

| Route | Launches |
|---|---|
| cuBLAS | one for each weight, and the row kernel with the whole program |
| ours | the GEMM with the program as its epilogue, as far as a norm or a quantizer; then the row kernel with the rest |
| ours, deferring | the GEMM with all of it but the norm's statistics; then the final reduce, where that is needed |
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import torch

from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.quantization import Quantization
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops.gemm.launchers import FinalReduce, LibraryAdapter, LibraryGemm, OurGemm
from fused_norm.ops.gemm.tilings import Tilings
from fused_norm.ops.plan import Launch, Plan, Read, Route
from fused_norm.ops.row_launcher import RowPass
from fused_norm.ops.rows import output_names
from fused_norm.program import parts
from fused_norm.program.ir import Program
from fused_norm.program.parts import Part
from fused_norm.program.recipe import dtype_named, name_of

Statistics = Literal["rstd", "partials", "centering"]


@dataclass(frozen=True)
class GemmProblem:
    dtype: torch.dtype
    k: int
    weight_ns: tuple[int, ...]
    k_major: bool
    program: Program
    tilings: Tilings
    products: int
    bias_dims: int  # 0 for none, and 2 for `addmm`'s matrix
    alpha: float
    beta: float
    merged: tuple[int, ...]
    recipe_inputs: int
    h_dtype: (
        str | None
    )  # in which the input of the first norm, or of the quantizer, passes from our GEMM to the row kernel
    defers: bool  # leaves that norm's statistics to the next GEMM
    has_h: bool  # which our GEMM reads in a's place
    statistics: Statistics | None  # which scale its rows
    eps_is_floor: bool
    output_stride: int  # only where our GEMM is the one route
    quantization: Quantization | None
    rank: int  # of each weight's adapter

    @property
    def ns(self) -> tuple[int, ...]:
        return self.merged[:1] or self.weight_ns[:: self.products]

    @property
    def own_outputs(self) -> tuple[str, ...]:
        return output_names(self.program)

    @cached_property
    def spec(self) -> GemmSpec:
        """Without the number of partials that it reads, which depends on the route."""
        options: dict[str, Any] = {
            "output_stride": self.output_stride,
            "quantization": self.quantization,
            "rank": self.rank,
        }
        epilogue = self._measuring or self._parts[0].program
        plain = GemmSpec(self.dtype, self.k, self.ns, epilogue, self.products, **options)
        if self.statistics == "centering":
            return replace(plain, centers=True)
        return replace(
            plain,
            k_major=self.k_major,
            reads_rstd=self.statistics == "rstd",
            eps_is_floor=self.eps_is_floor,
            has_alpha=self.alpha != 1,
            bias=self.bias_dims == 1,
            addend=self.bias_dims == 2,
        )

    @cached_property
    def after_library(self) -> Part | None:
        """What the row kernel does after cuBLAS."""
        copies = self._copies.values()
        stores = [number for number in range(len(self.program.stores)) if number not in copies]
        return parts.part(self.program, stores, quantizes=True) if stores or self.program.quantize else None

    @property
    def rest(self) -> Program | None:
        """What the row kernel does after our GEMM."""
        return self._parts[1].program if len(self._parts) > 1 else None

    @property
    def rest_operands(self) -> tuple[int, ...]:
        """Of the program, which that reads after what our GEMM has stored."""
        return self._parts[1].operands

    @property
    def partial_counts(self) -> list[int]:
        """That it writes, for each tiling."""
        return [self._partial_count(each.config) if each.config else 0 for each in self.tilings]

    @cached_property
    def rstd_output(self) -> str | None:
        """Where it defers, and the final reduce is a launch of its own."""
        if not self.defers:
            return None
        stores = zip(self.own_outputs, self.program.stores, strict=True)
        counts = zip(self.tilings, self.partial_counts, strict=True)
        has_too_many = any(each.config and count > each.config.most_partials for each, count in counts)
        is_apart = self.spec.defers_mean or has_too_many
        return next((name for name, (step, _) in stores if self.program.is_statistic(step)), "rstd" * is_apart or None)

    @property
    def y_stands_in(self) -> str | None:
        """Where a deferred norm has no factor left to apply, the output that holds its input and stands for y."""
        program, written = self.program, self._parts[0].stores
        for number, store in enumerate(program.stores if self.defers else ()):
            if number not in written and not program.is_statistic(store.step):
                return self.own_outputs[program.stores.index(store._replace(step=self._norm_arguments[0]))]
        return None

    @property
    def further_outputs(self) -> dict[str, tuple[int, torch.dtype]]:
        """Beyond the program's own, with their widths."""
        if len(self.ns) > 1:
            return {f"out{number}": (n, self.dtype) for number, n in enumerate(self.ns)}
        partials = {"partials": (max(1, *self.partial_counts), torch.float32)}
        if self.defers:
            rstd = {"rstd": (1 + self.spec.defers_mean, torch.float32)} if self.rstd_output == "rstd" else {}
            return partials | rstd
        is_new = len(self.program.stores) in self._parts[0].stores
        h = {"h": (self.ns[0], dtype_named(self.h_dtype))} if self.h_dtype and is_new else {}
        return h | (partials if any(self.partial_counts) else {})

    def without_products(self) -> Self | None:
        """Where a pointwise program's last stores keep its products, the same without them."""
        program, kept = self.program, len(parts.copies_of(self.program, self.products))
        is_leaner = 0 < kept < len(program.stores) and not program.norms
        return replace(self, program=replace(program, stores=program.stores[:-kept])) if is_leaner else None

    def plan(self, weights_are_settled: bool = False) -> Plan:
        choices = list(dict.fromkeys((each.config, each.partials) for each in self.tilings))
        routes = (
            self._ours(OurGemm(replace(self._spec_for(config), partials=partials), config, weights_are_settled))
            if config
            else self._library()
            for config, partials in choices
        )
        inputs = [
            "a",
            *(read.buffer for read in (*self._weights, *self._scales, *self._a_scales, *self._adapters, *self._biases)),
            *["a_h"] * self.has_h,
            *["statistics"] * bool(self.statistics),
            *(self._operand(number).buffer for number in range(self.products, len(self.program.operands))),
            *(read.buffer for read in self._recipe_inputs),
        ]
        return Plan(
            tuple(inputs),
            tuple(dict.fromkeys((*self.own_outputs, *self.further_outputs))),
            (*self._scalars, "eps"),
            tuple(routes),
            tuple((each.first_row_count, choices.index((each.config, each.partials))) for each in self.tilings),
        )

    @cached_property
    def _parts(self) -> tuple[Part, ...]:
        """The epilogue, and the rest if there is any."""
        program = self.program
        found: tuple[Part, ...] | None
        if self.defers:
            found = (epilogue := parts.deferred(program)) and (epilogue,)
        elif self.h_dtype:
            found = parts.around_first_reduction(program, self.h_dtype)
        else:
            found = (parts.part(program, range(len(program.stores))),)
        assert found, "the pass checks that the program can be cut"
        return found

    @cached_property
    def _measuring(self) -> Program | None:
        """The epilogue with the partials of amax, where it leaves a quantizer that has one scale for the tensor."""
        if not (self.rest and self.rest.recipe and self.rest.recipe.has_two_stages) or self.rest.norms:
            return None
        epilogue, rest = self._parts
        return parts.with_amax(epilogue.program, epilogue.stores.index(*rest.given))

    def _spec_for(self, config: GemmConfig) -> GemmSpec:
        """A few rows are measured sooner than their many narrow tiles' partials are merged."""
        return replace(self.spec, epilogue=self._parts[0].program) if config.is_skinny else self.spec

    def _ours(self, gemm: OurGemm) -> Route:
        epilogue, *rest = self._parts
        quantization = self.quantization
        packed = quantization.columns_per_row if quantization else 1
        inputs = (
            Read("a_h" if self.has_h else "a"),
            *self._for_each_product(self._weights, lambda column: column // packed),
            *(self._for_each_product(self._scales, quantization.scale_column) if quantization else ()),
            *self._a_scales,
            *self._adapters_for_each_product,
            *self._for_each_product(self._biases),
            *[Read("statistics")] * bool(self.statistics),
            *map(self._operand, epilogue.operands[self.products :]),
        )
        outputs = tuple(self.further_outputs if len(self.ns) > 1 else map(self._store, epilogue.stores))
        maxima = self._partial_count(gemm.config) if rest else 0
        scalars: tuple[str | float, ...] = *self._scalars, self.alpha, self.beta, 1 / self.k, "eps"
        launches = [Launch(gemm, inputs, (*outputs, *["partials"] * bool(maxima)), scalars)]
        launches += (self._rows(each, [Read(self._store(*each.given), self.ns[0])], maxima) for each in rest)
        return Route((*launches, *self._final_reduce(gemm.config)))

    def _final_reduce(self, config: GemmConfig) -> list[Launch]:
        if not self.rstd_output:
            return []
        statistic = self.program.statistic(*self.program.norms)
        widths = config.tile_widths(self.spec) if self.spec.defers_mean else ()
        work = FinalReduce(self._partial_count(config), statistic.eps_is_floor, widths)
        eps = self._scalars[self.program.steps[self._norm_arguments[1]].parameter]
        return [Launch(work, (Read("partials"),), (self.rstd_output,), (statistic.scale or 1 / self.ns[0], eps))]

    def _partial_count(self, config: GemmConfig) -> int:
        return config.column_tiles(self.spec)[0] * self._spec_for(config).partials_per_tile

    def _library(self) -> Route:
        targets, launches = self._library_targets, []
        for number, (n, target) in enumerate(zip(self.weight_ns, targets, strict=True)):
            weight, scales, bias = (each[number : number + 1] for each in (self._weights, self._scales, self._biases))
            work = LibraryGemm(self.k, n, self.dtype, self.quantization)
            reads = Read("a"), *weight, *scales, *self._a_scales, *bias
            launches.append(Launch(work, reads, (target,), (self.alpha, self.beta)))
            if self.rank:
                launches.append(
                    Launch(LibraryAdapter(self.rank, n), tuple(self._adapters[2 * number :][:2]), (target,))
                )
        if rest := self.after_library:
            products = self._for_each_product([Read(target, self.weight_ns[0]) for target in targets])
            from_products = [products[number] for number in rest.operands if number < self.products]
            launches.append(self._rows(rest._replace(operands=rest.operands[len(from_products) :]), from_products))
        scratch = ((target, n) for target, n in zip(targets, self.weight_ns, strict=True) if "product" in target)
        return Route(tuple(launches), tuple((*each, self.dtype) for each in scratch))

    @property
    def _copies(self) -> dict[int, int]:
        """The stores that cuBLAS can write itself. It cannot cut a merged product."""
        return {} if self.merged else parts.copies_of(self.program, self.products)

    @property
    def _library_targets(self) -> list[str]:
        """Where cuBLAS writes each product: if possible to an output, which pointwise steps then overwrite in place."""
        if len(self.ns) > 1:
            return list(self.further_outputs)
        program, copies = self.program, self._copies
        spare = ["h"] * ("h" in self.further_outputs and self.h_dtype == name_of(self.dtype) and not self.merged)
        if not (program.norms or program.quantize or self.merged):
            fitting = (number for number, store in enumerate(program.stores) if store.dtype == name_of(self.dtype))
            spare = [self._store(number) for number in fitting if number not in copies.values()]
        return [
            self._store(copies[number]) if number in copies else spare.pop(0) if spare else f"product{number}"
            for number in range(len(self.weight_ns))
        ]

    def _rows(self, part: Part, first: list[Read], maxima: int = 0) -> Launch:
        inputs = *first, *map(self._operand, part.operands), *self._recipe_inputs, *[Read("partials")] * bool(maxima)
        outputs = *map(self._store, part.stores), *self.own_outputs[len(self.program.stores) :]
        return Launch(RowPass(RowSpec(self.ns[0], part.program), maxima), inputs, outputs, self._scalars)

    def _each_weight(self, name: str, count: int) -> list[Read]:
        return [Read(f"{name}{number}") for number in range(len(self.weight_ns) * count)]

    @property
    def _weights(self) -> list[Read]:
        return self._each_weight("weight", 1)

    @property
    def _scales(self) -> list[Read]:
        return self._each_weight("weight_scales", bool(self.quantization))

    @property
    def _a_scales(self) -> list[Read]:
        return [Read("a_scales")] if self.quantization and self.quantization.takes_codes else []

    @property
    def _adapters(self) -> list[Read]:
        return self._each_weight("adapter", 2 * bool(self.rank))

    @property
    def _adapters_for_each_product(self) -> list[Read]:
        pairs = zip(self._adapters[::2], self._adapters[1::2], strict=True)
        return [each for rows, weight in pairs for own in self._for_each_product([weight]) for each in (rows, own)]

    @property
    def _biases(self) -> list[Read]:
        return self._each_weight("bias", 2 if self.statistics == "centering" else bool(self.bias_dims))

    def _for_each_product(self, reads: list[Read], place_of: Callable[[int], int] = int) -> list[Read]:
        return [replace(read, start=place_of(column)) for read in reads for column in self.merged[1:] or [0]]

    def _operand(self, number: int) -> Read:
        return Read(f"input{number - self.products}")

    def _store(self, number: int) -> str:
        return self.own_outputs[number] if number < len(self.program.stores) else "partials" if self.defers else "h"

    @property
    def _recipe_inputs(self) -> list[Read]:
        return [Read(f"recipe_input{number}") for number in range(self.recipe_inputs)]

    @property
    def _scalars(self) -> tuple[str, ...]:
        return tuple(f"scalar{number}" for number in range(self.program.scalar_count))

    @property
    def _norm_arguments(self) -> tuple[int, ...]:
        return self.program.steps[self.program.norms[0]].arguments
