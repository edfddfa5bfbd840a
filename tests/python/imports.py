"""imports.py mpi_first|runtime_first: passes a device buffer round a ring with mpi4py, whichever is loaded first."""

import ctypes
import os
import sys

BYTES = 1 << 20
COPY_INFERRED = 4
IS_CUDA = os.environ["FERRY_TEST_RUNTIME"] == "cuda"


def load_runtime():
    return ctypes.CDLL("libcudart.so.12" if IS_CUDA else "libamdhip64.so")


def call(name, *arguments):
    status = getattr(load_runtime(), ("cuda" if IS_CUDA else "hip") + name)(*arguments)
    assert status == 0, f"{name} gave {status}"


class DeviceArray:
    """Shows itself to mpi4py as CuPy's arrays do."""

    def __init__(self, data):
        self.address = ctypes.c_void_p()
        call("Malloc", ctypes.byref(self.address), ctypes.c_size_t(BYTES))
        call("Memcpy", self.address, data, ctypes.c_size_t(BYTES), COPY_INFERRED)
        call("DeviceSynchronize")
        self.__cuda_array_interface__ = {
            "data": (self.address.value, False),
            "shape": (BYTES,),
            "typestr": "|u1",
            "version": 2,
        }

    def read(self):
        data = ctypes.create_string_buffer(BYTES)
        call("Memcpy", data, self.address, ctypes.c_size_t(BYTES), COPY_INFERRED)
        return data.raw


def pattern(rank):
    return bytes((byte + rank) % 256 for byte in range(256)) * (BYTES // 256)


def main(order):
    if order == "runtime_first":
        DeviceArray(pattern(0))
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    following, previous = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    sent, received = DeviceArray(pattern(world.rank)), DeviceArray(bytes(BYTES))
    world.Sendrecv(sent, following, recvbuf=received, source=previous)
    assert received.read() == pattern(previous)
    world.Barrier()
    if world.rank == 0:
        print("ok", order)


main(sys.argv[1])
