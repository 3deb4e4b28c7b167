"""Which channels of a network can only be removed together. Each layer says what it ties."""

from collections.abc import Sequence

Channels = list[int]
"""For each channel of a map, the number that `Ties` knows it by."""
KEPT = 0
"""The number of every channel that must stay."""


class Ties:
    """Disjoint sets of channels."""

    def __init__(self) -> None:
        self._parents = [KEPT]
        self.inputs: dict[int, Sequence[Channels]] = {}
        self.outputs: dict[int, Channels] = {}
        """By layer, as far as the walk has come."""

    def new(self, count: int) -> Channels:
        """Channels that are tied to nothing yet."""
        numbers = list(range(len(self._parents), len(self._parents) + count))
        self._parents += numbers
        return numbers

    def tie(self, *maps: Channels) -> None:
        """Join the first channels of several maps, then the second, as far as two of them go."""
        longest = max(maps, key=len)
        for channels in maps:
            for ours, theirs in zip(channels, longest, strict=False):
                low, high = sorted([self.root(ours), self.root(theirs)])
                self._parents[high] = low

    def tie_groups(self, channels: Channels, groups: int) -> list[Channels]:
        """Cut a map into equal groups, which must stay equal."""
        size = len(channels) // groups
        parts = [channels[start : start + size] for start in range(0, len(channels), size)]
        self.tie(*parts)
        return parts

    def keep(self, *maps: Channels) -> None:
        """Forbid removing any of these."""
        for channels in maps:
            self.tie(channels, [KEPT] * len(channels))

    def root(self, channel: int) -> int:
        """The one number of all the channels that are tied to this one."""
        parents = self._parents
        while parents[channel] != channel:
            parents[channel] = parents[parents[channel]]
            channel = parents[channel]
        return channel
