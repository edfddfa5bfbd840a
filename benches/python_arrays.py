"""Times an exchange and an allreduce of 16 MiB from CuPy and from JAX: ferry run -n 2 python python_arrays.py"""

import os
import time

import cupy
from mpi4py import MPI

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.1")
import jax  # noqa: E402

COUNT, REPEATS = 4 << 20, 100
world = MPI.COMM_WORLD
other = 1 - world.rank
kept = [jax.numpy.full(COUNT, world.rank + 1.0 + turn, "float32").block_until_ready() for turn in range(2)]
sources = {
    "cupy": [cupy.array(cupy.from_dlpack(array)) for array in kept],
    "jax": [cupy.from_dlpack(array) for array in kept],
}

for name, (out, into) in sources.items():
    for call, expected in ("exchange", other + 1), ("allreduce", 3):
        for _ in range(2):
            cupy.cuda.Device().synchronize()
            world.Barrier()
            start = time.perf_counter()
            for _ in range(REPEATS):
                world.Allreduce(out, into) if call == "allreduce" else world.Sendrecv(out, other, recvbuf=into)
        seconds = world.allreduce(time.perf_counter() - start, MPI.MAX) / REPEATS
        assert (into == expected).all()
        if world.rank == 0:
            print(name, call, f"{1e6 * seconds:.0f} us", flush=True)
