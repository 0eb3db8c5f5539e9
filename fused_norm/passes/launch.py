"""A direct launch that writes into buffers which Inductor planned."""

import hashlib
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from fused_norm import compat
from fused_norm.compat import V, ir


class Launch(ir.ExternKernel):
    """One line of generated code: `launcher(*arguments)`.

    `launcher` is an expression that the generated module evaluates once, after `imports`, since only its source
    survives in Inductor's cache. An argument is an input's IR node, the name of one of `outputs`, a size, a number,
    `None`, a list of those, or `(number, factor)` for a product with a 0-d CPU tensor. Unless they are `planned`, the
    outputs are allocated afresh and never take over an earlier buffer. It writes to the inputs that are `overwritten`.
    """

    def __init__(
        self,
        imports: Sequence[str],
        launcher: str,
        arguments: Sequence[Any],
        outputs: dict[str, torch.Tensor],
        planned: bool,
        overwritten: Sequence[Any] = (),
    ) -> None:
        inputs = [leaf for leaf in compat.tree_leaves(list(arguments)) if isinstance(leaf, ir.IRNode)]
        first, *others = outputs
        super().__init__(None, layout_of(outputs[first]), self.unwrap_storage(inputs))
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.imports, self.launcher, self.arguments = imports, launcher, arguments
        self.planned = planned
        self.buffers = {first: self} | {name: _FurtherOutput(layout_of(outputs[name]), self) for name in others}
        layout = ir.NoneLayout(device=self.get_device())
        self.mutation_outputs = [ir.MutationOutput(layout, each, self) for each in overwritten]

    def get_outputs(self) -> list[ir.Buffer]:
        return [*self.buffers.values(), *self.mutation_outputs]

    def should_allocate(self) -> bool:
        return self.planned

    def codegen(self, wrapper: Any) -> None:
        name = f"fused_norm_{hashlib.sha256(self.launcher.encode()).hexdigest()[:8]}"
        module = compat.root_wrapper(wrapper)
        for line in (*self.imports, f"{name} = {self.launcher}"):
            module.add_import_once(line)
        inputs = iter(self.inputs)

        def render(argument: Any) -> str:
            if isinstance(argument, ir.IRNode):
                return next(inputs).codegen_reference()  # type: ignore[union-attr]
            if isinstance(argument, str):
                return self.buffers[argument].codegen_reference() if argument in self.buffers else "None"
            if isinstance(argument, list):
                return f"[{', '.join(map(render, argument))}]"
            if isinstance(argument, tuple):
                number, factor = argument
                return repr(number) if factor is None else f"{number!r} * {render(factor)}.item()"
            if isinstance(argument, sympy.Expr):
                return wrapper.codegen_python_sizevar(argument)
            return repr(argument)

        # The scheduler drops an output whose readers turned out to be dead, but the kernel still writes it.
        unread = [buffer for buffer in self.buffers.values() if buffer.get_name() in V.graph.removed_buffers]
        for buffer in unread:
            V.graph.removed_buffers.discard(buffer.get_name())
        for buffer in unread if self.planned else ():
            wrapper.codegen_allocation(buffer)
        for buffer in () if self.planned else self.buffers.values():
            wrapper.writeline(wrapper.make_buffer_allocation(buffer))
        self.codegen_comment(wrapper, name)
        wrapper.writeline(f"{name}({', '.join(map(render, self.arguments))})")
        for buffer in unread:
            wrapper.codegen_free(buffer)


class _FurtherOutput(ir.InputsKernel):
    """A buffer that `launch` writes. It is no operation: the base class only tells Inductor that it lies in memory."""

    def __init__(self, layout: ir.Layout, launch: Launch) -> None:
        super().__init__(name=None, layout=layout, inputs=launch.inputs)
        self.launch = launch
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> Launch:
        return self.launch

    def get_operation_name(self) -> str:
        return self.launch.get_operation_name()

    def should_allocate(self) -> bool:
        return self.launch.planned


def was_read(buffer: Any) -> bool:
    """By a launch that has been lowered already."""
    launches = (each for each in reversed(V.graph.operations) if isinstance(each, Launch))
    return any(buffer.get_name() == each.get_name() for launch in launches for each in launch.inputs)  # type: ignore[union-attr]


def expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def layout_of(tensor: torch.Tensor, offset: Any = 0) -> ir.FixedLayout:
    sizes, strides = (list(map(expression, each)) for each in (tensor.shape, tensor.stride()))
    return ir.FixedLayout(tensor.device, tensor.dtype, sizes, strides, expression(offset))
