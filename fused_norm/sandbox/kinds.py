"""What a type tells of how its instances can be copied."""

import array
import concurrent.futures
import functools
import io
import multiprocessing.queues
import queue
import random
import threading
from collections import OrderedDict, defaultdict, deque
from types import (
    BuiltinMethodType,
    MemberDescriptorType,
    SimpleNamespace,
)
from typing import Any

import numpy
import torch
from torch import nn

from fused_norm.sandbox.reach import is_machinery

ATOMS = frozenset({bool, bytes, complex, float, int, object, str, type(None)})
_LAYOUTS = object, dict, defaultdict, OrderedDict, list, set, deque, SimpleNamespace, threading.local
_SELF_CONTAINED = (
    array.array,
    bytearray,
    io.BytesIO,
    io.StringIO,
    numpy.random.BitGenerator,
    numpy.random.Generator,
    numpy.random.RandomState,
    random.Random,
    torch.Generator,
)
_IRREVERSIBLE = (
    concurrent.futures.Executor,
    concurrent.futures.Future,
    threading.Event,
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
    torch.cuda.CUDAGraph,
)
# These write to a file that they hold. They go by name, since their modules need not be loaded.
_WRITERS = frozenset(
    {
        "_csv.writer",
        "_pickle.Pickler",
        "csv.DictWriter",
        "mmap.mmap",
        "shelve.Shelf",
        "sqlite3.Connection",
        "sqlite3.Cursor",
        "tarfile.TarFile",
        "tempfile._TemporaryFileWrapper",
        "torch.utils.tensorboard.writer.SummaryWriter",
        "zipfile.ZipFile",
    }
)
# Of the machinery's classes, these hold the user's data. The others hold its own, or are compared by identity.
_HOLDERS = (
    "_thread",
    "argparse",
    "builtins",
    "collections",
    "contextlib",
    "functools",
    "torch.amp",
    "torch.ao",
    "torch.cuda.amp",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributions",
    "torch.nn",
    "torch.optim",
    "torch.utils.data",
    "torch.utils.hooks",
    "types",
    "unittest.mock",
    "weakref",
    "_weakrefset",
)
DICT_VIEWS: dict[type, Any] = {type(view({})): view for view in (dict.keys, dict.values, dict.items)}
_IMMUTABLE_TYPE = 1 << 8
MEMOIZED = type(functools.cache(len))


def is_irreversible(kind: type) -> bool:
    return issubclass(kind, _IRREVERSIBLE) or any(f"{it.__module__}.{it.__name__}" in _WRITERS for it in kind.__mro__)


def is_self_contained(kind: type) -> bool:
    """Whether its state is all in C, where its own way of copying reaches it."""
    return issubclass(kind, _SELF_CONTAINED) and not issubclass(kind, random.SystemRandom)


def is_the_machinerys_own(kind: type) -> bool:
    holds_users_data = kind.__module__.startswith(_HOLDERS) or issubclass(kind, nn.Module)
    return is_machinery(kind.__module__) and not holds_users_data


def layout(kind: type) -> Any:
    """The built-in type whose memory its instances have, if that is one that can be made empty and filled."""
    base = next(filter(is_written_in_c, kind.__mro__))
    return base if base in _LAYOUTS else None


def is_written_in_c(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or isinstance(vars(kind).get("__new__"), BuiltinMethodType)


def slots(kind: type) -> list[Any]:
    members = [each for base in kind.__mro__ for each in vars(base).values() if type(each) is MemberDescriptorType]
    return [each for each in members if each.__name__ not in ("__dict__", "__weakref__")]
