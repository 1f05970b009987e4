"""Moves batches between processes and onto devices. Nothing here knows about loaders.

torch's loader makes a new shared-memory file for each tensor of each batch. On Linux, this package reuses a few blocks
of shared memory instead, and sends everything else through one socket.

| File             | What it does                                                                   |
|------------------|--------------------------------------------------------------------------------|
| `channel.py`     | sends messages between two Linux processes; read it first                      |
| `arena.py`       | decides when a block of shared memory may be reused, on both ends of a channel |
| `memory.py`      | maps shared memory, and knows whether any tensor still views it                |
| `codec.py`       | pickles a batch so that its tensors and arrays become raw buffers              |
| `tensors.py`     | takes each kind of tensor apart into buffers, and rebuilds it                  |
| `collate.py`     | speeds up `default_collate`, and has it stack straight into shared memory      |
| `staging.py`     | pins a batch and copies it to a device                                         |
| `shared_file.py` | holds read-only bytes that all workers share, for `SharedList`                 |
"""
