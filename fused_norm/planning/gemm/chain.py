"""GEMM -> norm -> GEMMs: the norm has no pass over its rows.

Its statistics are one number a row, so they can wait until after the second product:

    RMSNorm    rstd * ((h * gamma) @ weight)
    LayerNorm  rstd * (h @ folded - mean * folded.sum(0)) + beta @ weight, where folded = gamma * weight
"""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch.fx import Node

from fused_norm.ops.gemm.routes import GemmProblem
from fused_norm.ops.gemm.tilings import Tilings, only
from fused_norm.ops.shapes import equal
from fused_norm.patterns.nodes import ADD, aten, is_op, is_view, operand, pads_rows, value
from fused_norm.patterns.norm import Norm
from fused_norm.planning import editing
from fused_norm.planning.costs import Choice, tiled_for
from fused_norm.planning.gemm.after_norm import NextGemm
from fused_norm.planning.gemm.before_norm import GemmNorm
from fused_norm.planning.gemm.folding import Folding
from fused_norm.planning.gemm.readers import Readers, absorbed_by, check_launch
from fused_norm.planning.region import Region
from fused_norm.planning.row_plans import rows_up_to, rows_with_followers
from fused_norm.planning.rule import Context, Rule
from fused_norm.reasons import Cause


@dataclass(frozen=True)
class GemmChain(Rule):
    has_gemm: ClassVar[bool] = True
    takes_readers: ClassVar[bool] = True

    context: Context
    producer: GemmNorm
    readers: Readers

    @classmethod
    def plans(cls, norm: Norm, context: Context) -> Iterator[Self]:
        """For the widest region that has a GEMM before it and GEMMs after it."""
        if norm.dims != 1:
            return
        for rows in itertools.chain(rows_with_followers(norm, context, is_quick=True), rows_up_to(norm, context)):
            producers = list(GemmNorm.before(rows, defers=True)) if len(rows.region.distinct_norms) == 1 else []
            if producers and (readers := Readers.of(_normalised(rows.region), context)).launches:
                yield from (cls(context, producer, readers) for producer in producers)
                return

    @property
    def switches(self) -> tuple[str, ...]:
        return *self.producer.switches, *NextGemm.switches

    def check(self) -> str | None:
        return (
            self.producer.linear.check(self.context)
            or self._check_storage()
            or (self._folding.check(self.producer.rows.region, self.producer.linear) if self._folding else None)
            or self.producer.check()
            or next(filter(None, map(check_launch, self.readers.launches)), None)
            or self._check_dtypes()
            or self.readers.check_cycle()
        )

    def gain(self) -> float | str:
        gemm = self.producer.gemm
        return gemm.check_neighbours(self.readers.paddings) or self._choice.gain_at(gemm.m)

    def build(self) -> str | None:
        pairs = zip(self.readers.launches, self._next_tilings, strict=True)
        problems = (each.build(tilings, **self._scaling(self.first)) for each, tilings in pairs)
        problem = self.producer.gemm.build(self._choice.tilings[0]) or next(filter(None, problems), None)
        if self._folding and not problem:
            problem = self.context.build_problem(self._folding.kernels(self.readers.linears, self.context.target.chip))
        return problem or self._choice.refute()

    def rewrite(self) -> set[str]:
        absorbed = self.producer.absorbed.union(*map(absorbed_by, self.readers.launches))
        first, norm, next_tilings = self.first, self._norm, self._next_tilings
        unscaled = _normalised(self.producer.rows.region)
        outputs = self.producer.gemm.add_op(self._choice.tilings[0])
        from_before: dict[str, Any] = {"h": outputs.get(first.y_stands_in or "")}
        if first.rstd_output:
            from_before |= {"rstd": outputs[first.rstd_output], "centers": norm.centered}
        else:
            from_before |= {"partials": outputs["partials"], "eps_is_floor": norm.eps_is_floor}
            from_before |= {"eps": norm.eps.number, "eps_factor": norm.eps.factor}
        # Before the producer's nodes are gone, since an epilogue may read its sum.
        scaling = set()
        for launch, tilings in zip(self.readers.launches, next_tilings, strict=True):
            launch.take_over(products := launch.add_op(tilings, self._folding, **from_before))
            scaling |= set(map(operand, products.values()))
        (y_name,) = (name for name, nodes in self.producer.rows.replaced.items() if set(nodes) & set(unscaled))
        if first.y_stands_in and len(first.tilings) == 1:  # no route writes y, so its buffer need not live on
            outputs[y_name] = outputs[first.y_stands_in]
        if self._folding:
            self._folding.repeat_for_others(outputs[y_name], from_before["rstd"])
        if stranger := next(_other_users(unscaled, {*scaling, *self.producer.gemm.nodes}), None):
            raise AssertionError(f"{stranger} would read a norm's output without its rstd")
        self.producer.gemm.take_over(outputs)
        return absorbed

    @cached_property
    def first(self) -> GemmProblem:
        return self.producer.gemm.problem(self._choice.tilings[0])

    @cached_property
    def _next_tilings(self) -> list[Tilings]:
        counts = [0 if self.first.rstd_output else count for count in self.first.partial_counts]
        return [
            tuple(replace(tiling, partials=count) for tiling, count in zip(tilings, counts, strict=True))
            for tilings in self._choice.tilings[1:]
        ]

    @cached_property
    def _choice(self) -> Choice:
        gemm = self.producer.gemm
        stage = gemm.stage()
        likely = gemm.problem(only(self.context.costs.fastest(stage.spec, tiled_for(gemm.m))))
        partials = 0 if likely.rstd_output else max(likely.partial_counts)
        stages = [stage]
        for launch in self.readers.launches:
            folded = self._folding.moved_bytes(launch.linears) if self._folding else ()
            stages.append(replace(launch.stage(partials, **self._scaling(likely)), side_passes=folded))
        return self.context.choose(stages, gemm.m)

    @property
    def _norm(self) -> Norm:
        return self.producer.rows.region.anchor

    @cached_property
    def _folding(self) -> Folding | None:
        return (
            Folding(self._norm, _normalised(self.producer.rows.region), self.readers.others)
            if self._norm.centered
            else None
        )

    def _scaling(self, first: GemmProblem) -> dict[str, Any]:
        """What the next GEMMs' problems gain."""
        if first.rstd_output:
            return {"statistics": "centering" if first.spec.defers_mean else "rstd"}
        return {"statistics": "partials", "eps_is_floor": self._norm.eps_is_floor}

    def _check_storage(self) -> str | None:
        loaded = {node for launch in self.readers.launches for node in launch.parameters}
        if not all(itertools.starmap(self._can_repeat_the_norm, self.readers.others)) or loaded.intersection(
            _normalised(self.producer.rows.region)
        ):
            return Cause.DEPENDENCY("its output has to be stored, since more than GEMMs read it")
        depths = (value(linear.a).shape[1] for linear in self.readers.linears)
        if not all(equal(depth, self.producer.rows.region.shape[-1]) for depth in depths):
            return Cause.LAYOUT("its output has to be stored, since the next GEMM reads it in rows of another width")
        if self.context.may_be_recomputed:
            return Cause.RECOMPUTATION("its output has to be stored, so that a backward recomputes the same bits")
        return None

    def _can_repeat_the_norm(self, y: Node, reader: Node) -> bool:
        """As the next residual add of a post-norm model can, in a kernel that has to run anyway."""
        traffic, launches = self.context.traffic, self.readers.launches
        is_later = traffic.stage(reader) > traffic.stage(self._norm.input)
        adds_it = is_op(reader, *ADD) and y in reader.args and not any(reader in launch.nodes for launch in launches)
        return self._norm.centered and is_later and adds_it

    def _check_dtypes(self) -> str | None:
        region, program = self.producer.rows.region, self.producer.gemm.program
        results, dtype = _normalised(region), self.producer.linear.dtype
        if any(value(y).dtype != dtype for y in results):
            return Cause.DTYPE("the GEMMs before and after it have different dtypes")
        if self._norm.centered and any(linear.quantization for linear in self.readers.linears):
            return Cause.DTYPE("a LayerNorm's weight cannot be folded into quantized weights")
        has_factor = not any(store.step in program.norms for store in program.stores)
        if dtype == torch.float16 and (has_factor or value(region.anchor.input).dtype != dtype):
            return Cause.NUMERICS("in float16, a value that is not yet divided by the norm could overflow")
        return None


def _normalised(region: Region) -> list[Node]:
    """The results that lack rstd once it is deferred. Others may follow the norm's input alone."""
    return [node for node in region.following_results if editing.depends_on([node], [region.anchor.root])]


def _other_users(tensors: Iterable[Node], known: Collection[Node]) -> Iterator[Node]:
    """Found apart from the guards, so that a reader which they overlook costs the fusion and not the result."""
    for user in (user for tensor in tensors for user in tensor.users):
        if is_view(user) or pads_rows(user):
            yield from _other_users([user], known)
        elif user not in known and not is_op(user, aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default):
            yield user
