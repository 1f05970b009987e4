"""What makes a loader faster, and what measures it. It changes when and where batches are made, not their data.

| file          | what it does                                                                         |
|---------------|--------------------------------------------------------------------------------------|
| `prefetch.py` | decides how many batches to ask for before the trainer wants them                    |
| `overlap.py`  | `threads_per_worker`: keeps several reads in flight, and falls back if they draw     |
| `reads.py`    | the reads that `overlap.py` overlaps, and the threads that make them                 |
| `elastic.py`  | `max_workers`: sends each batch to the least busy worker, and adds or retires others |
| `sizing.py`   | decides how many workers `max_workers` runs, within the machine's limits             |
| `stats.py`    | `loader.stats()`: the measurements, and the one-line verdict                         |
"""
