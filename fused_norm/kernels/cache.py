"""Compiles a kernel once for each machine: object files on disk, loaded functions in memory."""

import contextlib
import fcntl
import functools
import hashlib
import importlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fused_norm.context_variables import bound
from fused_norm.kernels.chips import Chip, being_built_for

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_SOURCES = Path(__file__).parent, Path(__file__).parents[1] / "program"
_SYMBOL = "fused_norm_kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass
class Counters:
    compiled: int = 0
    loaded: int = 0
    seconds: float = 0.0  # importing the DSL, compiling and loading


counters = Counters()


def cache_dir() -> Path:
    if chosen := os.environ.get("FUSED_NORM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "fused_norm")


@functools.cache
def source_digest(folder: Path) -> str:
    sources = (path for path in sorted(folder.rglob("*")) if path.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


@functools.cache
def toolchain() -> str:
    """The versions that object files depend on. Raises where the DSL is missing or broken."""
    with _timed():
        import cutlass
        import cutlass.cute
        import tvm_ffi

    return f"cutlass {cutlass.__version__} (CUDA {cutlass.CUDA_VERSION}), tvm-ffi {tvm_ffi.__version__}"


def path_of(kernel_class: str, parameters: tuple[Any, ...], chip: Chip) -> Path:
    """The parameters' `repr` is part of the key, so it must tell different kernels apart."""
    key = repr((kernel_class, parameters, chip, toolchain(), os.uname().machine, *map(source_digest, _SOURCES)))
    return cache_dir() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.o"


@functools.cache
def load_kernel(kernel_class: str, parameters: tuple[Any, ...], chip: Chip) -> Callable[..., None]:
    """The tvm-ffi function of `kernel_class(*parameters)`, named as "module.Class" within this package."""

    def build(destination: Path) -> None:
        log.info("compiling %s%s for %s", kernel_class, parameters, chip.arch)
        compiled(instance_of(kernel_class, parameters), chip, "--enable-tvm-ffi").export_to_c(str(destination), _SYMBOL)

    return kept(path_of(kernel_class, parameters, chip), build, _load)


def kept(path: Path, build: Callable[[Path], None], read: Callable[[Path], Result]) -> Result:
    """Of a file in the cache. If that lacks it, it is built first, in a folder of its own."""
    with _timed():
        if is_intact(path):
            return read(path)
        with lock(path), tempfile.TemporaryDirectory() as scratch:
            if is_intact(path):  # another process compiled it while this one waited
                return read(path)
            build(built := Path(scratch, path.name))
            counters.compiled += 1
            publish((code := built.read_bytes()) + _checksum(code, path), path)
            return read(built)


def instance_of(kernel_class: str, parameters: tuple[Any, ...]) -> Any:
    module, name = kernel_class.rsplit(".", 1)
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)(*parameters)


def compiled(kernel: Any, chip: Chip, options: str = "") -> Any:
    import cutlass.cute as cute

    with bound(being_built_for, chip):
        return cute.compile(kernel, *kernel.example_arguments(), options=f"--gpu-arch {chip.arch} {options}")


def _load(path: Path) -> Callable[..., None]:
    import cutlass.cute as cute

    function = cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]
    counters.loaded += 1
    return function


def _checksum(code: bytes, path: Path) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def is_intact(path: Path) -> bool:
    """The loader crashes on a damaged object file, so each ends in a checksum, which the loader ignores."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == _checksum(content[:-_CHECKSUM_BYTES], path)


def publish(content: bytes, path: Path) -> None:
    """Atomically."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            staged = Path(staging, path.name)
            staged.write_bytes(content)
            staged.replace(path)
    except OSError as error:
        log.warning("the next process will have to make %s again (%s): set FUSED_NORM_CACHE_DIR", path.name, error)


@contextlib.contextmanager
def lock(path: Path) -> Iterator[None]:
    """Spares processes that start together from making the same file. Publishing is safe without it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _timed() -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        counters.seconds += time.perf_counter() - start
