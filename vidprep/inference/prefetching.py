"""Run the stages of prediction in separate threads. Their libraries release the GIL, so the stages overlap."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor


def prefetch_items[Item](items: Generator[Item], item_count: int) -> Generator[Item]:
    """Run a generator in another thread, up to `item_count` items ahead. None of its items may be None."""

    def read_item() -> Item | None:
        return next(items, None)

    executor = ThreadPoolExecutor(1, "vidprep-decode")
    try:
        futures = deque(executor.submit(read_item) for _ in range(item_count))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(read_item))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)
        items.close()
