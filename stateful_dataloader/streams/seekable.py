"""The part of a raw file that all of the readers' layers have in common."""

import io


class SeekableReader(io.RawIOBase):
    """A subclass adds `seek` and a way to read, which both move `_position`."""

    _position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position
