"""Helpers for iterating: padded lengths, and prefetching on threads."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def next_power_of_two(count: int) -> int:
    """Round up to a power of two. Padding to such lengths keeps the number of shapes small."""
    return 2 ** max(count - 1, 0).bit_length()


def submitted[Result](pool: ThreadPoolExecutor, job: Callable[[], Result]) -> Callable[[], Result]:
    """Start a job in a pool, and return a function that waits for its result.

    Pools refuse work once the main thread has ended. That function then does the job itself.
    """
    try:
        return pool.submit(job).result
    except RuntimeError:
        return job


def ahead[T, Result](
    function: Callable[[T], Result], items: Iterable[T], depth: int, threads: int
) -> Iterator[Result]:
    """Like map, but threads work up to `depth` items ahead of the reader."""
    pending: deque[Callable[[], Result]] = deque()
    with ThreadPoolExecutor(min(depth, threads)) as pool:
        for item in items:
            pending.append(submitted(pool, functools.partial(function, item)))
            if len(pending) > depth:
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()
