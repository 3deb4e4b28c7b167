"""How many threads compute: for each of many images, and for one image on a busy machine."""

import functools
import itertools
import math
import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import psutil
import torch

from pydarknet.errors import DarknetError
from pydarknet.runtime.cpu import openmp
from pydarknet.util import machine
from pydarknet.util.iterables import submitted

_WINDOW_SECONDS = 0.04
"""The computing over which a team's size is judged, unless it is plain sooner."""
_STARVED_SHARE = 0.85
"""A caller that had its core for less of a window than this has lost it, or waited for another."""
_MOST_WINDOWS_BETWEEN_TRIALS = 60
_PRICE_OF_THREADS = 0.4
"""On a busy machine, a team's time counts times its size to this power, as it slows others too."""


def most(threads: int | None) -> int:
    """The most threads for a job: the user's limit, or else the cores that the process may use."""
    if threads is not None and not (isinstance(threads, int) and threads >= 1):
        raise DarknetError(f"threads is a whole number from 1, not {threads}.")
    cores = machine.cores()
    return min(threads or cores, cores)


def usable(most: int) -> int:
    """How many threads this caller may use now: `most`, unless torch is held to fewer."""
    return min(most, torch.get_num_threads())


def set_count(count: int) -> None:
    """Set how many threads torch's operators and our kernels use, for this caller alone."""
    if runtime := openmp.runtime():
        runtime.set_threads(count)


@contextmanager
def exactly(count: int) -> Iterator[None]:
    """Meanwhile, run torch's operators and our kernels on `count` threads, for this caller."""
    earlier = torch.get_num_threads()
    set_count(count)
    try:
        yield
    finally:
        set_count(earlier)


def limited(count: int) -> AbstractContextManager[None]:
    """Like `exactly`, but never on more threads than the caller had."""
    return exactly(usable(count))


def side_by_side[T, Result](
    function: Callable[[T], Result], items: Iterable[T], lanes: int, threads: int
) -> Iterator[Result]:
    """Like `map`, with `lanes` items at once, which divide `threads` among them.

    It reads at most three items per lane ahead of its caller.
    """

    def call(item: T, share: int) -> Result:
        with limited(share):
            return function(item)

    pending: deque[Callable[[], Result]] = deque()
    pool = ThreadPoolExecutor(lanes)
    try:
        for wave in itertools.batched(items, lanes):
            if len(wave) == 1 and not pending:
                yield call(wave[0], threads)  # The caller's own team is running already.
                continue
            share = threads // len(wave)
            pending += [submitted(pool, functools.partial(call, item, share)) for item in wave]
            while len(pending) > 2 * lanes:
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()
    finally:
        pool.shutdown(cancel_futures=True)


class Passes(NamedTuple):
    """What some forward passes took on a team of one size."""

    size: int
    work: float
    seconds: float
    own_seconds: float
    """The part of those in which the calling thread had a core."""


class _Backoff:
    """When to try a change again: soon after its first failure, and seldom after many."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._interval = 0
        self._remaining = 0

    def lengthen(self) -> None:
        self._interval = min(4 * self._interval + 3, _MOST_WINDOWS_BETWEEN_TRIALS)
        self._remaining = self._interval

    def is_due(self) -> bool:
        """Count one window, and say whether the wait is over."""
        self._remaining -= 1
        return self._remaining < 0


class IdleMeter:
    """Says whether the machine has left half a core unused since it was last asked."""

    def __init__(self) -> None:
        self._last = time.monotonic(), psutil.cpu_times().idle

    def __call__(self) -> bool:
        earlier, earlier_idle = self._last
        now, idle = self._last = time.monotonic(), psutil.cpu_times().idle
        return idle - earlier_idle > (now - earlier) / 2


class Team:
    """Chooses how many threads work on one image: all of them, unless they are starved of cores.

    A team that is starved shrinks, if that proves to cost little. Now and then it tries to grow, if
    `has_room` agrees. That spares a caller with long passes the trials that are bound to fail.
    """

    def __init__(self, most: int, has_room: Callable[[], bool] = lambda: True) -> None:
        self._has_room = has_room
        self.most = most
        self.size = most
        self._lock = threading.Lock()
        self._window = Passes(most, 0, 0, 0)
        self._shrinking = _Backoff()
        self._growing = _Backoff()
        self._before_trial: tuple[int, float] | None = None
        """While another size is being tried: the size before it, and what that cost."""

    @contextmanager
    def timed(self, work: int) -> Iterator[None]:
        """Measure a pass, whose `work` is in any unit that its time grows with."""
        start = time.perf_counter()
        own_start = time.thread_time()
        yield
        seconds = time.perf_counter() - start
        self.add(Passes(torch.get_num_threads(), work, seconds, time.thread_time() - own_start))

    def add(self, passes: Passes) -> None:
        """Take note of some passes, and change the size if they complete a window that says so."""
        with self._lock:
            if passes.size < self._window.size:
                # This pass may have recorded a tape, beside threads that were still spinning.
                passes = Passes(passes.size, 0, 0, 0)
            elif passes.size == self._window.size:
                passes = Passes(passes.size, *map(operator.add, passes[1:], self._window[1:]))
            self._window = passes
            lost_seconds = passes.seconds - passes.own_seconds
            is_plainly_starved = lost_seconds > (1 - _STARVED_SHARE) * _WINDOW_SECONDS
            if passes.seconds >= _WINDOW_SECONDS or is_plainly_starved:
                self._window = Passes(passes.size, 0, 0, 0)
                self._judge(passes)

    def _judge(self, window: Passes) -> None:
        cost = window.seconds / window.work * window.size**_PRICE_OF_THREADS
        is_starved = window.own_seconds < _STARVED_SHARE * window.seconds
        has_room = self._has_room()  # At every window, so that it speaks of this one alone.
        if self._before_trial:
            self._end_trial(*self._before_trial, cost, is_starved)
        elif is_starved and window.size > 1 and self._shrinking.is_due():
            self._before_trial = self.size, cost
            self.size = 3 * window.size // 4
        elif self.size < self.most and self._growing.is_due() and has_room:
            self._before_trial = self.size, cost
            self.size = min(math.ceil(4 * self.size / 3), self.most)

    def _end_trial(self, size: int, earlier_cost: float, cost: float, is_starved: bool) -> None:
        self._before_trial = None
        has_grown = self.size > size
        backoff = self._growing if has_grown else self._shrinking
        if cost < earlier_cost or (has_grown and not is_starved):
            backoff.reset()
        else:
            backoff.lengthen()
            self.size = size
