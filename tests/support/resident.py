"""NumPy arrays that keep CuPy's rule: they never mix with host arrays, or become one unasked."""

import numpy as np

from fcs.backends.cuda.array_backend import ArrayBackend


def _inner(value, strict):
    if isinstance(value, Resident):
        return value.array
    if isinstance(value, tuple | list):
        return type(value)(_inner(one, strict) for one in value)
    if strict and isinstance(value, np.ndarray):
        raise TypeError("A host array met a device array.")
    return value


def _outer(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_outer, value))
    return Resident(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _applied(function, args, kwargs, strict=True):
    named = {name: _inner(value, strict) for name, value in kwargs.items()}
    return _outer(function(*_inner(args, strict), **named))


class Resident(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, array):
        self.array = array

    def get(self, out=None):
        return np.positive(self.array, out=out) if out is not None else self.array.copy()

    def tolist(self):
        return self.array.tolist()

    def __array__(self, *args, **kwargs):
        raise TypeError("A device array was read on the host without get().")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return _applied(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function is np.asarray:
            return XP.asarray(*args, **kwargs)
        return _applied(function, args, kwargs)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.array, name)
        return (lambda *a, **k: _applied(found, a, k)) if callable(found) else _outer(found)

    def __getitem__(self, key):
        return _outer(self.array[_inner(key, strict=False)])

    def __setitem__(self, key, value):
        self.array[_inner(key, strict=False)] = _inner(value, strict=True)

    def __len__(self):
        return len(self.array)

    def __iter__(self):
        return map(_outer, self.array)

    def __bool__(self):
        return bool(self.array)

    def __format__(self, form):
        return format(self.array, form)


class _Namespace:
    def asarray(self, given, dtype=None):
        if isinstance(given, Resident):
            return Resident(np.asarray(given.array, dtype))
        return Resident(np.array(given, dtype, order="C"))

    def __getattr__(self, name):
        return lambda *args, **kwargs: _applied(getattr(np, name), args, kwargs)


XP = _Namespace()


def backend():
    return ArrayBackend(XP)
