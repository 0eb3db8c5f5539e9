"""Has our AOTInductor packages refuse a misaligned input that they write to. Stock packages stay as they were.

Inductor's C++ clones a misaligned input and never copies it back, so a write to a KV cache would be lost. Under
`cpp_wrapper` alone the clone is made in Python, which does copy it back.
"""

import functools
from contextvars import ContextVar

from torch._inductor import utils
from torch._inductor.codegen.cpp_wrapper_gpu import CppWrapperGpu
from torch._inductor.virtualized import V

is_ours = ContextVar("is_our_package", default=False)

_REFUSAL = """
if (reinterpret_cast<std::uintptr_t>({name}.data_ptr()) % {alignment} != 0) {{
    throw std::runtime_error("fused-norm: input {number} is written to, and is not aligned to {alignment} bytes: "
                             "pass a tensor that is, such as a clone of it");
}}
"""


def install() -> None:
    clone_misaligned_inputs = CppWrapperGpu.codegen_inputs

    @functools.wraps(clone_misaligned_inputs)
    def codegen_inputs(self: CppWrapperGpu) -> None:
        if is_ours.get() and V.graph.aot_mode:
            splice = getattr(self.prefix, "splice_aot", self.prefix.splice)  # from 2.13 it may fill two wrappers
            for number in V.graph.inputs_to_check or ():
                if (name := V.graph.graph_input_names[number]) in V.graph.mutated_inputs:
                    splice(_REFUSAL.format(name=name, number=number, alignment=utils.GPU_ALIGN_BYTES))
        clone_misaligned_inputs(self)

    CppWrapperGpu.codegen_inputs = codegen_inputs  # type: ignore[method-assign]
