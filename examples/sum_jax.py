"""Sums a JAX array over the ranks: ferry run -n 2 python sum_jax.py"""

import os

from mpi4py import MPI

# Ranks that share a GPU cannot each take most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
import jax  # noqa: E402

world = MPI.COMM_WORLD
device = jax.local_devices()[world.rank % jax.local_device_count()]


def allreduce(array: jax.Array) -> jax.Array:
    # JAX lends its arrays only for reading, so the result goes by address into one that nothing else has seen.
    total = jax.numpy.zeros_like(array).block_until_ready()
    world.Allreduce(array.block_until_ready(), [MPI.buffer.fromaddress(total.unsafe_buffer_pointer(), total.nbytes), array.dtype.char])
    return total


with jax.default_device(device):
    result = allreduce(jax.numpy.full(1 << 18, world.rank + 1.0, "float32"))
    assert (result == world.size * (world.size + 1) / 2).all()
if world.rank == 0:
    print(f"the sum on {device.platform} is right")
