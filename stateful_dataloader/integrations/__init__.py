"""Exact resume inside training frameworks. Import `lightning`, `accelerate` or `transformers` from here.

Importing one of those three packages imports the framework of that name, and `transformers` also imports Accelerate.
Only the names in their `__all__` are public.
"""

# lightning/      the `ExactResume` callback
# accelerate/     `prepare`, which takes the place of `accelerator.prepare(loader)`
# transformers/   `StatefulTrainer`, which is built on `accelerate/`
# releases.py     the releases of each framework that are supported, and the check for them
# doubts.py       a warning for data that may be split between the ranks twice
#
# In each framework's folder, `private.py` holds every use of its private names, and whatever differs between its
# releases. Look there first when a new release breaks something.
