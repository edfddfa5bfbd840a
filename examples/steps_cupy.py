"""Time steps with no synchronise, and then as a graph: ferry run -n 2 python steps_cupy.py"""

import cupy
import ferry_mpi
from mpi4py import MPI

STEPS = 100
rank, ranks = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
stream = cupy.cuda.Stream(non_blocking=True)
comm = ferry_mpi.on_stream(MPI.COMM_WORLD, stream)


def step(value: cupy.ndarray, received: cupy.ndarray) -> None:
    comm.Sendrecv(value, dest=(rank + 1) % ranks, recvbuf=received, source=(rank - 1) % ranks)
    cupy.add(received, 1, out=value)


with stream:
    arrays = cupy.full(1 << 18, rank, dtype="float32"), cupy.empty(1 << 18, dtype="float32")
    for _ in range(STEPS):
        step(*arrays)
    stream.begin_capture()
    step(*arrays)
    graph = stream.end_capture()
    for _ in range(STEPS):
        graph.launch(stream)
    assert (arrays[0].get() == (rank - 2 * STEPS) % ranks + 2 * STEPS).all()
if rank == 0:
    print(f"{2 * STEPS} steps are right")
