"""Records this process's exit code, which none of Python's exit handlers can see."""

from __future__ import annotations

import ctypes
import errno


def write_at_exit(descriptor: int) -> None:
    """Have the exit code written to an open file as one byte, if the process calls `exit`.

    Python has been finalised by then, so only C may run. glibc calls a handler with the code and a
    pointer, which are just the arguments of `fputc`, and it flushes all streams afterwards.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "on_exit"):
        raise OSError(errno.ENOSYS, "this C library has no on_exit")
    libc.fdopen.restype = ctypes.c_void_p
    stream = libc.fdopen(descriptor, b"w")
    if not stream or libc.on_exit(libc.fputc, ctypes.c_void_p(stream)):
        raise OSError(errno.ENOMEM, "the C library is out of memory")
