"""A direct launch that writes into buffers which Inductor planned."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch

from fused_norm import compat
from fused_norm.compat import V, ir
from fused_norm.cpp.render import Operand, render


@dataclasses.dataclass(frozen=True)
class Launcher:
    """`make(*arguments)`. Only generated source survives in Inductor's cache, so that must be able to make it."""

    make: Any
    arguments: tuple[Any, ...]

    def __call__(self) -> Any:
        return self.make(*self.arguments)

    @property
    def source(self) -> str:
        return f"{self.make.__name__}({', '.join(map(repr, self.arguments))})"

    @property
    def imports(self) -> list[str]:
        return sorted(
            {f"from {each.__module__} import {each.__name__}" for each in (self.make, *_classes(self.arguments))}
        )


class Launch(ir.ExternKernel):
    """One line of generated code, in Python or C++: `launcher(*arguments)`.

    An argument is an input's IR node, the name of one of `outputs`, a size, a number, `None`, a list of those, or
    `(number, factor)` for a product with a 0-d CPU tensor. Unless they are `planned`, the outputs are allocated afresh
    and never take over an earlier buffer. It writes to the inputs that are `overwritten`.
    """

    def __init__(
        self,
        launcher: Launcher,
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
        self.launcher, self.arguments, self.planned = launcher, arguments, planned
        self.buffers = {first: self} | {name: _FurtherOutput(layout_of(outputs[name]), self) for name in others}
        layout = ir.NoneLayout(device=self.get_device())
        self.mutation_outputs = [ir.MutationOutput(layout, each, self) for each in overwritten]

    def get_outputs(self) -> list[ir.Buffer]:
        return [*self.buffers.values(), *self.mutation_outputs]

    def should_allocate(self) -> bool:
        return self.planned

    def codegen(self, wrapper: Any) -> None:
        # The scheduler drops an output whose readers turned out to be dead, but the kernel still writes it.
        unread = [buffer for buffer in self.buffers.values() if buffer.get_name() in V.graph.removed_buffers]
        for buffer in unread:
            V.graph.removed_buffers.discard(buffer.get_name())
        for buffer in unread if self.planned else ():
            wrapper.codegen_allocation(buffer)
        for buffer in () if self.planned else self.buffers.values():
            wrapper.writeline(wrapper.make_buffer_allocation(buffer))
        name, arguments = (self._call_in_cpp if compat.is_cpp(wrapper) else self._call_in_python)(wrapper)
        self.codegen_comment(wrapper, name)
        wrapper.writeline(f"{name}({', '.join(arguments)}){wrapper.ending}")
        for buffer in unread:
            wrapper.codegen_free(buffer)

    def _call_in_python(self, wrapper: Any) -> tuple[str, list[str]]:
        name = f"fused_norm_{hashlib.sha256(self.launcher.source.encode()).hexdigest()[:8]}"
        for line in (*self.launcher.imports, f"{name} = {self.launcher.source}"):
            compat.root_wrapper(wrapper).add_import_once(line)

        def spelled(argument: Any) -> str:
            if isinstance(argument, list):
                return f"[{', '.join(map(spelled, argument))}]"
            if isinstance(argument, tuple):
                number, factor = argument
                return repr(number) if factor is None else f"{number!r} * {factor}.item()"
            if isinstance(argument, sympy.Expr):
                return wrapper.codegen_python_sizevar(argument)
            return argument if isinstance(argument, str) else repr(argument)

        return name, list(map(spelled, self._with_tensors(lambda node: node.codegen_reference())))

    def _call_in_cpp(self, wrapper: Any) -> tuple[str, list[str]]:
        def operand(node: Any) -> Operand:
            return Operand(
                node.codegen_reference(), node.get_device(), node.get_dtype(), node.get_size(), node.get_stride()
            )

        function, root = render(self.launcher, self._with_tensors(operand)), compat.root_wrapper(wrapper)
        defined = vars(root).setdefault("fused_norm_definitions", set())
        for name, definition in function.definitions.items():
            if name not in defined:
                defined.add(name)
                root.header.splice(definition())
        return function.name, [*function.operands, *map(wrapper.codegen_sizevar, function.sizes)]

    def _with_tensors(self, describe: Callable[[Any], Any]) -> list[Any]:
        """The arguments, with what stands for each input and output."""
        inputs = iter(self.inputs)

        def described(argument: Any) -> Any:
            if isinstance(argument, ir.IRNode):
                return describe(next(inputs))
            if isinstance(argument, str):
                return describe(self.buffers[argument]) if argument in self.buffers else None
            if isinstance(argument, list | tuple):
                return (list if isinstance(argument, list) else tuple)(map(described, argument))
            return argument

        return described(list(self.arguments))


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


def _classes(thing: Any) -> Iterator[type]:
    """That its `repr` names."""
    if dataclasses.is_dataclass(thing):
        yield type(thing)
        yield from _classes(tuple(vars(thing).values()))
    for member in thing if isinstance(thing, tuple) else ():
        yield from _classes(member)


def was_read(buffer: Any) -> bool:
    """By a launch that has been lowered already."""
    launches = (each for each in reversed(V.graph.operations) if isinstance(each, Launch))
    return any(buffer.get_name() == each.get_name() for launch in launches for each in launch.inputs)  # type: ignore[union-attr]


def expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def layout_of(tensor: torch.Tensor, offset: Any = 0) -> ir.FixedLayout:
    sizes, strides = (list(map(expression, each)) for each in (tensor.shape, tensor.stride()))
    return ir.FixedLayout(tensor.device, tensor.dtype, sizes, strides, expression(offset))
