"""Sums a JAX array over the ranks: ferry run -n 2 python sum_jax.py"""

import os

from mpi4py import MPI

# Ranks that share a GPU cannot each take most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
import jax  # noqa: E402

world = MPI.COMM_WORLD
device = jax.local_devices()[world.rank % jax.local_device_count()]


def buffer_of(array: jax.Array) -> list[object]:
    # By address: JAX lends arrays only for reading, and on a GPU it refuses mpi4py's way of asking through DLPack.
    address = array.block_until_ready().unsafe_buffer_pointer()
    return [MPI.buffer.fromaddress(address, array.nbytes), array.dtype.char]


def allreduce(array: jax.Array) -> jax.Array:
    # Nothing else has seen this array, so MPI may write to it.
    total = jax.numpy.zeros_like(array)
    world.Allreduce(buffer_of(array), buffer_of(total))
    return total


with jax.default_device(device):
    result = allreduce(jax.numpy.full(1 << 18, world.rank + 1.0, "float32"))
    assert (result == world.size * (world.size + 1) / 2).all()
if world.rank == 0:
    print(f"the sum on {device.platform} is right")
