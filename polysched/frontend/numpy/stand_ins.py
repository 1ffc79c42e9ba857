"""What a refused call would have given, where its shape and dtype are plain. Its values are never computed.

With these, the search for further obstacles also finds those that turn on a shape or a dtype.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polysched.frontend.tracing.handlers import HANDLERS
from polysched.frontend.tracing.queries import is_array, is_integer
from polysched.frontend.tracing.recorder import Recorder


def stand_in(recorder: Recorder, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An array or a number that is not initialised, or None."""

    def is_one_of(*functions: Any) -> bool:
        return any(function is each for each in functions)

    random, fft = np.random, np.fft
    if len(args) == 1 and is_array(args[0]) and kwargs.keys() <= {"axis"} and None not in kwargs.values():
        shape, dtype = args[0].shape, args[0].dtype
        if is_one_of(np.argsort):
            dtype = np.intp
        elif is_one_of(fft.fft, fft.ifft, fft.fft2, fft.ifft2, fft.fftn, fft.ifftn):
            dtype = fft.fft(np.zeros(1, dtype)).dtype
        elif not is_one_of(np.sort, fft.fftshift, fft.ifftshift, random.permutation):
            return None
    elif is_one_of(random.rand, random.randn):
        shape, dtype = tuple(args), float
    elif is_one_of(random.random, random.normal, random.uniform, random.standard_normal) and "size" in kwargs:
        shape, dtype = kwargs["size"] if isinstance(kwargs["size"], tuple) else (kwargs["size"],), float
    else:
        return None
    return HANDLERS[np.empty](recorder, shape, dtype) if shape and all(map(is_integer, shape)) else None
