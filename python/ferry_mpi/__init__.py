"""What ferry adds to mpi4py: communicators that follow a stream or reduce bfloat16, and its statistics.

Plain GPU-aware MPI needs none of this, only `ferry run`.
"""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from mpi4py import MPI

__all__ = ["InactiveError", "is_active", "on_stream", "statistics", "with_bfloat16"]

Comm = TypeVar("Comm", bound="MPI.Comm")


class InactiveError(RuntimeError):
    """This process's MPI runs without ferry."""


class _CupyStream(Protocol):
    @property
    def ptr(self) -> int: ...


class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


def is_active() -> bool:
    """Whether MPI runs, with ferry as its accelerator. Like any use of mpi4py, it may start MPI."""
    from mpi4py import MPI  # noqa: F401

    ask = getattr(ctypes.CDLL(None), "ferry_is_active", None)
    return ask is not None and bool(ask())


def on_stream(comm: Comm, stream: _CupyStream | _TorchStream | ctypes.c_void_p | int) -> Comm:
    """A duplicate whose calls on device buffers are ordered on a stream, with no synchronise. All ranks call this."""
    handle = (stream.value or 0) if isinstance(stream, ctypes.c_void_p) else stream
    number = getattr(handle, "cuda_stream", getattr(handle, "ptr", handle))
    if not isinstance(number, int):
        raise TypeError(f"{stream!r} is no stream. Give one of CuPy's or PyTorch's, or a handle as an integer")
    return _duplicate(comm, "ferry_stream", str(number))


def with_bfloat16(comm: Comm) -> Comm:
    """A duplicate that reduces bfloat16 tensors, and takes arrays of uint16 for such too. All ranks call this."""
    return _duplicate(comm, "ferry_bfloat16", "true")


def statistics() -> dict[str, int]:
    """This rank's counters. They count from the first call on, or from the start with accelerator_ferry_stats=1."""
    _require_ferry()
    line = ctypes.CDLL(None).ferry_statistics
    line.restype = ctypes.c_char_p
    return {key: int(value) for key, value in (pair.split("=") for pair in line().decode().split())}


def _require_ferry() -> None:
    if not is_active():
        raise InactiveError("ferry is inactive in this process. Start the job with `ferry run`, on Open MPI 5 or 6")


def _duplicate(comm: Comm, key: str, value: str) -> Comm:
    _require_ferry()
    info = comm.Get_info()
    info[key] = value
    duplicate: Comm = comm.Dup(info)
    info.Free()
    kept = duplicate.Get_info()
    has_key = key in kept
    kept.Free()
    if not has_key:
        duplicate.Free()
        raise RuntimeError(f"ferry has dropped {key}. Run the job with --mca accelerator_ferry_verbose 1 to see why")
    return duplicate
