"""Averages the gradients of a PyTorch model over the ranks: ferry run -n 2 python average_torch.py"""

import torch
from mpi4py import MPI

world = MPI.COMM_WORLD
device = torch.device("cuda", world.rank % torch.cuda.device_count())

weights = torch.ones(1 << 18, device=device, requires_grad=True)
(weights * (world.rank + 1)).sum().backward()
gradient = weights.grad
# MPI knows nothing of streams: a tensor must be ready before the call.
torch.cuda.synchronize(device)

world.Allreduce(MPI.IN_PLACE, gradient)
gradient /= world.size
assert torch.allclose(gradient, torch.full_like(gradient, (world.size + 1) / 2))
if world.rank == 0:
    print(f"the mean gradient over {world.size} ranks is {gradient[0].item():g}")
