"""Jobs that run in order on another thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """A job's error is raised in the caller's thread, by the next `poll` or `wait`."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._jobs: deque[Future[None]] = deque()

    def submit(self, job: Callable[[], None]) -> None:
        """Run a job after those before it."""
        self._jobs.append(self._thread.submit(job))

    def poll(self) -> None:
        """Look at the jobs that have ended."""
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()

    def wait(self, pending: int = 0) -> None:
        """Until no more than `pending` jobs are left."""
        while len(self._jobs) > pending:
            self._jobs.popleft().result()

    def close(self) -> None:
        """Let every job end, and then the thread."""
        self._thread.shutdown()
