"""Times a data-parallel PyTorch step: four layers of 2048², and one allreduce for each gradient.

To try another allocator: PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True ferry run -n 2 python training_step.py
"""

import time
from collections.abc import Callable

import torch
from mpi4py import MPI

WIDTH, LAYERS, BATCH, STEPS = 2048, 4, 256, 20
world = MPI.COMM_WORLD
torch.cuda.set_device(world.rank % torch.cuda.device_count())
stream = torch.cuda.Stream()


def random(rows: int, seed: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(rows, WIDTH, device="cuda", generator=torch.Generator("cuda").manual_seed(seed)).to(dtype)


def gradients(weights: list[torch.Tensor], batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
    for weight in weights:
        batch = torch.tanh(batch @ weight)
    return tuple(torch.autograd.grad(batch.float().square().sum() / BATCH, weights))


def seconds_of(step: Callable[[], object]) -> float:
    for _ in range(2):
        torch.cuda.synchronize()
        world.Barrier()
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    return float(world.allreduce(time.perf_counter() - start, MPI.MAX)) / STEPS


def measure(dtype: torch.dtype, form: str) -> float | None:
    keys = {"ferry_bfloat16": "true"} if dtype == torch.bfloat16 else {}
    keys |= {"ferry_stream": str(stream.cuda_stream)} if form != "synchronised" else {}
    comm = world.Dup(MPI.Info.Create(keys))
    if any(key not in comm.Get_info() for key in keys):
        return None
    weights = [(random(WIDTH, 100 + layer, dtype) / WIDTH**0.5).requires_grad_() for layer in range(LAYERS)]
    batches = [random(BATCH, rank, dtype) for rank in range(world.size)]

    def step() -> tuple[torch.Tensor, ...]:
        sums = gradients(weights, batches[world.rank])
        if form == "synchronised":
            torch.cuda.synchronize()
        for weight, gradient in zip(weights, sums, strict=True):
            comm.Allreduce(MPI.IN_PLACE, gradient)
            weight.data.sub_(gradient, alpha=1e-4)
        return sums

    def check(run: Callable[[], tuple[torch.Tensor, ...]]) -> None:
        parts = zip(*(gradients(weights, batch) for batch in batches), strict=True)
        expected = [torch.stack(layer).float().sum(0).to(dtype) for layer in parts]
        torch.testing.assert_close(list(run()), expected)

    check(step)
    timed = step
    if form == "graph":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()

        def timed() -> tuple[torch.Tensor, ...]:
            graph.replay()
            return captured

    seconds = seconds_of(timed)
    check(timed)
    comm.Free()
    return seconds


with torch.cuda.stream(stream):
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        # What cudaMallocAsync gives during a capture does not exist until the graph runs.
        for form in ("synchronised", "ordered", "graph")[: 3 if torch.cuda.get_allocator_backend() == "native" else 2]:
            seconds = measure(dtype, form)
            if world.rank == 0:
                print(dtype, form, "needs ferry" if seconds is None else f"{1e6 * seconds:.0f} us", flush=True)
