"""A logical worker: one copy of the dataset that can start from a state, make a batch, and report what changed.

The same code runs in a worker process, in a thread, and in the main process, where it also drives users' samplers.

| file               | what it does                                                                      |
|--------------------|-----------------------------------------------------------------------------------|
| `worker.py`        | `Worker`, which answers requests and connects the rest. Start here.               |
| `config.py`        | the settings that a worker keeps for its whole life                               |
| `factory.py`       | makes workers, and gives each the copy of the dataset that it needs               |
| `context.py`       | the worker info and the random generators that users' code sees                   |
| `shard_context.py` | makes a `ShardedStream`'s `read` function see only one worker                     |
| `batch_maker.py`   | turns a task into a batch                                                         |
| `fetch.py`         | loads the samples of one batch                                                    |
| `awaiting.py`      | runs the coroutines that an `async` dataset returns                               |
| `first_use.py`     | handles generators that a dataset creates only when it is first read              |
| `snapshots.py`     | decides when to take a snapshot, and describes each step to the main process      |
| `epoch_setter.py`  | calls `set_epoch`, with the random numbers of the script's own call               |
| `restore.py`       | brings a worker to a saved state                                                  |
| `replay.py`        | the loop that repeats steps and compares them, also used by `streams` and `nodes` |
| `self_check.py`    | checks a resume by making a delivered batch again                                 |
| `sample.py`        | gives each sample its own generator, when several load at once                    |
| `reporting.py`     | holds warnings for the next reply, and raises if a resume is not exact            |
| `stopwatch.py`     | measures computing and waiting for `loader.stats()`                               |

Terms used throughout:

- A *stream* is an `IterableDataset`, or a user's sampler. A *task* asks for one batch, and a *step* makes it.
- A *snapshot* holds what the user's `state_dict()` methods returned, and the generators' states, at one moment.
- A *replay* makes the batches since a snapshot again, and discards them. A *fingerprint* is a checksum of batches.
- A *part* is an object with its own `state_dict()` inside the dataset or `collate_fn`, such as a transform.
- A *private* generator is one that a user's object holds, as opposed to the global `random`, NumPy and torch ones.
- An *adapter* holds what the loader knows about another library's datasets, such as Hugging Face's.
- A task's *places* are its samples' positions in the epoch's global order. Each sample's seed derives from its place.
"""

from .config import WorkerConfig
from .factory import WorkerFactory, make_local_worker
from .worker import Worker

__all__ = ["Worker", "WorkerConfig", "WorkerFactory", "make_local_worker"]
