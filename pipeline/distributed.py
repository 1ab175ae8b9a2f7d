"""Train in several processes, when torchrun started them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


def get_rank() -> int:
    """Return this process's index. Process 0 reports, saves and calibrates."""
    return int(os.environ.get("RANK", "0")) if get_world_size() > 1 else 0


def get_world_size() -> int:
    """Return the number of processes."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def select_local_gpu() -> None:
    """Make "cuda" mean the GPU that torchrun assigned to this process."""
    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Connect to the other processes for the duration, if there are any."""
    if get_world_size() > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
