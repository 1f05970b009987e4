"""The trainer's side of a loader: which epoch is running, which batch comes next, and what a checkpoint holds.

A call goes down this list, and never back up:

| file            | job                                                                                |
|-----------------|------------------------------------------------------------------------------------|
| `iterator.py`   | the object that `iter(loader)` returns                                             |
| `controller.py` | decides which of the script's iterators is its training loop                       |
| `starting.py`   | moves the loader to a new epoch, as `resuming.py` does to a loaded one             |
| `manager.py`    | holds the current epoch and any loaded state, and saves them                       |
| `epoch.py`      | one pass over the data, and its state as of the last batch that the trainer got    |
| `builder.py`    | makes the sampler's reader, the workers and the scheduler of an epoch              |
| `scheduler.py`  | asks the workers for batches ahead of time, and hands them out in order            |

The other files, by what they are for:

Loops
    following.py       the rules for which iterator's position `state_dict()` saves, as pure functions
    passes.py          keeps track of the live iterators, for `following.py`
    lifecycle.py       an epoch's phases and the loader's epoch numbers, as pure functions
    bookmarks.py       undoes a `next(iter(loader))`
    loops.py           `epochs()` and `cycle()`
    peeking.py         `peek()`; `early_batch.py` keeps the batch that it made
    progress.py        `loader.progress`
An epoch at work
    starter.py         a new epoch's configuration, and torch's random draws for it
    user_objects.py    the dataset and the sampler in this process
    prefetcher.py      pulls indices from the sampler ahead of the trainer
    resizing.py        follows a batch size that the script sets on the batch sampler
    stand_ins.py       finds samples for a batch that has lost all of its own
    worker_group.py    the workers on their pool, with the latest state of each
    staging_thread.py  pins or moves the next batch while the trainer computes
Saving
    saving.py          turns an epoch's state as of its last batch into the state to save
    history.py         the last few states, for `state_dict(after_batch=n)`
    signature.py       what a state and its loader must agree on
Loading, which `resuming.py` drives
    loaded.py          what a loaded checkpoint means for the next loop
    restoring.py       gives the dataset and the sampler their states
    checking.py        verifies a state whose epoch has no batch left, by making an old batch again
"""
