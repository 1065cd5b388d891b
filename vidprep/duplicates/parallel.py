"""Spread the audit's work over cores. The results keep the order of the items."""

from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

from vidprep.errors import ResourceError

# joblib keeps its processes for later calls. They exit after this long without work.
_IDLE_TIMEOUT_SECONDS = 20


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterable[Result]:
    """For a function that holds the GIL. joblib's processes do not import the user's script."""
    if worker_count == 1:
        return map(function, items)
    from joblib import Parallel, delayed

    parallel = Parallel(worker_count, "loky", max_nbytes=None, idle_worker_timeout=_IDLE_TIMEOUT_SECONDS)
    try:
        results: list[Result] = parallel(map(delayed(function), items))
    except BrokenExecutor as error:
        raise ResourceError(
            "A process of the leak audit was killed, probably for lack of memory. Free some and run the command again."
        ) from error
    return results


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterable[Result]:
    """For a function that spends its time in NumPy calls on large arrays."""
    if worker_count == 1:
        return map(function, items)
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(worker_count, "vidprep-audit") as executor:
        return list(executor.map(function, items))
