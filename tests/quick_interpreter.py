"""Makes Triton's interpreter several times as fast, with the same results bit for bit.

Nearly all its time goes on Python that does the same for every program and every step of a loop:
checking and promoting operands' types, and patching `triton.language`. Here that is done once, and
the arithmetic and the memory accesses stay Triton's own. `STOCK_INTERPRETER=1` turns it all off.
"""

import copy
import dataclasses
import functools
import operator
import types
import warnings

import triton.language as tl
from triton.runtime import interpreter

# As in Triton 3.6 to 3.9. One that lacks any of them is left as it is.
PRIVATE_NAMES = (
    "InterpretedFunction.rewrite",
    "TensorHandle",
    "_LangPatchScope",
    "_get_np_dtype",
    "_patch_lang",
    "interpreter_builder.create_masked_load",
    "interpreter_builder.create_masked_store",
    "interpreter_builder.options.sanitize_overflow",
    "interpreter_semantic",
    "tl.core.is_builtin",
)


class Slot:
    """Stands for a value that is known only when a recording is played."""

    def __init__(self, index):
        self.index = index


class Recording:
    """The calls that a builtin makes to the interpreter's builder, for operands of given types.

    It poses as that builder. A builtin that looks at its operands' values raises, for want of any.
    """

    def __init__(self, builtin, args, kwargs):
        self._values, self._steps = [], []
        args = [self._posed(arg) for arg in args]
        kwargs = {name: self._posed(arg) for name, arg in kwargs.items()}
        operands = len(self._values)
        result = builtin(*args, **kwargs, _semantic=type(interpreter.interpreter_semantic)(self))
        if type(result) is not tl.tensor:
            raise TypeError("only a single tensor can be played back")
        self._result, self._fields = self._place(result.handle), vars(result)
        del self._values[:operands]

    def __getattr__(self, name):
        member = getattr(interpreter.interpreter_builder, name)
        return functools.partial(self._note, member, name) if callable(member) else member

    def _posed(self, value):
        if type(value) is not tl.tensor:
            return value
        value = copy.copy(value)
        value.handle = Slot(self._place(None))
        return value

    def _place(self, value):
        if isinstance(value, Slot):
            return value.index
        self._values.append(value)
        return len(self._values) - 1

    def _note(self, method, name, *args):
        kinds = {type(arg) for arg in args}
        if Slot not in kinds and (name.startswith("get_") or interpreter.TensorHandle in kinds):
            return method(*args)  # A type or a constant.
        places, result = [self._place(arg) for arg in args], self._place(None)
        # With a single index, itemgetter would give no sequence.
        gather = operator.itemgetter(*places if places[1:] else [slice(*places, places[0] + 1)])
        self._steps.append((result, method, gather))
        return Slot(result)

    def play(self, handles):
        values = handles + self._values
        for place, method, gather in self._steps:
            values[place] = method(*gather(values))
        result = object.__new__(tl.tensor)
        result.__dict__.update(self._fields)
        result.handle = values[self._result]
        return result


def _constant_key(value):
    """Equal only where Triton treats the values alike, which 1, 1.0 and True are not."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is slice:
        return kind, *map(_constant_key, (value.start, value.stop, value.step))
    if kind is tl.constexpr:
        return kind, _constant_key(value.value)
    if kind in (tuple, list, tl.tuple):
        return kind, *map(_constant_key, value)
    if kind in (bool, float, tl.PropagateNan) or isinstance(value, tl.dtype):
        return kind, str(value)
    raise TypeError(f"{kind} is no constant")


def recorded(builtin):
    recordings = {}
    tensor = tl.tensor

    def call(*args, _semantic=None, **kwargs):
        if _semantic is not None:  # Another builtin calls.
            return builtin(*args, **kwargs, _semantic=_semantic)
        key, handles = [*kwargs], []
        try:
            for arg in (*args, *kwargs.values()) if kwargs else args:
                if type(arg) is tensor:
                    key += tensor, arg.type.name
                    handles.append(arg.handle)
                else:
                    key.append(_constant_key(arg))
        except TypeError:
            recording = None
        else:
            key = (len(args), *key)
            if key not in recordings:
                try:
                    recordings[key] = Recording(builtin, args, kwargs)
                except Exception:  # If the kernel is at fault, the plain call says so.
                    recordings[key] = None
            recording = recordings[key]
        if recording is None:
            return builtin(*args, **kwargs, _semantic=interpreter.interpreter_semantic)
        return recording.play(handles)

    return call


def _cached_by_name(function):
    results = {}

    def cached(kind):
        if kind.name not in results:
            results[kind.name] = function(kind)
        return results[kind.name]

    return cached


def _with_boolean_mask(access, place):
    """A scalar's comparison is broadcast as integers, which Triton 3.9 then refuses as a mask."""

    def mended(*args, **kwargs):
        # A descriptor's access passes a bare array.
        if isinstance(args[place], interpreter.TensorHandle) and args[place].data.dtype != bool:
            mask = interpreter.TensorHandle(args[place].data.astype(bool), tl.int1)
            args = (*args[:place], mask, *args[place + 1 :])
        return access(*args, **kwargs)

    return mended


def _patch_language_once():
    """Triton patches it at every launch, and again at every call of a device function."""
    for owner in (tl, tl.core, tl.math, tl.tensor):
        for name, member in list(vars(owner).items()):
            if tl.core.is_builtin(member):
                setattr(owner, name, recorded(member))
    # It patches the modules that the function's globals hold, and passes over our builtins.
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    interpreter.InterpretedFunction.__call__ = lambda f, *args, **kw: f.rewrite()(*args, **kw)


def install():
    """For the rest of the process, which can then compile no kernel. See `aot` for that."""
    try:
        operator.attrgetter(*PRIVATE_NAMES)(interpreter)
    except AttributeError as error:
        warnings.warn(f"Triton's interpreter stays slow: {error}", stacklevel=1)
        return
    builder = interpreter.interpreter_builder
    # The interpreter works these checks out and then ignores them.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = _cached_by_name(interpreter._get_np_dtype)
    builder.create_masked_load = _with_boolean_mask(builder.create_masked_load, 1)
    builder.create_masked_store = _with_boolean_mask(builder.create_masked_store, 2)
    _patch_language_once()
