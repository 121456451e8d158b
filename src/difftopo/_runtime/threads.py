"""Spread a batch over threads, and let Ctrl-C stop compiled code."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic

from difftopo._runtime.jit import Array

Result = TypeVar("Result")

_WORTH_SHARING = 1e-3  # seconds; a pool takes about a third of this to start and join
_WORTH_INTERRUPTING = 0.02
_CHUNKS_PER_THREAD = 4  # items differ in cost, so an early finisher should find more to do


@intrinsic
def stopped(typing_context: Any, stop: Any) -> Any:
    """In a kernel: has the caller been interrupted? Atomic, so it is never hoisted from a loop."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(stop)(context, builder, arguments[0]).data
        flag = builder.load_atomic(data, "monotonic", 1)
        return builder.icmp_unsigned("!=", flag, flag.type(0))

    return types.boolean(stop), generate


def map_chunks(
    job: Callable[[int, int, Array], Result], count: int, *, seconds: float
) -> list[Result]:
    """Call `job(start, end, stop)` on consecutive ranges that cover `range(count)`.

    `seconds` is a rough, pessimistic estimate of the whole work. Short work runs inline. The rest
    runs on `torch.get_num_threads()` threads while the caller waits, which lets Python see Ctrl-C.
    `stop` is then raised: a kernel polls it with `stopped(stop)` and returns early with anything,
    since its result is thrown away.

    The pool lives for one call, because a global one would hang in a forked DataLoader worker.
    """
    stop = np.zeros(1, np.uint8)
    threads = max(1, min(torch.get_num_threads(), count))
    if seconds < (_WORTH_SHARING if threads > 1 else _WORTH_INTERRUPTING):
        return [job(0, count, stop)]

    chunks = 1 if threads == 1 else min(count, threads * _CHUNKS_PER_THREAD)
    cuts = [count * chunk // chunks for chunk in range(chunks + 1)]
    pool = ThreadPoolExecutor(threads, thread_name_prefix="difftopo")
    try:
        futures = [pool.submit(job, start, end, stop) for start, end in pairwise(cuts)]
        return [future.result() for future in futures]
    finally:
        stop[0] = 1
        # Do not wait: a worker that is still compiling cannot see the flag.
        pool.shutdown(wait=False, cancel_futures=True)
