"""A stand-in for each object that the user's code can reach.

Unlike `copy.deepcopy`, this follows functions into their closures and globals, runs none of the objects' own code, and
has an answer for whatever cannot be copied.
"""

import contextlib
import contextvars
import copy
import enum
import functools
import gc
import operator
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, cast

import numpy
import torch
from torch import Tensor, nn

from fused_norm.compat import dry_run as dry_run_compat
from fused_norm.sandbox import kinds
from fused_norm.sandbox.fields import Fields
from fused_norm.sandbox.out_of_bounds import OutOfBounds, for_stream
from fused_norm.sandbox.reach import Reach, is_machinery, is_published

_LARGEST_ARRAY_COPIED = 2**26  # bytes


class StandIns:
    """Sets context variables, so it belongs in a context of its own."""

    def __init__(self) -> None:
        self._reach = Reach(self._of)
        self.bindings = self._reach.bindings
        self.fake_mode = dry_run_compat.new_fake_mode()
        self._made: dict[int, tuple[Any, Any]] = {}  # holds each original, or its id could be reused
        # Objects are made empty and filled later, which allows for cycles and for any depth.
        self._unfilled: deque[Callable[[], object]] = deque()
        self._reach.add_pytorchs_globals()

    def of(self, original: Any) -> Any:
        """Also adds to `bindings` the variables that its code can reach."""
        stand_in = self._of(original)
        self._settle()
        return stand_in

    @contextlib.contextmanager
    def catching_up_with_import(self, module_name: str) -> Iterator[None]:
        """A module that registers itself assigns variables, or adds to a dict, a list or a set."""
        growing = [(it, len(it)) for it in self.originals() if type(it) in (dict, defaultdict, OrderedDict, list, set)]
        yield
        for original, length in growing:
            if len(original) > length:
                twin, gained = self._of(original), list(original)[length:]
                if isinstance(original, dict):
                    twin.update({self._of(key): self._of(original[key]) for key in gained})
                elif isinstance(original, list):
                    twin.extend(map(self._of, gained))
                else:
                    twin.update(map(self._of, original))
        self.bindings.follow_assignments()
        self._reach.add_imported(module_name)
        self._settle()

    def originals(self) -> list[Any]:
        return [original for original, stand_in in self._made.values() if stand_in is not original]

    def _settle(self) -> None:
        while self._unfilled:
            self._fill()
            self._reach.add_what_is_named()

    def _fill(self) -> None:
        while self._unfilled:
            self._unfilled.popleft()()

    def _of(self, original: Any) -> Any:
        if type(original) in kinds.ATOMS:
            return original
        if id(original) not in self._made:
            stand_in = self._make(original)
            self._made.setdefault(id(original), (original, stand_in))
            self._made.setdefault(id(stand_in), (stand_in, stand_in))
        return self._made[id(original)][1]

    def _later(self, step: Callable[..., object], *args: Any) -> None:
        self._unfilled.append(functools.partial(step, *args))

    def _make(self, original: Any) -> Any:
        kind = type(original)  # `isinstance` would believe a proxy
        if issubclass(kind, type):
            self._later(self._reach.add_class, original)
            return original
        if issubclass(kind, ModuleType):
            self._later(self._reach.add_module, original)
            return original
        if issubclass(kind, enum.Enum):
            return original
        if issubclass(kind, Tensor):
            return self._tensor(original)
        if kind is FunctionType:
            return self._function(original)
        if kinds.is_irreversible(kind):
            return OutOfBounds(original)
        if issubclass(kind, Iterator) and hasattr(kind, "__del__"):
            return for_stream(original)
        self._of(kind)
        return self._instance(original) if kinds.layout(kind) else self._builtin(original)

    def _tensor(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return cast(Any, type(tensor))(tensor.requires_grad, tensor.device, tensor.dtype)
        fake = dry_run_compat.fake_like(tensor, self.fake_mode)
        if fake is None:  # which matters only if the code uses it, and then the mode says so
            return tensor
        self._of(type(tensor))
        for name in vars(tensor).keys() - vars(fake).keys():
            self._later(lambda name: setattr(fake, name, self._attribute(vars(tensor)[name])), name)
        return fake

    def _function(self, function: FunctionType) -> Any:
        if compiled := dry_run_compat.compile_arguments(function):
            return self._of(compiled.wrapped)
        if is_machinery(function.__module__) and (not function.__closure__ or is_published(function)):
            return function
        self._later(self._reach.add_function, function)
        if dry_run_compat.is_registered_with_dynamo(function):
            for cell in () if is_machinery(function.__module__) else function.__closure__ or ():
                self._later(self.bindings.add, Fields(cell, [vars(CellType)["cell_contents"]]))
            return function
        closure = tuple(map(self._of, function.__closure__ or ()))
        twin = FunctionType(_unseen(function.__code__), function.__globals__, function.__name__, None, closure)
        for name in "__module__", "__qualname__", "__doc__", "__annotations__":
            setattr(twin, name, getattr(function, name))
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            self._later(lambda name: setattr(twin, name, self._of(getattr(function, name))), name)
        return twin

    def _instance(self, original: Any) -> Any:
        kind, layout = type(original), kinds.layout(type(original))
        if layout is object and kinds.is_the_machinerys_own(kind):
            return original
        attributes = vars(original) if kind.__dictoffset__ else None
        is_hashed = kind.__hash__ not in (None, object.__hash__)
        is_all_attributes = layout is object and not kinds.slots(kind)
        # A copy would release the original's resources, be hashed while it is empty, or be another sentinel.
        if hasattr(kind, "__del__") or (is_all_attributes and (is_hashed or not attributes)):
            if attributes is not None:
                self._later(self.bindings.add, attributes)
            if layout is object and kinds.slots(kind):
                self._later(self.bindings.add, Fields(original, kinds.slots(kind)))
            if isinstance(original, dict):
                self._later(self.bindings.add, original)
            return original
        try:
            twin = layout.__new__(kind)
        except TypeError:  # a C type that Python cannot make
            return self._builtin(original)
        if is_hashed:
            self._made[id(original)] = original, twin
            self._fill_attributes(twin, original)
        else:
            self._later(self._fill_attributes, twin, original)
        self._later(self._fill_items, twin, original)
        if issubclass(kind, nn.parallel.DistributedDataParallel):  # its reducer holds the real parameters
            vars(twin)["forward"] = self._of(original.module).__call__
        return twin

    def _fill_attributes(self, twin: Any, original: Any) -> None:
        if type(original).__dictoffset__ or isinstance(original, threading.local):
            vars(twin).update({name: self._attribute(value) for name, value in list(vars(original).items())})
        for slot in kinds.slots(type(original)):
            with contextlib.suppress(AttributeError):  # unset, or read-only
                slot.__set__(twin, self._attribute(slot.__get__(original)))

    def _attribute(self, value: Any) -> Any:
        """An object that remembers its tensors' device follows them from the meta device to the CPU."""
        return torch.device("cpu") if type(value) is torch.device and value.type == "meta" else self._of(value)

    def _fill_items(self, twin: Any, original: Any) -> None:
        if isinstance(original, dict):
            base: Any = OrderedDict if isinstance(original, OrderedDict) else dict
            for key, value in list(base.items(original)):
                base.__setitem__(twin, self._of(key), self._of(value))
        elif isinstance(original, deque):
            deque.__init__(twin, map(self._of, list(deque.__iter__(original))), original.maxlen)
        elif isinstance(original, list | set):
            base = list if isinstance(original, list) else set
            base.__init__(twin, map(self._of, base.copy(original)))

    def _builtin(self, original: Any) -> Any:
        kind = type(original)
        if issubclass(kind, tuple | frozenset):
            return self._frozen(original)
        if kind is MappingProxyType or kind in kinds.DICT_VIEWS:
            mapping = self._of(gc.get_referents(original)[0])
            return MappingProxyType(mapping) if kind is MappingProxyType else kinds.DICT_VIEWS[kind](mapping)
        if kind is CellType:
            self._later(self._fill_cell, cell := CellType(), original)
            return cell
        if kind is MethodType:
            owner = self._of(original.__self__)
            if type(owner) is OutOfBounds:
                return functools.partial(owner.forward_call, original.__name__)
            return MethodType(self._of(original.__func__), owner)
        if kind in (BuiltinMethodType, MethodWrapperType):
            owner = self._of(original.__self__)
            return original if owner is original.__self__ else getattr(owner, original.__name__)
        if kind in (staticmethod, classmethod):
            return kind(self._of(original.__func__))
        if kind is property:
            return property(self._of(original.fget), self._of(original.fset), self._of(original.fdel))
        if kind is functools.partial:
            twin = functools.partial(self._of(original.func), *self._of(original.args))
            self._later(self._fill_items, twin.keywords, original.keywords)
            self._later(self._fill_items, vars(twin), vars(original))
            return twin
        if kind is kinds.MEMOIZED and (wrapped := self._of(original.__wrapped__)) is not original.__wrapped__:
            memoized = functools.lru_cache(**original.cache_parameters())(wrapped)
            self._later(self._fill_items, vars(memoized), vars(original))
            return memoized
        if issubclass(kind, weakref.ref) and (referent := self._of(original())) is not original():
            return weakref.WeakMethod(referent) if kind is weakref.WeakMethod else weakref.ref(referent)
        if kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError, AttributeError):
                return weakref.proxy(self._of(original.__repr__.__self__))
        if kind is contextvars.ContextVar:
            self._later(self._fill_context, original)
        if issubclass(kind, numpy.ndarray):
            array = _array(original)
            if array.dtype == object and array.flags.writeable:
                self._later(self._fill_objects, numpy.asarray(array))
            return array
        if kinds.is_self_contained(kind):
            return copy.deepcopy(original)
        if issubclass(kind, Iterator):
            return self._iterator(original)
        if kind.__dictoffset__ and not is_machinery(kind.__module__):
            self._later(self.bindings.add, vars(original))
        return original

    def _frozen(self, original: Any) -> Any:
        base: Any = tuple if isinstance(original, tuple) else frozenset
        kind, items = type(original), list(base.__iter__(original))
        twins = list(map(self._of, items))
        if all(map(operator.is_, twins, items)):
            return original
        return kind(twins) if kinds.is_written_in_c(kind) else base.__new__(kind, twins)

    def _fill_cell(self, cell: CellType, original: CellType) -> None:
        with contextlib.suppress(ValueError):  # not yet assigned
            cell.cell_contents = self._of(original.cell_contents)

    def _fill_objects(self, array: numpy.ndarray) -> None:
        for index, item in numpy.ndenumerate(array):
            array[index] = self._of(item)

    def _fill_context(self, variable: contextvars.ContextVar[Any]) -> None:
        with contextlib.suppress(LookupError):  # not yet set
            variable.set(self._of(variable.get()))

    def _iterator(self, original: Any) -> Any:
        try:
            make, *recipe = original.__reduce__()
        except TypeError:
            return OutOfBounds(original)
        arguments, *state = self._of(tuple(recipe))
        self._fill()  # an iterator keeps no position past the end of its list
        twin = make(*arguments)
        if state and state[0] is not None:
            twin.__setstate__(state[0])
        return twin


def _unseen(code: CodeType) -> CodeType:
    """Dynamo keeps what it has compiled on the code object."""
    return code.replace(co_consts=tuple(_unseen(each) if type(each) is CodeType else each for each in code.co_consts))


def _array(original: numpy.ndarray) -> numpy.ndarray:
    if original.nbytes <= _LARGEST_ARRAY_COPIED:
        return original.copy(order="K")
    view = original.view()
    view.flags.writeable = False
    return view
