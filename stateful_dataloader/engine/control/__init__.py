"""The trainer's side of a loader: which epoch is running, which batch comes next, and what a checkpoint holds.

A call goes down this list, and never back up:

| file            | job                                                                                |
|-----------------|------------------------------------------------------------------------------------|
| `iterator.py`   | the object that `iter(loader)` returns                                             |
| `controller.py` | decides which of the script's iterators is its training loop                       |
| `starting.py`   | moves the loader to a new epoch, as `resuming.py` does to a loaded one             |
| `manager.py`    | holds where the loader stands, and makes its checkpoint                            |
| `epoch.py`      | one pass over the data, and its state as of the last batch that the trainer got    |
| `builder.py`    | makes the sampler's reader, the workers and the scheduler of an epoch              |
| `scheduler.py`  | asks the workers for batches ahead of time, and hands them out in order            |

`loops.py` and `peeking.py` build `epochs()`, `cycle()` and `peek()` on top. `following.py` and `lifecycle.py` hold the
rules, as pure functions. `bookmarks.py` undoes a `next(iter(loader))`. Each other file serves one in the table.
"""
