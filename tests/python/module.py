"""ferry_mpi, on buffers of the emulator's. The argument says whether ferry should be active."""

import array
import ctypes
import sys
from types import SimpleNamespace

import ferry_mpi
from mpi4py import MPI

world = MPI.COMM_WORLD
BYTES = 1 << 20


def raises(kind, call, *arguments):
    try:
        call(*arguments)
    except kind as error:
        return str(error)
    raise AssertionError(f"{call} raised no {kind}")


def inactive():
    assert not ferry_mpi.is_active()
    for call, *arguments in [ferry_mpi.statistics], [ferry_mpi.on_stream, world, 0], [ferry_mpi.with_bfloat16, world]:
        assert "inactive" in raises(ferry_mpi.InactiveError, call, *arguments)


def active():
    assert ferry_mpi.is_active() and ferry_mpi.statistics()["rank"] == world.rank
    hip, out, into, stream = ctypes.CDLL("libamdhip64.so"), ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    size, other = ctypes.c_size_t(BYTES), 1 - world.rank
    assert not hip.hipMalloc(ctypes.byref(out), size) and not hip.hipMalloc(ctypes.byref(into), size)
    assert not hip.hipStreamCreate(ctypes.byref(stream))
    assert "no stream" in raises(TypeError, ferry_mpi.on_stream, world, "0")

    forms = [stream, stream.value, SimpleNamespace(ptr=stream.value), SimpleNamespace(cuda_stream=stream.value)]
    for turn, form in enumerate(forms):
        comm, received = ferry_mpi.on_stream(world, form), ctypes.create_string_buffer(BYTES)
        assert comm.Get_info()["ferry_stream"] == str(stream.value)
        assert not hip.hipMemsetAsync(out, 10 * turn + world.rank, size, stream)
        comm.Sendrecv(
            MPI.buffer.fromaddress(out.value, BYTES), other, recvbuf=MPI.buffer.fromaddress(into.value, BYTES)
        )
        assert not hip.hipMemcpyAsync(received, into, size, 2, stream) and not hip.hipStreamSynchronize(stream)
        assert received.raw == bytes([10 * turn + other]) * BYTES
    assert ferry_mpi.statistics()["ipc_bytes"] == 2 * len(forms) * BYTES

    both, one_and_a_half = ferry_mpi.with_bfloat16(comm), array.array("H", [0x3FC0] * 5)
    assert "ferry_stream" in both.Get_info()
    both.Allreduce(MPI.IN_PLACE, [one_and_a_half, MPI.UINT16_T])
    assert list(one_and_a_half) == [0x4040] * 5


{"active": active, "inactive": inactive}[sys.argv[1]]()
world.Barrier()
if world.rank == 0:
    print("ok", sys.argv[1])
