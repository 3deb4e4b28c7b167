"""Working with other processes under torchrun. Without it, a group is of one process."""

import heapq
import importlib
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from pydarknet.runtime.devices import Device, choose_device
from pydarknet.util.spool import Spool

_MESSAGE_LENGTH = 256
_TIMEOUT = timedelta(hours=6)
"""The timeout of collective calls. It is long: all wait while rank 0 checks images or validates."""


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and rank among the processes, with their collective calls."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    """How many of the processes share this machine."""

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, the process that reports and writes the shared files."""
        return self.rank == 0

    def mean(self, values: Tensor) -> Tensor:
        """Average a tensor over all processes, each of which must call this."""
        if self.size == 1:
            return values
        values = values.to(self.device, copy=True)
        dist.all_reduce(values)
        return values / self.size

    def most(self, value: int) -> int:
        """The greatest of all processes' values."""
        if self.size == 1:
            return value
        values = torch.tensor(value, device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values)

    def gathered[T](self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def mapped[T, Result](
        self, function: Callable[[Sequence[T]], Iterable[Result]], items: Sequence[T]
    ) -> Iterator[Result]:
        """Deal out items to a function that gives a result for each. All get all, in order."""
        results = function(items[self.rank :: self.size])
        if self.size == 1:
            return iter(results)
        return self.merged(zip(itertools.count(self.rank, self.size), results))

    def merged[T](self, numbered: Iterable[tuple[int, T]]) -> Iterator[T]:
        """All processes' values, in the order of their numbers, which must rise in each."""
        with Spool[tuple[int, T]]() as spool:
            for each in numbered:  # All of its own work first, so that none waits for another.
                spool.add(each)
            streams = [self._broadcast(rank, iter(spool)) for rank in range(self.size)]
            for _, value in heapq.merge(*streams, key=operator.itemgetter(0)):
                yield value

    def _broadcast[T](self, rank: int, own: Iterator[T]) -> Iterator[T]:
        while True:
            message = [list(itertools.islice(own, _MESSAGE_LENGTH)) if rank == self.rank else []]
            dist.broadcast_object_list(message, rank)
            if not message[0]:
                return
            yield from message[0]

    def barrier(self) -> None:
        """Wait until every process is here."""
        if self.size > 1:
            is_nccl = dist.get_backend() == "nccl"
            dist.barrier(device_ids=[self.device.index] if is_nccl else None)

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """Run a block on rank 0 first and then on the others, which find its results cached."""
        if not self.leads:
            self.barrier()
        yield
        if self.leads:
            self.barrier()


ALONE = ProcessGroup(torch.device("cpu"))
"""The group of a process that shares its work with no other."""


@contextmanager
def joined(device: Device, on_host: bool = False) -> Iterator[ProcessGroup]:
    """A context that joins torchrun's process group, or else yields a group of one process.

    Each process gets a GPU of its own. With `on_host`, they exchange values through main memory.
    """
    chosen = choose_device(device)
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    with ExitStack() as stack:
        if chosen.type == "cuda":
            chosen = choose_device(os.environ.get("LOCAL_RANK", 0)) if is_distributed else chosen
            stack.enter_context(torch.cuda.device(chosen))
        if not is_distributed:
            yield ProcessGroup(chosen)
            return
        if not dist.is_initialized():
            # Imported later, it would keep the group's threads alive to abort the exit.
            importlib.import_module("torch.distributed.nn")
            dist.init_process_group("gloo" if on_host else backend_for(chosen), timeout=_TIMEOUT)
            stack.callback(dist.destroy_process_group)
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        group = ProcessGroup(chosen, dist.get_rank(), dist.get_world_size(), local_size)
        yield group
        if on_host:
            group.barrier()  # Once one process exits with an error, torchrun ends the others.


def backend_for(device: torch.device) -> str:
    """Choose the torch.distributed backend: NCCL for CUDA, else Gloo. Windows has no NCCL."""
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
