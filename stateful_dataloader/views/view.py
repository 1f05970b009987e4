"""`View`, a lazy map-style dataset. It checks the arguments, and leaves the work to the layers in `layers.py`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from torch.utils.data import Dataset, IterableDataset

from ..errors import check_integer
from ..protocols import Functions
from .layers import Base, Concatenated, Drawn, Layer, Mapped, Shuffled, Sliced

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


class View(Dataset[T_co]):
    """A lazy map-style dataset over anything that has `__len__` and `__getitem__`.

    Slicing, shuffling, mapping and the other operations return new views, in constant time and memory. The dataset is
    read only when an item is asked for.

    An index always refers to the same item, even after `shuffle`. For a new order in each epoch, pass `shuffle=True` to
    the loader.

    Examples:
        >>> everything = View(range(10**12)).shuffle(seed=0)
        >>> validation, training = everything[:1000], everything[1000:]
        >>> list(View(range(10)).map(float).shard(0, 4))
        [0.0, 1.0, 2.0]

    **Batched reads.** If the dataset has `__getitems__`, a batch reaches it as one call. `map` and `concat` need single
    items, so if that call returns anything but a list, such as a dict of columns, they read the items one by one.

    **Limits.** The dataset's length is read once, when the view is made, and a view has fewer than 2**63 items. It can
    be at most 100 operations deep, where consecutive slices count as one, and so do consecutive calls of `concat`. A
    view can be pickled if its dataset and its functions can.
    """

    def __init__(self, dataset: Any) -> None:
        self._layer = _layer_of(dataset)

    def __len__(self) -> int:
        return self._layer.length

    @overload
    def __getitem__(self, index: slice) -> View[T_co]: ...

    @overload
    def __getitem__(self, index: SupportsIndex) -> T_co: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return View(Sliced.of(self._layer, index))
        return self._layer.get(self._position(index))

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> Any:
        """Return several items, through one call of the dataset's own `__getitems__` if it has one."""
        return self._layer.get_many([self._position(index) for index in indices])

    def __iter__(self) -> Iterator[T_co]:
        return (self._layer.get(position) for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<View of {len(self)} items>"

    def map(self, fn: Callable[[T_co], U]) -> View[U]:
        """Return a view of `fn(item)`, computed at every access. An item that is a coroutine is awaited first."""
        if not callable(fn):
            raise TypeError(f"map needs a function, got {type(fn).__name__}")
        return View(Mapped(self._layer, fn))

    def concat(self, *others: Any) -> View[Any]:
        """Return a view of these items, followed by those of each of `others`, which may be views or datasets."""
        return View(Concatenated([self._layer, *map(_layer_of, others)]))

    def shuffle(self, seed: int = 0) -> View[T_co]:
        """Return a view of the same items, in an order that depends only on `seed` and the length."""
        return View(Shuffled(self._layer, check_integer("seed", seed)))

    def sample(self, n: int, seed: int = 0, replacement: bool = False) -> View[T_co]:
        """Return a view of `n` random items. Without `replacement`, they are the first `n` of `shuffle(seed)`."""
        n = check_integer("n", n)
        if n < 0 or (n > len(self) and not (replacement and len(self))):
            advice = "; pass replacement=True to allow repeats" if n > len(self) > 0 else ""
            raise ValueError(f"cannot sample {n} items from a view of {len(self)}{advice}")
        if replacement:
            return View(Drawn(self._layer, n, check_integer("seed", seed)))
        return self.shuffle(seed)[:n]

    def shard(self, index: int, count: int) -> View[T_co]:
        """Return part `index` of `count` contiguous parts. The first `len(self) % count` parts have one item more."""
        index = check_integer("index", index)
        count = check_integer("count", count)
        if not 0 <= index < count:
            raise ValueError(f"a shard's index must be from 0 to count - 1, got index {index} and count {count}")
        size, remainder = divmod(len(self), count)
        start = index * size + min(index, remainder)
        return self[start : start + size + (index < remainder)]

    def split(self, n: int) -> list[View[T_co]]:
        """Return all `n` contiguous parts, as `shard` makes them."""
        if check_integer("n", n) < 1:
            raise ValueError(f"a view splits into at least 1 part, got {n}")
        return [self.shard(index, n) for index in range(n)]

    def _loops_over_items(self) -> bool:
        """Whether `__getitems__` is only a loop, so that the loader may as well fetch single items."""
        return not self._layer.gets_many

    def _source_of(self, index: SupportsIndex) -> tuple[Any, int, Functions]:
        """Return the underlying dataset, the item's index in it, and the `map` functions to apply to that item.

        This lets the loader read several items at once in threads, and apply the functions separately.
        """
        return self._layer.source_of(self._position(index))

    def _source_of_many(self, indices: Sequence[SupportsIndex]) -> tuple[Callable[[], Any], Functions]:
        """Return a function that reads all these items at once, and the functions to apply to each of them."""
        layer, positions, functions = self._layer.source_of_many([self._position(index) for index in indices])
        return functools.partial(layer.get_list if functions else layer.get_many, positions), functions

    def _position(self, index: SupportsIndex) -> int:
        position = check_integer("an index", index)
        length = self._layer.length
        if not -length <= position < length:
            raise IndexError(f"index {position} is out of range for a view of {length} items")
        return position + length if position < 0 else position


def _layer_of(dataset: Any) -> Layer:
    if type(dataset) is View:  # A subclass may override `__getitem__`, so it is read as any other dataset is.
        return dataset._layer
    if isinstance(dataset, Layer):
        return dataset
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"a view needs a map-style dataset, with __len__ and __getitem__, got {type(dataset).__name__}. "
            "For a stream, use stateful_dataloader.nodes"
        )
    return Base(dataset)
