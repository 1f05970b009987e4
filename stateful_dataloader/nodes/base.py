"""The contract of a node, and the graph that nodes form.

A *pass* is one run of a node, from a reset to its end. It is not a loader's epoch: a `Cycler`, for one, makes many
passes of its source within one epoch.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T", covariant=True)
"""The type of a node's items, as in `class Mine(BaseNode[T])`."""
State = dict[str, Any]


class BaseNode(Iterator[T]):
    """An iterator that can start again, from the beginning or from a state.

    Subclasses write `reset`, `next` and `get_state`. Callers use `reset`, `next(node)` and `state_dict`.

    Keep sources in attributes, or in a list or dict of nodes, where `shutdown()` and sharding find them. A later node
    that reads ahead copies your state for every item, so if that is large, raise its `snapshot_frequency`.

    Examples:
        >>> class Numbered(BaseNode):
        ...     def __init__(self, source):
        ...         super().__init__()
        ...         self.source = source
        ...
        ...     def reset(self, initial_state=None):
        ...         super().reset(initial_state)
        ...         self.source.reset(initial_state["source"] if initial_state else None)
        ...         self.count = initial_state["count"] if initial_state else 0
        ...
        ...     def next(self):
        ...         item = next(self.source)
        ...         self.count += 1
        ...         return self.count, item
        ...
        ...     def get_state(self):
        ...         return {"source": self.source.state_dict(), "count": self.count}
        >>> list(Numbered(IterableWrapper("ab")))
        [(1, 'a'), (2, 'b')]
    """

    __was_reset = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, initial_state: State | None = None) -> None:
        """Start again from the first item, or go to `initial_state`. An override must call this one."""
        self.__was_reset = True

    def next(self) -> T:
        """The next item. Raises `StopIteration` at the end."""
        raise NotImplementedError(f"{type(self).__name__} must define next()")

    def get_state(self) -> State:
        """What `reset` needs to come back to this point, the states of the node's sources included."""
        raise NotImplementedError(f"{type(self).__name__} must define get_state()")

    def shutdown(self) -> None:
        """Stop the threads and processes of this node and of all before it."""
        for source in sources_of(self):
            shut_down(source)

    def state_dict(self) -> State:
        """The bare value for `reset`. For a checkpoint, use `Loader.state_dict()`, which adds a version and checks."""
        if not self.__was_reset:
            self.__first_reset()
        return self.get_state()

    def __next__(self) -> T:
        if not self.__was_reset:
            self.__first_reset()
        return self.next()

    def _as_stream(self, seed: int) -> Any:
        from .dataset import PipelineDataset  # which is built on this class

        return PipelineDataset(self, seed=seed)

    def __first_reset(self) -> None:
        self.reset(None)
        if not self.__was_reset:
            raise NotImplementedError(f"{type(self).__name__}.reset() must call super().reset(initial_state)")


def is_node(value: object) -> bool:
    """By its methods, so that nodes derived from torchdata's `BaseNode` count too."""
    return all(hasattr(type(value), name) for name in ("reset", "get_state", "state_dict", "__next__"))


def check_node(name: str, value: object) -> None:
    if not is_node(value):
        raise TypeError(f"{name} must be a node, got {type(value).__name__}; wrap an iterable in IterableWrapper")


def sources_of(node: object) -> list[Any]:
    """The nodes that `node` holds: as attributes, or in a list, tuple or dict of nodes."""
    found = []
    for value in getattr(node, "__dict__", {}).values():
        for member in _members_of(value):
            if not is_node(member):
                break  # It may be a list of a million samples.
            found.append(member)
    return found


def _members_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if type(value) in (list, tuple) else [value]


def shut_down(node: Any) -> None:
    """A node derived from torchdata's `BaseNode` may lack the method."""
    getattr(type(node), "shutdown", BaseNode.shutdown)(node)


def graph_of(root: object) -> list[Any]:
    """`root` and every node before it, each once, in an order that is the same in every process."""
    nodes = [root]
    seen = {id(root)}
    for node in nodes:
        for source in sources_of(node):
            if id(source) not in seen:
                seen.add(id(source))
                nodes.append(source)
    return nodes
