"""Select a device and a precision, and distribute work over the CPU's cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

import torch

from pipeline.errors import InputError

CPU = torch.device("cpu")
LARGE_BLOCK_BYTES = 30 * 2**20


def select_device(name: str | None = None) -> torch.device:
    """Return the named device, or else CUDA if it is available, or else the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"--device {name}: no such device here") from None


def has_bfloat16(device: torch.device) -> bool:
    """Return whether device has native bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    flags = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(flags.get("avx512_bf16") or flags.get("amx_bf16"))


def use_precision(device: torch.device, mixed: bool) -> AbstractContextManager[object]:
    """Return a context that computes in bfloat16, if mixed is set and device supports it."""
    return torch.autocast(device.type, torch.bfloat16, enabled=mixed and has_bfloat16(device))


@contextmanager
def disable_tf32(device: torch.device) -> Iterator[None]:
    """Compute in full float32. By default cuDNN rounds to TF32, and so differs from a CPU."""
    if device.type == "cuda":
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield
    else:
        yield


def map_parallel[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], device: torch.device = CPU
) -> Iterator[Result]:
    """Yield function(job) in order. For small jobs, one per core beats all cores on each."""
    if device.type != "cpu":  # one batch fills a GPU, and several could exhaust its memory
        yield from map(function, jobs)
        return
    # Freeing a large block raises glibc's thresholds (see mallopt), so that it reuses the memory
    # of one job for the next, and does not return it to the kernel and fault it in again.
    torch.empty(LARGE_BLOCK_BYTES, dtype=torch.uint8)
    thread_count = torch.get_num_threads()
    pending: deque[Future[Result]] = deque()
    torch.set_num_threads(1)
    executor = ThreadPoolExecutor(thread_count)
    try:
        for job in jobs:
            pending.append(executor.submit(function, job))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        torch.set_num_threads(thread_count)
