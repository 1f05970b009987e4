"""The layers that a `View` is made of. Each operation on a view puts one more layer on top.

A layer maps its own positions to those of the layer under it, and copies no data. For example,
`View(dataset).shuffle()[100:].map(f)` is

    Mapped(f) -> Sliced(100 onwards) -> Shuffled -> Base(dataset)

and its item 0 is `f(dataset[permutation[100]])`. `View` checks each index, so a layer gets only valid positions.

The loader saves a user's generators under their attribute paths, such as `_layer/_under/_dataset/rng`. So the names of
the attributes that lead to a dataset or a function are part of the state format.
"""

from __future__ import annotations

import bisect
import itertools
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ..checkpoint.generators import derive_seed
from ..engine.worker.awaiting import all_awaited, awaited, then
from ..engine.worker.fetch import gets_many
from ..protocols import Functions
from ..sampler.permutation import Permutation

MAX_DEPTH = 100  # layers in one view; far fewer than would exhaust the stack when it is pickled


class Layer(ABC):
    """One operation of a view, such as a slice. Its length and its order never change, so views can share it."""

    gets_many: bool  # whether a dataset under this layer has a `__getitems__` that does more than loop over its items

    def __init__(self, length: int, *under: Layer) -> None:
        self.length = length
        self.depth: int = max((layer.depth + 1 for layer in under), default=0)
        self.gets_many = any(layer.gets_many for layer in under)
        if length > sys.maxsize:
            raise ValueError(f"a view holds at most {sys.maxsize} items, and this one would have {length}")
        if self.depth > MAX_DEPTH:
            raise ValueError(f"a view is at most {MAX_DEPTH} operations deep; combine the functions given to map")

    @abstractmethod
    def get(self, position: int) -> Any: ...

    @abstractmethod
    def get_many(self, positions: list[int]) -> Any:
        """Return several items in the form that the dataset's `__getitems__` gives, which need not be a list."""

    @abstractmethod
    def source_of(self, position: int) -> tuple[Any, int, Functions]:
        """Return what `get(position)` would use: the dataset to read, the index in it, and the functions to apply.

        With these the loader can read several items concurrently, and still run the functions on one item at a time.
        """

    def source_of_many(self, positions: list[int]) -> tuple[Layer, list[int], Functions]:
        """Return what `get_many` would use: the layer to read, the positions in it, and the functions for each item."""
        return self, positions, ()

    def get_list(self, positions: list[int]) -> list[Any]:
        """Return a list with one item for each position, with any coroutines awaited.

        A dataset's `__getitems__` may return something else, such as a collated batch. Then the items are read singly.
        """
        items = all_awaited(self.get_many(positions))
        if type(items) is list and len(items) == len(positions):
            return items
        return [awaited(self.get(position)) for position in positions]


class Base(Layer):
    """The bottom layer, and the only one that touches the user's dataset."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(len(dataset))
        self._dataset = dataset
        self.gets_many = gets_many(dataset)

    def get(self, position: int) -> Any:
        return self._dataset[position]

    def get_many(self, positions: list[int]) -> Any:
        if self.gets_many:
            return self._dataset.__getitems__(positions)
        return [self._dataset[position] for position in positions]

    def source_of(self, position: int) -> tuple[Any, int, Functions]:
        return self._dataset, position, ()


class Mapped(Layer):
    """A layer that applies a function to each item, at every access."""

    def __init__(self, under: Layer, function: Callable[[Any], Any]) -> None:
        super().__init__(under.length, under)
        self._under = under
        self._function = function

    def get(self, position: int) -> Any:
        return then(self._function, self._under.get(position))

    def get_many(self, positions: list[int]) -> list[Any]:
        return [self._function(item) for item in self._under.get_list(positions)]

    def source_of(self, position: int) -> tuple[Any, int, Functions]:
        dataset, index, functions = self._under.source_of(position)
        return dataset, index, (*functions, self._function)

    def source_of_many(self, positions: list[int]) -> tuple[Layer, list[int], Functions]:
        layer, positions, functions = self._under.source_of_many(positions)
        return layer, positions, (*functions, self._function)


class Concatenated(Layer):
    """Several layers, end to end. Nested ones are flattened, so repeated `concat` adds no depth."""

    def __init__(self, layers: list[Layer]) -> None:
        parts: list[Layer] = []
        for layer in layers:
            parts += layer._parts if isinstance(layer, Concatenated) else [layer]
        self._parts: list[Layer] = parts
        self._starts = [0, *itertools.accumulate(part.length for part in parts)]
        super().__init__(self._starts[-1], *parts)

    def get(self, position: int) -> Any:
        part = bisect.bisect_right(self._starts, position) - 1
        return self._parts[part].get(position - self._starts[part])

    def get_many(self, positions: list[int]) -> list[Any]:
        offsets_by_part = defaultdict(list)
        for offset, position in enumerate(positions):
            offsets_by_part[bisect.bisect_right(self._starts, position) - 1].append(offset)
        items: list[Any] = [None] * len(positions)
        for part, offsets in offsets_by_part.items():
            found = self._parts[part].get_list([positions[offset] - self._starts[part] for offset in offsets])
            for offset, item in zip(offsets, found, strict=True):
                items[offset] = item
        return items

    def source_of(self, position: int) -> tuple[Any, int, Functions]:
        part = bisect.bisect_right(self._starts, position) - 1
        return self._parts[part].source_of(position - self._starts[part])


class Reordered(Layer):
    """The base of the layers that select or reorder the items under them. A subclass adds `locate`."""

    def __init__(self, under: Layer, length: int) -> None:
        super().__init__(length, under)
        self._under = under

    @abstractmethod
    def locate(self, position: int) -> int:
        """Return where the item at `position` is in the layer under this one."""

    def locate_many(self, positions: list[int]) -> list[int]:
        return [self.locate(position) for position in positions]

    def get(self, position: int) -> Any:
        return self._under.get(self.locate(position))

    def get_many(self, positions: list[int]) -> Any:
        return self._under.get_many(self.locate_many(positions))

    def source_of(self, position: int) -> tuple[Any, int, Functions]:
        return self._under.source_of(self.locate(position))

    def source_of_many(self, positions: list[int]) -> tuple[Layer, list[int], Functions]:
        return self._under.source_of_many(self.locate_many(positions))


class Sliced(Reordered):
    """A slice of the layer under it."""

    def __init__(self, under: Layer, positions: range) -> None:
        super().__init__(under, len(positions))
        self._positions = positions

    @classmethod
    def of(cls, layer: Layer, part: slice) -> Sliced:
        """Return that slice of `layer`. A slice of a slice becomes a single layer, so it adds no depth."""
        if isinstance(layer, Sliced):
            return cls(layer._under, layer._positions[part])
        return cls(layer, range(layer.length)[part])

    def locate(self, position: int) -> int:
        return self._positions[position]


class Shuffled(Reordered):
    """A permutation of the layer under it, which depends only on the seed and the length."""

    def __init__(self, under: Layer, seed: int) -> None:
        super().__init__(under, under.length)
        self._permutation = Permutation(under.length, "view", seed)
        self._last = -2  # the position last asked for. Not -1, or a first read of 0 would count as reading in order.

    def locate(self, position: int) -> int:
        # Given a range, the permutation computes and caches a whole block, which pays off only when reading in order.
        in_order = position == self._last + 1
        self._last = position
        positions = range(position, position + 1) if in_order else [position]
        return self._permutation.take(positions)[0]

    def locate_many(self, positions: list[int]) -> list[int]:
        return self._permutation.take(positions)


class Drawn(Reordered):
    """A random sample of `under`, with replacement. A hash of each position picks its item, always the same."""

    def __init__(self, under: Layer, length: int, seed: int) -> None:
        super().__init__(under, length)
        self._seed = seed

    def locate(self, position: int) -> int:
        return derive_seed("view", self._seed, position) % self._under.length
