"""A kernel whose arguments are plain numbers and a stream, since the DSL exports no others to C."""

from typing import Any

import cutlass.cute as cute

from fused_norm import compat


class Flat:
    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._examples, self._nesting = compat.tree_flatten(kernel.example_arguments())

    def example_arguments(self) -> list[Any]:
        return self._examples

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        self.kernel(*self._nesting.unflatten(arguments))
