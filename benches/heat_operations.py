"""Times two operations of Heat on the GPU, and checks their results: ferry run -n 2 python heat_operations.py"""

import time
from collections.abc import Callable

import heat
import torch

# Heat 1.9 has this turned off for every MPI.
heat.core.communication.GPU_AWARE_MPI = True
heat.use_device("gpu")
WIDTH, REPEATS = 4096, 10
world = heat.MPI_WORLD
whole = torch.randint(-4, 5, (WIDTH, WIDTH), device="cuda", generator=torch.Generator("cuda").manual_seed(1)).float()
rows = heat.array(whole, split=0)


def measure(name: str, operation: Callable[[], heat.DNDarray], expected: torch.Tensor) -> None:
    for _ in range(2):
        torch.cuda.synchronize()
        world.Barrier()
        start = time.perf_counter()
        for _ in range(REPEATS):
            result = operation()
        torch.cuda.synchronize()
    seconds = world.allreduce(time.perf_counter() - start, heat.MPI.MAX) / REPEATS
    assert torch.equal(result.larray, expected[world.chunk(expected.shape, result.split)[2]])
    if world.rank == 0:
        print(name, f"{1e3 * seconds:.2f} ms", flush=True)


measure("matmul", lambda: rows @ rows, whole @ whole)
measure("resplit", lambda: heat.resplit(rows, 1), whole)
