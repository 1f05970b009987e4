"""Streams, for data that is too large to index.

`ShardedStream` divides a list of shards among ranks and workers. `JsonLines`, `TextLines` and `ParquetRows` each read
one shard's file. `Partitioned` makes a stream's batches the same on any number of ranks and workers.
"""

# The docstring is part of the user's reference, so the map of the files is here.
#
# The streams:
#   sharded.py       ShardedStream, which works out each worker's share of an epoch
#   shards.py        the list of shards, and which shard is read when
#   iterator.py      the iterator over one worker's shards, with the shuffle buffer and all of the state
#   open_shard.py    reading one shard, and finding the place in it again
#   partitioned.py   Partitioned
#   file_check.py    Partitioned's check that all ranks have the same files
#   ranked.py        which rank a stream serves, and checks that no data is split by rank twice
#
# The file readers, from the top layer down:
#   lines.py         JsonLines and TextLines
#   parquet.py       ParquetRows
#   files.py         opening a path or a chain of URLs: archives and local caches
#   compression.py   decompression that raises on a damaged file, and does not just end early
#   connections.py   raw bytes from a disk or a server, with retries
#   faults.py        the readers' errors, which never show credentials
#
# The loader saves a user's generators under their attribute paths, such as `_shards/_read/rng`. So the names of the
# attributes that lead to a user's object are part of the state format.

from .lines import JsonLines, TextLines
from .parquet import ParquetRows
from .partitioned import Partitioned
from .sharded import ShardedStream

__all__ = ["JsonLines", "ParquetRows", "Partitioned", "ShardedStream", "TextLines"]
