"""Data too large to index: a stream over shards, readers for files, and the same batches on any hardware."""

from .lines import JsonLines, TextLines
from .parquet import ParquetRows
from .partitioned import Partitioned
from .sharded import ShardedStream

__all__ = ["JsonLines", "ParquetRows", "Partitioned", "ShardedStream", "TextLines"]
