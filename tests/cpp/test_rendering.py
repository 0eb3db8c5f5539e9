"""A launcher in C++ passes its kernels what the same launcher in Python does. The kernels only note their arguments."""

import ctypes
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import sympy
import torch
from attention_cases import ATTENTION_SPECS, SCALARS, operands_for
from gemm_cases import FP8, INT8, QUANTIZED_CASES, SKINNY_CASES, bf16
from helpers import rand
from kernel_cases import backward_spec, spec
from quantizers import quant_spec
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fused_norm import compat
from fused_norm.cpp import render as rendering
from fused_norm.cpp.render import Operand, render
from fused_norm.kernels import cache
from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.rows.backward_config import choose_backward_config
from fused_norm.ops import attention_launcher as attending
from fused_norm.ops.backward_launcher import BackwardPlan, backward_launcher
from fused_norm.ops.building import loading_by
from fused_norm.ops.dropout import mask_launcher
from fused_norm.ops.gemm import launchers
from fused_norm.ops.gemm.call import NO_VALUES, GemmCall
from fused_norm.ops.gemm.samples import sample_arguments
from fused_norm.ops.gemm.tilings import Tiling, to_numbers
from fused_norm.ops.norm_rope import NormRopeCall
from fused_norm.ops.plan import plan_launcher
from fused_norm.ops.rope_launcher import rope_launcher
from fused_norm.ops.row_launcher import row_launcher
from fused_norm.ops.rows import RowsCall
from fused_norm.program.library import activation, copy

pytestmark = pytest.mark.skipif(bool(torch.version.cuda), reason="it stands in for the CUDA runtime")
HOPPER = CHIPS["sm_90"]
NOTING_KERNEL = """
    extern "C" void (*note)(const void*, long);
    extern "C" const char* fused_norm_launch(const void* numbers, long count, void*) { return note(numbers, count), nullptr; }
"""
CALLER = """
    extern "C" { void (*note)(const void*, long); }
    extern "C" void cudaLibraryLoadData() {}
    extern "C" AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void**) { return 0; }
    extern "C" const char* call(int which, AtenTensorHandle* tensors, int64_t* sizes) {
      static std::string problem;
      try { switch (which) { %s } } catch (std::exception& error) { return (problem = error.what()).c_str(); }
      return nullptr;
    }
"""


def of_call(call):
    return call.launch_arguments(call, list(call.empty_outputs().values()), int, lambda number, _: number)


def quantized_rows(rows):
    program = quant_spec("per 128", spec(256)).program
    call = RowsCall([rand(rows, 256), rand(rows, 256), rand(256)], program.to_text(), [1e-6], [], [])
    return partial(row_launcher, call.spec(), "sm_90"), of_call(call)


def gemm_by_rows(rows):
    tilings = Tiling(0, GemmConfig(128, 2, 16)), Tiling(17, None), Tiling(300, GemmConfig(256))
    options = {"tilings": to_numbers(tilings), "products": 2, "merged": (64, 0, 64), "alpha": 0.5, **NO_VALUES}
    call = GemmCall(
        rand(rows, 128), [rand(128, 128).T], [rand(128)], [], activation("silu", bf16, True).to_text(), **options
    )
    return partial(plan_launcher, call.plan(), "sm_90"), of_call(call)


def library_gemm(rows, is_quantized=False):
    a, weight, options = rand(rows, 32), rand(48, 32).T, {"tilings": to_numbers([Tiling(0, None)]), **NO_VALUES}
    if is_quantized:
        a, weight = a.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)
        options |= {"scales": [torch.rand(1, 1), torch.rand(1, 1)], "quantization": FP8.to_text(), "result_dtype": bf16}
    call = GemmCall(a, [weight], [rand(48)] * is_quantized, [], copy(bf16).to_text(), **options)
    return partial(plan_launcher, call.plan(), "sm_90"), of_call(call)


def gemm_with_no_library(rows):
    a, weight = (torch.zeros(count, 32, dtype=torch.int8) for count in (rows, 48))
    options = NO_VALUES | {"scales": [torch.rand(1, 1), torch.rand(1, 1)], "result_dtype": bf16}
    options["tilings"] = to_numbers([Tiling(0, GemmConfig(64, 1, 16)), Tiling(17, None)])
    options["quantization"] = replace(INT8, has_library=False).to_text()
    call = GemmCall(a, [weight.T], [], [], copy(bf16).to_text(), **options)
    return partial(plan_launcher, call.plan(), "sm_90"), of_call(call)


def our_gemm(case, chip, rows):
    return partial(launchers.OurGemm(*case).launcher, chip), sample_arguments(*case, rows, "cpu")


def attention(name, sizes):
    operands = operands_for(ATTENTION_SPECS[name], *sizes, device="cpu")
    return partial(attending.attention_launcher, ATTENTION_SPECS[name], "sm_90"), [
        *operands,
        *SCALARS._replace(empty_is_nan=True),
    ]


def rope_into_a_cache(tokens):
    xs, tables = rand(2, tokens, 8, 64).split([4, 2, 2], 2), [rand(1, tokens, 64) for _ in range(2)]
    cache = {"keys": rand(2, 2, 50, 64), "values": rand(2, 2, 50, 64), "positions": torch.arange(tokens)}
    call = NormRopeCall(xs, [], *tables, bf16, 0.0, range(4), [1], 64, normalises=False, **cache)
    return partial(rope_launcher, call.spec(), "sm_90"), call.launch_arguments(
        call, list(call.empty_outputs().values()), 0.0
    )


def backward(rows):
    program = (row := backward_spec(256)).program
    tensors = (
        rand(rows if each.rows == "each" else 1, 256 if each.has_columns else 1, dtype=torch.float32)
        for each in program.operands
    )
    inputs = [
        [tensor, *tensor.stride()[: each.stride_count]] for tensor, each in zip(tensors, program.operands, strict=True)
    ]
    outputs = [rand(rows, 256), *(rand(256) for _ in program.totals), rand(132, 256, dtype=torch.float32)]
    plan = BackwardPlan(row, choose_backward_config(row, HOPPER), 132)
    return partial(backward_launcher, plan, "sm_90"), [inputs, outputs, rows, 1, [0.5] * program.scalar_count]


def dropout(rows):
    return partial(mask_launcher, 0.25, "sm_90"), [torch.arange(3), 2, torch.empty(rows, 7, dtype=torch.bool)]


CASES = {
    "quantized rows": (quantized_rows, [1, 5]),
    "a GEMM by rows": (gemm_by_rows, [0, 1, 16, 17, 299, 300]),
    "no library": (gemm_with_no_library, [2, 16]),
    "cuBLAS": (library_gemm, [3, 20]),
    "cuBLAS in FP8": (partial(library_gemm, is_quantized=True), [16, 32]),
    "weights written out": (partial(our_gemm, QUANTIZED_CASES["int4, written out"], HOPPER), [70, 200]),
    "blocks that meet in memory": (partial(our_gemm, SKINNY_CASES["skinny qkv"], CHIPS["sm_80"]), [2, 9]),
    "attention": (partial(attention, "llama"), [(1, 9), (1, 1000), (3, 64), (2, 5000), (70, 300)]),
    "attention that appends": (partial(attention, "appends"), [(2, 9), (2, 4200)]),
    "RoPE into a cache": (rope_into_a_cache, [1, 9]),
    "a backward": (backward, [0, 3, 3000]),
    "dropout": (dropout, [0, 4]),
}


class Rendered:
    """One function for several calls, with a symbol for each number in which they differ."""

    def __init__(self, make_arguments, sizes):
        (self.make_launcher, *_), self.calls = zip(*map(make_arguments, sizes), strict=True)
        self.tensors, self.symbols = {}, {}
        self.function = render(self.make_launcher, self._merged(*self.calls))

    def _merged(self, *values):
        if isinstance(first := values[0], list | tuple):
            return list(map(self._merged, *values))
        if torch.is_tensor(first):
            self.tensors[handle := str(id(values[-1]))] = values
            shape, strides = (
                self._merged(*each) for each in zip(*((each.shape, each.stride()) for each in values), strict=True)
            )
            return Operand(handle, first.device, first.dtype, shape, strides)
        return (
            first if len(set(values)) == 1 else self.symbols.setdefault(values, sympy.Symbol(f"s{len(self.symbols)}"))
        )

    def statement(self):
        counts = {"tensors": len(self.function.operands), "sizes": len(self.function.sizes)}
        return f"{self.function.name}({', '.join(f'{name}[{at}]' for name, count in counts.items() for at in range(count))})"

    def arguments(self, number):
        values = {symbol: values[number] for values, symbol in self.symbols.items()}
        return [self.tensors[each][number] for each in self.function.operands], [
            values[each] for each in self.function.sizes
        ]


class Number(ctypes.Structure):
    _fields_ = ("whole", ctypes.c_int64), ("real", ctypes.c_double)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """All the cases, and their library."""
    folder, torch_folder = tmp_path_factory.mktemp("cpp"), Path(torch.__file__).parent

    def compiled(source, name, *flags):
        command = (
            "g++",
            "-std=c++20",
            "-shared",
            "-fPIC",
            "-Wall",
            "-Werror",
            "-Wno-unused",
            "-xc++",
            "-",
            "-o",
            folder / name,
            *flags,
        )
        subprocess.run(command, input=source, text=True, check=True)
        return folder / name

    with pytest.MonkeyPatch.context() as patch:
        code = compiled(NOTING_KERNEL, "kernel.so").read_bytes()
        patch.setattr(rendering, "library_of", lambda kernel: code)
        patch.setattr(compat, "raw_stream_getter", lambda: lambda device: 0)
        for module in attending, launchers:
            patch.setattr(module, "multiprocessors", lambda device: 132)
        cases = {name: Rendered(*case) for name, case in CASES.items()}
        definitions = {name: each for case in cases.values() for name, each in case.function.definitions.items()}
        calls = "".join(f"case {at}: {case.statement()}; break;\n" for at, case in enumerate(cases.values()))
        source = "\n".join([*(each() for each in definitions.values()), CALLER % calls])
        flags = f"-I{torch_folder}/include", f"-L{torch_folder}/lib", "-ltorch_cpu", "-Wl,-Bsymbolic"
        library = ctypes.CDLL(compiled(source, "launchers.so", *flags), ctypes.RTLD_GLOBAL)
        library.call.restype = ctypes.c_char_p
        yield cases, library


def in_cpp(library, which, tensors, sizes):
    launches = []
    note = ctypes.CFUNCTYPE(None, ctypes.POINTER(Number), ctypes.c_long)(
        lambda numbers, count: launches.append([each.whole or each.real for each in numbers[:count]])
    )
    ctypes.c_void_p.in_dll(library, "note").value = ctypes.cast(note, ctypes.c_void_p).value
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    handles = [get_pointer(each, None) for each in torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(tensors)]
    problem = library.call(which, (ctypes.c_void_p * len(handles))(*handles), (ctypes.c_int64 * len(sizes))(*sizes))
    return problem or launches


class Scratch(TorchDispatchMode):
    """The memory that a launcher allocates, which may lie anywhere."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        result = op(*args, **kwargs or {})
        if "empty" in op.name():
            self.storages.append(result.untyped_storage())
        return result

    def holds(self, number):
        return any(0 <= number - each.data_ptr() < each.nbytes() for each in self.storages)


def in_python(make_launcher, arguments):
    """The numbers that each launch must have."""
    launches = []

    def note(kernel, *numbers):
        assert len(tree_leaves(numbers)) == len(tree_leaves(cache.instance_of(*kernel[:2]).example_arguments()))
        launches.append([expected_for(each) for each in tree_leaves(numbers)[:-1]])

    def expected_for(number):
        return mock.ANY if scratch.holds(number) else pytest.approx(number, rel=0, abs=0, nan_ok=True)

    with loading_by(lambda kernel: partial(note, kernel)), Scratch() as scratch:
        make_launcher()(*arguments)
    return launches


@pytest.mark.parametrize("name", CASES)
def test_every_launch_has_the_same_arguments_and_cublas_gives_the_same_bits(name, built):
    cases, library = built
    case, has_launched = cases[name], False
    for number, arguments in enumerate(case.calls):
        tensors, sizes = case.arguments(number)
        expected = in_python(case.make_launcher, arguments)
        product = arguments[1][0].clone() if "cuBLAS" in name else None
        for output in arguments[1] if product is not None else ():
            output.zero_()
        assert in_cpp(library, list(cases).index(name), tensors, sizes) == expected
        assert product is None or (torch.equal(arguments[1][0], product) and product.count_nonzero())
        has_launched |= bool(expected) or product is not None
    assert has_launched


def test_a_misaligned_tensor_gets_an_error_that_says_so(built):
    cases, library = built
    (x, *others), sizes = cases["quantized rows"].arguments(1)
    shifted = rand(x.numel() + 1)[1:].view(x.shape)
    assert b"less aligned than it was" in in_cpp(library, 0, [shifted, *others], sizes)


def test_rows_that_no_route_takes_get_an_error(built):
    cases, library = built
    tensors, _ = cases["no library"].arguments(1)
    assert b"only with fewer than" in in_cpp(library, list(cases).index("no library"), tensors, [17])
