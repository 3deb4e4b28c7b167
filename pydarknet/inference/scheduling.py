"""Running many images through a model, in order and in bounded memory, with no core left idle."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from pydarknet.errors import DarknetError
from pydarknet.inference.inputs import Input
from pydarknet.inference.runners import Runner
from pydarknet.runtime.cpu import threads
from pydarknet.util.iterables import ahead

type Read[T] = Callable[[T], Input | DarknetError]
type Start[Result] = Callable[[Sequence[Input], int], Callable[[], Iterable[Result]]]
"""Starts a batch, which may be padded to so many images. It returns a function that awaits it."""
OnError = Callable[[DarknetError], None]
Batch = list[Input | DarknetError]
_DEVICE_BATCH_BYTES = 512 << 20
_LANE_BATCH_BYTES = 16 << 20
"""The pixels at which a batch ends early: one for a GPU, and one of each core's."""


def each_result[Result, T](
    runner: Runner, start: Start[Result], read: Read[T], items: Iterable[T]
) -> Iterator[Result | DarknetError]:
    """Read each item and run it. An error in reading an item takes the place of its result."""
    if runner.lanes:
        return _in_lanes(runner, start, read, items)
    depth = max(4, runner.threads) if runner.overlaps else 4  # A GPU needs every core to decode.
    return _in_batches(runner, start, ahead(read, items, depth, runner.threads))


def _started[Result](
    start: Start[Result], batch: Batch, slots: int
) -> Iterator[Result | DarknetError]:
    """Start a batch now. The iterator waits for it, and gives each item's result or its error."""
    readable = [item for item in batch if isinstance(item, Input)]
    wait = start(readable, slots) if readable else list

    def results() -> Iterator[Result | DarknetError]:
        each = iter(wait())
        for item in batch:
            yield next(each) if isinstance(item, Input) else item

    return results()


def _in_lanes[Result, T](
    runner: Runner, start: Start[Result], read: Read[T], items: Iterable[T]
) -> Iterator[Result | DarknetError]:
    """Have each core read and run its own images: one at a time, or a few if they are small."""
    cores = threads.usable(runner.threads)
    lanes = min(runner.lanes, cores)
    size = min(2, runner.batch)

    def chunks() -> Iterator[Sequence[T]]:
        remaining = iter(items)
        while wave := list(itertools.islice(remaining, lanes * size)):
            yield from itertools.batched(wave, math.ceil(len(wave) / lanes))

    def run(chunk: Sequence[T]) -> tuple[list[Result | DarknetError], int]:
        results: list[Result | DarknetError] = []
        image_bytes = 0
        for batch in _batches(map(read, chunk), len(chunk), _LANE_BATCH_BYTES):
            results += _started(start, batch, len(batch))
            image_bytes = max(image_bytes, *map(_bytes_of, batch))
        return results, image_bytes

    largest = 1
    for results, image_bytes in threads.side_by_side(run, chunks(), lanes, cores):
        largest = max(largest, image_bytes)
        size = max(min(_LANE_BATCH_BYTES // largest, runner.batch), 1)
        yield from results


def _in_batches[Result](
    runner: Runner, start: Start[Result], items: Iterable[Input | DarknetError]
) -> Iterator[Result | DarknetError]:
    """Run one batch at a time. On a GPU, the next starts before this one's results are awaited."""
    pending: deque[Iterator[Result | DarknetError]] = deque()
    slots = 1
    for batch in _batches(items, runner.batch, _DEVICE_BATCH_BYTES):
        slots = max(slots, len(batch))
        pending.append(_started(start, batch, slots))
        if len(pending) > 1 or not runner.overlaps:
            yield from pending.popleft()
    yield from itertools.chain(*pending)


def _batches(items: Iterable[Input | DarknetError], size: int, most_bytes: int) -> Iterator[Batch]:
    batch: Batch = []
    for item in items:
        batch.append(item)
        if len(batch) >= size or sum(map(_bytes_of, batch)) > most_bytes:
            yield batch
            batch = []
    if batch:
        yield batch


def _bytes_of(item: Input | DarknetError) -> int:
    return item.pixels.nbytes if isinstance(item, Input) else 0


def handled[Result](
    results: Iterable[Result | DarknetError], on_error: OnError | None = None
) -> Iterator[Result]:
    """The results without the errors among them, which go to `on_error` or else are raised."""
    for result in results:
        if not isinstance(result, DarknetError):
            yield result
        elif on_error:
            on_error(result)
        else:
            raise result
