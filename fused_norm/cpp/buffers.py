"""Stands for a tensor while a launcher is written down as C++. It has what our launchers ask of one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from fused_norm.cpp.symbolic import Number, Path, spelled
from fused_norm.program.recipe import name_of


@dataclass(frozen=True, eq=False)
class Buffer:
    path: Path
    base: str  # the name of a handle, of which it is a view
    device: torch.device
    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def T(self) -> Self:
        return self.transpose(0, 1)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("a tensor's value is not known")

    def numel(self) -> Any:
        return _dense((1, *self.shape))[0]

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def get_device(self) -> int:
        return self.device.index

    def data_ptr(self) -> Number:
        start = Number(self.path, f"address({self.base})")
        return start if isinstance(self.offset, int) and not self.offset else start + self.offset * self.itemsize

    def item(self) -> Number:
        return Number(self.path, f"ask(aoti_torch_item_{name_of(self.dtype)}, {self.base})")

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any]) -> Self:
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def transpose(self, a: int, b: int) -> Self:
        order = [{a: b, b: a}.get(dim, dim) for dim in range(self.ndim)]
        return self.as_strided([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def unsqueeze(self, dim: int) -> Self:
        strides = *self.strides[:dim], self.shape[dim] * self.strides[dim], *self.strides[dim:]
        return self.as_strided((*self.shape[:dim], 1, *self.shape[dim:]), strides)

    def __getitem__(self, index: Any) -> Self:
        """Its first row, or its columns from one on."""
        if index == 0:
            return self.as_strided(self.shape[1:], self.strides[1:])
        start = index[1].start
        assert index == (..., slice(start, None))
        shape = *self.shape[:-1], self.shape[-1] - start
        return replace(self, shape=shape, offset=self.offset + start * self.strides[-1])

    def new_empty(self, shape: Sequence[Any], dtype: torch.dtype | None = None) -> Self:
        dtype, strides = dtype or self.dtype, _dense(shape)
        name = self.path.named("scratch", f"empty({self.base}, {_list(shape)}, {_list(strides)}, {_dtype(dtype)})")
        return replace(self, base=name, dtype=dtype, shape=tuple(shape), strides=strides, offset=0)

    def clone(self, memory_format: torch.memory_format) -> Self:
        return self.new_empty(self.shape).copy_(self)

    def copy_(self, source: "Buffer") -> Self:
        return self._call("copy_", source._handle, "0")

    def zero_(self) -> Self:
        return self._call("zero_")

    def addmm_(self, left: "Buffer", right: "Buffer") -> Self:
        return self._addmm(self, left, right)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any) -> "Buffer":
        out = kwargs.pop("out")
        writers = {torch.mm: out._mm, torch.addmm: out._addmm, torch.ops.aten._scaled_mm.out: out._scaled_mm}
        return writers[function](*args, **kwargs)

    def _mm(self, left: "Buffer", right: "Buffer") -> Self:
        return self._call(f"{self.device.type}_mm_out", left._handle, right._handle)

    def _addmm(self, *operands: "Buffer", alpha: float = 1.0, beta: float = 1.0) -> Self:
        handles = (each._handle for each in operands)
        return self._call(f"{self.device.type}_addmm_out", *handles, spelled(beta), spelled(alpha))

    def _scaled_mm(
        self, *operands: "Buffer", bias: "Buffer | None", out_dtype: torch.dtype, use_fast_accum: bool
    ) -> Self:
        added = "nullptr" if bias is None else f"given({bias._handle}.get())"
        options = added, "nullptr", f"given({_dtype(out_dtype)})", spelled(use_fast_accum)
        return self._call(f"{self.device.type}__scaled_mm_out", *(each._handle for each in operands), *options)

    def _call(self, op: str, *arguments: str) -> Self:
        self.path.lines.append(
            f"AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_{op}({', '.join([self._handle, *arguments])}));"
        )
        return self

    @property
    def _handle(self) -> str:
        return f"view({self.base}, {_list(self.shape)}, {_list(self.strides)}, {spelled(self.offset)})"


def _dense(shape: Sequence[Any]) -> tuple[Any, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return tuple(strides[: len(shape)])


def _list(numbers: Sequence[Any]) -> str:
    return f"{{{', '.join(map(spelled, numbers))}}}"


def _dtype(dtype: torch.dtype) -> str:
    return f"aoti_torch_dtype_{name_of(dtype)}()"
