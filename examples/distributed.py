"""Train one model across processes under the drop-in, with DDP, FSDP2 and tensor parallelism in turn.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

Each result is compared with the same step in one process. With no GPU for each process it runs on the CPU
over gloo, where a scheme must be named for the drop-in to do anything.
"""

import os
import sys
from copy import deepcopy

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dotwise

WAYS = ("DDP", "FSDP2", "tensor parallel")


def gradients(model: nn.Module, x: Tensor) -> list[Tensor]:
    model(x).square().mean().backward()
    grads = [each.grad for each in model.parameters() if each.grad is not None]
    return [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]


def shared_gradients(way: str, model: nn.Module, x: Tensor, mesh: DeviceMesh) -> list[Tensor]:
    """Of a copy of the model, with the work shared out in that way."""
    model, own_rows = deepcopy(model), x.chunk(mesh.size())[mesh.get_rank()]
    if way == "DDP":
        return gradients(nn.parallel.DistributedDataParallel(model), own_rows)
    if way == "FSDP2":
        return gradients(fully_shard(model, mesh=mesh), own_rows)
    return gradients(parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}), x)


def leave() -> None:
    """End the process without Python's clean-up, during which one of gloo's threads can abort it.

    DTensor's caches keep those threads alive. See https://github.com/pytorch/pytorch/issues/190489.
    """
    distributed.barrier()
    distributed.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)


def main() -> None:
    processes = int(os.environ["WORLD_SIZE"])
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    distributed.init_process_group("nccl" if on_gpus else "gloo")
    mesh = init_device_mesh(device.type, (processes,))

    dotwise.enable(None if on_gpus else "fp16x3")

    torch.manual_seed(0)
    width = 2048 if on_gpus else 64
    model = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)).to(device)
    x = torch.randn(processes * width, width).to(device)
    alone = torch.cat([grad.flatten() for grad in gradients(deepcopy(model), x)])
    for way in WAYS:
        shared = torch.cat([grad.flatten() for grad in shared_gradients(way, model, x, mesh)])
        if distributed.get_rank() == 0:
            print(
                f"{way}: gradients differ from one process's by {(shared - alone).norm() / alone.norm():.1e}"
            )
    leave()


if __name__ == "__main__":
    main()
