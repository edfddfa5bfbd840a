"""Passes a CuPy array round a ring of ranks, then sums it over them: ferry run -n 2 python ring_cupy.py"""

import cupy
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, ranks = world.rank, world.size
cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()

out = cupy.full(1 << 18, rank + 1, dtype="float32")
received = cupy.empty_like(out)
# MPI knows nothing of streams: an array must be ready before the call.
cupy.cuda.get_current_stream().synchronize()

world.Sendrecv(out, dest=(rank + 1) % ranks, recvbuf=received, source=(rank - 1) % ranks)
assert (received.get() == (rank - 1) % ranks + 1).all()
world.Allreduce(MPI.IN_PLACE, received)
total = received.get()
assert (total == ranks * (ranks + 1) // 2).all()
if rank == 0:
    print(f"the sum over {ranks} ranks is {total[0]:g}")
