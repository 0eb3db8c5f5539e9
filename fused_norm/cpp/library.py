"""Builds a kernel as a shared library of its own, which the kernel cache keeps."""

import platform
import subprocess
from pathlib import Path

from fused_norm import compat
from fused_norm.kernels import cache
from fused_norm.ops.building import Kernel

_HERE = Path(__file__).parent
_CONVERSIONS = {
    "Int32": "&(int32_t){{numbers[{}].whole}}",
    "Int64": "&(int64_t){{numbers[{}].whole}}",
    "Float32": "&(float){{numbers[{}].real}}",
}
# Or its host code would need the CPU that compiled it.
_ANY_HOST = {"x86_64": "--host-target 'llvm -mtriple=x86_64-unknown-linux-gnu -mcpu=x86-64'"}


def library_of(kernel: Kernel) -> bytes:
    path = cache.path_of(*kernel).with_suffix(f".{cache.source_digest(_HERE)[:8]}.so")
    return cache.kept(path, lambda destination: _build(kernel, destination), Path.read_bytes)


def _build(kernel: Kernel, destination: Path) -> None:
    from cutlass.cute.export import aot_config

    from fused_norm.cpp.flat import Flat

    flat, folder, arch = Flat(cache.instance_of(*kernel[:2])), destination.parent, kernel.chip.arch.rstrip("a")
    compiled = cache.compiled(flat, kernel.chip, _ANY_HOST.get(platform.machine(), ""))
    (folder / "kernel.o").write_bytes(compiled.dump_to_object("kernel"))
    *numbers, _ = flat.example_arguments()
    macros = {
        "CONVERSIONS": ", ".join(_CONVERSIONS[type(each).__name__].format(at) for at, each in enumerate(numbers)),
        "COUNT": len(numbers),
        "HOST_FUNCTION": f"_mlir_kernel__mlir_ciface_{compiled.function_name}",
        "MAJOR": arch[len("sm_") : -1],
        "MINOR": arch[-1],
    }
    (exports := folder / "exports").write_text("{ global: fused_norm_launch; local: *; };")
    runtime = Path(aot_config.get_libdir(), "libcuda_dialect_runtime_static.a")
    command: list[str | Path] = [compat.cpp_compiler(), "-shared", "-fPIC", "-O2", "-s", "-pthread", "-o", destination]
    command += [f"-D{name}={value}" for name, value in macros.items()]
    command += ["-xc", _HERE / "entry.c", "-xnone", folder / "kernel.o", runtime]
    command += [f"-Wl,--version-script={exports},--gc-sections,--as-needed"]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise RuntimeError(done.stderr)
