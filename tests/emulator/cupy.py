"""Takes CuPy's place. It computes with NumPy, but refuses what CuPy would, and follows CuPy where the two differ.

Fresh memory is full of NaN. `state` records launches and waits, and holds the current device and stream.
"""

import contextlib
import functools
import importlib
import inspect
import operator
import sys
import time
from types import SimpleNamespace

import numpy as np
import scipy.ndimage
import scipy.special

from emulator import flushing, solvers
from emulator.machine import program_of

_real = importlib.import_module("cupy")  # which imports without a GPU
_this = sys.modules[__name__]
__version__ = _real.__version__
state = SimpleNamespace(device=0, stream=None, backwards=False, capability="90", launches=[], waits=0, missing=())


class MemoryPointer:
    def __init__(self, allocation, ptr, device):
        self.allocation, self.ptr, self.device = allocation, ptr, device

    def __add__(self, offset):
        return MemoryPointer(self.allocation, self.ptr + offset, self.device)

    def bounds(self):
        return np.lib.array_utils.byte_bounds(self.allocation)


def _alloc(size):
    room = np.full(size + 256, 0xFF, np.uint8)
    start = -room.ctypes.data % 256
    return MemoryPointer(room[start : start + size], room.ctypes.data + start, state.device)


class ndarray:
    __array_priority__ = 100

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        dtype = np.dtype(dtype)
        assert dtype.isnative and (memptr is not None or strides is None)
        self.data = memptr or _alloc(int(np.prod(shape)) * dtype.itemsize)
        interface = {"shape": tuple(np.ravel(shape).astype(int)), "typestr": dtype.str, "version": 3}
        interface |= {"strides": strides, "data": (self.data.ptr, False)}
        self._values = np.asarray(SimpleNamespace(__array_interface__=interface, keeps=self.data))
        (low, high), (first, end) = np.lib.array_utils.byte_bounds(self._values), self.data.bounds()
        assert not self.size or first <= low < high <= end, "the array reaches outside its memory"

    shape, strides, dtype, ndim, size, nbytes = (
        property(operator.attrgetter(f"_values.{name}"))
        for name in ("shape", "strides", "dtype", "ndim", "size", "nbytes")
    )

    @property
    def device(self):
        return Device(self.data.device)

    @property
    def flags(self):
        flags = self._values.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous, fnc=flags.fnc)

    def get(self, order="C"):
        state.waits += 1
        return self._values.copy(order)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __getitem__(self, key):
        state.waits += isinstance(key, ndarray) and key.dtype == bool  # the size of the result depends on values
        parts = key if isinstance(key, tuple) else (key,)
        return _apply(operator.getitem, self, parts if any(part is ... for part in parts) else (*parts, ...))

    def __setitem__(self, key, values):
        _apply(operator.setitem, self, key, values)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(_real.ndarray, name):
            raise AttributeError(f"CuPy's arrays have no {name}")
        if not callable(getattr(np.ndarray, name)):
            return _apply(operator.attrgetter(name), self)
        state.waits += name in ("item", "tolist", "tobytes")
        return functools.partial(_apply, getattr(np.ndarray, name), self)

    def __array_ufunc__(self, function, method, *inputs, **kwargs):
        if method != "__call__" or any(_takes_over(each) for each in inputs):
            return NotImplemented
        return getattr(_this, function.__name__)(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if any(not issubclass(each, ndarray) for each in types):
            return NotImplemented
        return getattr(_this, function.__name__)(*args, **kwargs)


def _takes_over(value):
    return not isinstance(value, ndarray | np.ndarray) and hasattr(value, "__array_ufunc__")


for _name, _method in vars(np.lib.mixins.NDArrayOperatorsMixin).items():
    if inspect.isfunction(_method):
        setattr(ndarray, _name, _method)
ndarray.__hash__ = None


def _apply(function, *args, **kwargs):
    given = []

    def on_host(value):
        if isinstance(value, np.ndarray):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        if isinstance(value, ndarray):
            given.append(value)
        return type(value)(map(on_host, value)) if type(value) in (list, tuple) else getattr(value, "_values", value)

    def on_device(value):
        if not isinstance(value, np.ndarray | np.generic):
            return type(value)(map(on_device, value)) if type(value) in (list, tuple) else value
        for array in given:
            (low, high), address = array.data.bounds(), np.asarray(value).ctypes.data
            if value is array._values:
                return array
            if isinstance(value, np.ndarray) and value.base is not None and low <= address < high:
                return ndarray(value.shape, value.dtype, array.data + (address - array.data.ptr), value.strides)
        _check_devices(given)
        return _uploaded(value)

    if {"initial", "where"} & set(kwargs):
        raise TypeError("CuPy takes no such keyword")
    with np.errstate(all="ignore"):
        result = flushing.call(function, *on_host(args), **{name: on_host(value) for name, value in kwargs.items()})
    if result is None:
        _check_devices(given)
    return on_device(result)


def _check_devices(arrays):
    if any(array.data.device != state.device for array in arrays):
        raise ValueError("The device where the array resides is different from the current device")


def _uploaded(values):
    values = np.array(values, order="K")
    array = ndarray(values.shape, values.dtype, _alloc(values.nbytes), values.strides)
    array._values[...] = values
    return array


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    theirs, ours = getattr(_real, name), getattr(np, name)

    def function(*args, **kwargs):
        if inspect.isfunction(theirs):
            inspect.signature(theirs).bind(*args, **kwargs)
        return _apply(ours, *args, **kwargs)

    return function


def _solver(theirs, ours):
    def function(*args, **options):
        _load("cublas" if ours is solvers.solve_triangular else "cusolver")
        inspect.signature(theirs).bind(*args, **options)
        assert len({each.shape[:-2] for each in args if isinstance(each, ndarray)}) == 1, "CuPy does not broadcast here"
        return _apply(lambda *given: _plain(ours(*given, **options)), *args)

    return function


def _plain(result):
    return tuple(result) if isinstance(result, tuple) else result


def add(*args, **kwargs):
    return _apply(np.add, *args, **kwargs)


def _atomic(function, dtypes):
    def at(array, *args):
        if array.dtype.name not in dtypes:
            raise TypeError(f"cupy.{function.__name__}.at only supports {', '.join(dtypes)} as data type")
        return _apply(function.at, array, *args)

    return at


_ATOMIC = ("int32", "int64", "float32", "float64", "uint32", "uint64")
add.at = _atomic(np.add, (*_ATOMIC, "float16"))


def _order(x, axis):
    """One line of float32 or float64 goes to a radix sort, which puts a NaN whose sign is set first."""
    if x.ndim == 1 and x.dtype.char in "fd":
        return np.lexsort((x, ~(np.isnan(x) & np.signbit(x))))
    return np.argsort(x, axis, kind="stable")


def argsort(a, axis=-1, kind=None):
    assert kind in (None, "stable")
    return _apply(_order, a.ravel() if axis is None else a, -1 if axis is None else axis)


def sort(a, axis=-1, kind=None):
    assert kind in (None, "stable")
    return _apply(lambda x: np.take_along_axis(x, _order(x, axis), axis), a)


ndarray.argsort = argsort


def matmul(a, b, out=None, dtype=None):
    """`dtype` casts the result, and not the inputs. cuBLAS sums float16 in float32."""

    def product(a, b):
        own = np.result_type(a, b)
        return np.matmul(a, b, dtype=np.float32 if own == np.float16 else own).astype(own).astype(dtype or own)

    _load("cublas")
    if out is None:
        return _apply(product, a, b)
    out[...] = _apply(product, a, b)
    return out


def pad(*args, **kwargs):
    return _cupys_own_pad()(*args, **kwargs)


@functools.cache
def _cupys_own_pad():
    """Its Python source, from the installed package, on this module's arrays."""
    names = {}
    exec(inspect.getsource(_real._padding.pad), names)
    names["cupy"] = _this
    return names["pad"]


def _sliding_window_view(*args):
    state.waits += 1  # CuPy checks the window's shape on the device
    return _apply(np.lib.stride_tricks.sliding_window_view, *args)


def empty(shape, dtype=float, order="C"):
    like = np.empty(shape, dtype, order)
    return ndarray(like.shape, like.dtype, _alloc(like.nbytes), like.strides if like.size else None)


def empty_like(array, *args, **kwargs):
    like = np.empty_like(array._values, *args, **kwargs)
    return ndarray(like.shape, like.dtype, _alloc(like.nbytes), like.strides)


def asarray(values):
    return values if isinstance(values, ndarray) else _uploaded(values)


def from_dlpack(other):
    return other.array


class Device(contextlib.AbstractContextManager):
    def __init__(self, number):
        self.id, self.compute_capability = number, state.capability

    def __enter__(self):
        self._before, state.device = state.device, self.id

    def __exit__(self, *_):
        state.device = self._before


class Stream(contextlib.AbstractContextManager):
    def __init__(self, non_blocking=False):
        pass

    def __enter__(self):
        self._before, state.stream = state.stream, self
        return self

    def __exit__(self, *_):
        state.stream = self._before

    def synchronize(self):
        state.waits += 1


class Event:
    def record(self):
        self.milliseconds = 1e3 * time.perf_counter()

    def synchronize(self):
        state.waits += 1


class Module:
    """It takes PTX in place of machine code."""

    def load(self, ptx):
        self._ptx, self._device = ptx.decode(), state.device

    def get_function(self, symbol):
        assert f".entry {symbol}(" in self._ptx
        return functools.partial(self._launch, symbol, program_of(self._ptx))

    def _launch(self, symbol, program, grid, block, arguments):
        arrays = [each for each in arguments if isinstance(each, ndarray)]
        assert self._device == state.device and all(isinstance(each, ndarray) or each.size == 1 for each in arguments)
        _check_devices(arrays)
        state.launches.append(SimpleNamespace(symbol=symbol, blocks=grid[0], device=state.device, stream=state.stream))
        packed = [(np.uint64(each.data.ptr) if isinstance(each, ndarray) else each).tobytes() for each in arguments]
        filled = [array for array in arrays if array.size]
        writable = [np.lib.array_utils.byte_bounds(array._values) for array in filled]
        program.run(*grid, *block, packed, [array.data.bounds() for array in filled], writable, state.backwards)


class _Cuda(SimpleNamespace):
    def __getattr__(self, name):
        if name not in ("cublas", "cusolver"):
            raise AttributeError(name)
        return _load(name)


def _load(library):
    if library in state.missing:
        raise ImportError(f"lib{library}.so: cannot open shared object file")


cuda = _Cuda(
    Device=Device,
    Event=Event,
    Module=Module,
    Stream=Stream,
    alloc=_alloc,
    get_current_stream=lambda: state.stream or Stream(),
    get_elapsed_time=lambda start, end: end.milliseconds - start.milliseconds,
    runtime=SimpleNamespace(
        getDevice=lambda: state.device, getDeviceCount=lambda: 2, getDeviceProperties=lambda _: {"name": b"Emulator"}
    ),
)
lib = SimpleNamespace(
    stride_tricks=SimpleNamespace(
        as_strided=lambda x, shape, strides: ndarray(shape, x.dtype, x.data, strides),
        sliding_window_view=_sliding_window_view,
    )
)
special = SimpleNamespace(
    **{name: functools.partial(_apply, getattr(scipy.special, name)) for name in ("erf", "expit", "ndtr", "softmax")}
)
fft = SimpleNamespace(**{name: functools.partial(_apply, getattr(np.fft, name)) for name in ("fft", "ifft")})
maximum = functools.partial(_apply, np.maximum)
maximum.at = _atomic(np.maximum, _ATOMIC)
ndimage = SimpleNamespace(correlate=functools.partial(_apply, scipy.ndimage.correlate))
linalg = SimpleNamespace(
    **{
        name: _solver(getattr(_real.linalg, name), getattr(solvers, name, getattr(np.linalg, name)))
        for name in ("cholesky", "inv", "solve", "slogdet", "qr", "svd", "eigh", "eigvalsh")
    }
)
# CuPy's own cannot be imported without cuBLAS.
scipy_linalg = SimpleNamespace(solve_triangular=_solver(solvers.solve_triangular, solvers.solve_triangular))
