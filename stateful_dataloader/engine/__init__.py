"""Runs a loader. docs/internals.md follows one batch, one save and one load through it.

A *worker* is a copy of the dataset that can start from a state, make one batch, and report what changed. The change is
*committed*, that is, added to what `state_dict()` saves, only when the trainer gets the batch. So resuming, replacing a
dead process and changing the number of processes are one operation: start these workers from the committed state.

Each row imports only from the rows below it:

| package or file              | job                                                                  |
|------------------------------|----------------------------------------------------------------------|
| `control/`                   | the trainer's side: iterators, epochs, scheduling, saving, loading   |
| `tuning/`                    | speed that changes no batch: prefetching, overlapped reads, stats    |
| `order/`                     | which indices come next                                              |
| `worker/`                    | one worker: fetching, snapshots, restoring, checking a resume        |
| `rng/`                       | the random generators in the trainer's process                       |
| `user_state/`, `pools/`      | the state inside users' objects; the threads and processes           |
| `messages.py`, `settings.py` | what workers are asked and answer; the loader's arguments            |
| `adapter.py`, `failure.py`   | the hooks for other libraries' datasets; errors on their way back    |
"""
