"""A norm on the branch, before the residual add: alone as in OLMo2, or with another after the add as in Gemma."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from torch.fx import Node

from fused_norm.ops.shapes import same_shape
from fused_norm.patterns.add_norm import AddNorm
from fused_norm.patterns.nodes import (
    aten,
    is_cast,
    is_op,
    is_tensor,
    is_widening,
    read_outside,
    sole_reader,
    strip,
    value,
)
from fused_norm.patterns.norm import Norm, norm_ending_at
from fused_norm.patterns.row_fusion import RowFusion
from fused_norm.patterns.rule import Context, take_along
from fused_norm.patterns.scalars import Scalar

_HIDDEN_BROADCAST = "under batch_invariant the add stays apart, since a batch of one would hide a broadcast"


def add_after(norm: Norm) -> Node | None:
    """Of two tensors of the norm's shape, if nothing else reads the norm's output."""
    add = sole_reader(norm.outputs[0]) if len(norm.outputs) == 1 else None
    if not is_op(add, aten.add.Tensor) or add.kwargs or len(add.all_input_nodes) != 2:
        return None
    is_alike = all(is_tensor(arg) and same_shape(value(arg).shape, value(norm.input).shape) for arg in add.args)
    return add if is_alike else None


@dataclass(frozen=True)
class NormAdd(RowFusion):
    """y = norm(x) + residual."""

    switches: ClassVar[tuple[str, ...]] = ("add_norm",)

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        if not (output := add_after(norm)):
            return None
        (residual,) = (arg for arg in output.all_input_nodes if arg is not norm.outputs[0])
        while is_cast(following := sole_reader(output)):
            output = following
        return cls(context, replace(norm, outputs=(output,)), norm.input, strip(residual, is_widening))

    def check_guards(self) -> str | None:
        return _HIDDEN_BROADCAST if self.context.batch_invariant else super().check_guards()

    @property
    def late_inputs(self) -> list[Node]:
        return [node for node in (*super().late_inputs, self.residual) if node]

    def all_options(self) -> dict[str, Any]:
        return super().all_options() | {"residual_is_late": True}


@dataclass(frozen=True)
class NormAddNorm(AddNorm):
    """h = branch(x) + residual; y = norm(h)."""

    branch: Norm = field(kw_only=True)

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        added = AddNorm.match(norm, context)
        if not added or not added.residual or added.x_scale != Scalar(1.0):
            return None
        for x, residual in (added.x, added.residual), (added.residual, added.x):
            branch = norm_ending_at(x)
            if branch and add_after(branch) is added.sums[0] and _is_plain(branch, norm.dims):
                return cls(context, norm, branch.input, residual, sums=added.sums, reshape=added.reshape, branch=branch)
        return None

    def check_guards(self) -> str | None:
        return _HIDDEN_BROADCAST if self.context.batch_invariant else super().check_guards()

    def rewrite(self) -> set[str]:
        take_along(self.branch, self.absorbed)
        return super().rewrite()

    @property
    def vectors(self) -> list[Node]:
        return [node for node in (*super().vectors, self.branch.weight) if node]

    @property
    def late_inputs(self) -> list[Node]:
        return [node for node in (*super().late_inputs, self.residual, self.branch.eps.factor) if node]

    def stored_nodes(self) -> dict[str, list[Node]]:
        return super().stored_nodes() | {"branch_rstd": read_outside(self.branch.rstds, self.site)}

    def all_options(self) -> dict[str, Any]:
        branch = self.branch
        return super().all_options() | {
            "branch_eps": branch.eps.number,
            "branch_weight": branch.weight,
            "branch_weight_offset": branch.weight_offset,
            "branch_eps_factor": branch.eps.factor,
            "save_branch_rstd": bool(self.replaced["branch_rstd"]),
        }


def _is_plain(branch: Norm, dims: int) -> bool:
    return branch.dims == dims and not (branch.centered or branch.eps_is_floor or branch.bias)
