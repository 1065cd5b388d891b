"""A thread pool that Ctrl-C does not wait for. Python joins the threads of `concurrent.futures` before it exits."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], thread_count: int) -> Iterator[tuple[T, R]]:
    """Each item with its result, in order. At most `thread_count` items are started and not yet yielded."""
    pending: deque[tuple[T, AsyncResult[R]]] = deque()
    with ThreadPool(thread_count) as pool:
        for item in items:
            pending.append((item, pool.apply_async(function, (item,))))
            if len(pending) == thread_count:
                oldest_item, job = pending.popleft()
                yield oldest_item, job.get()
        for item, job in pending:
            yield item, job.get()
