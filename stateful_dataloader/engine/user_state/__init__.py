"""Finds, saves and restores the state inside users' datasets, samplers and `collate_fn`.

A *part* is an object somewhere inside one of those that has its own `state_dict()` or `set_epoch`, such as a transform.
A *private generator* is a random generator that one of them holds. Both are saved under their *path*, such as
"dataset/transform/rng".

- `state.py`: `UserState`, which takes and restores the snapshots of one dataset or sampler. Start here.
- `search.py`: finds the parts and the private generators, and notices new ones.
- `parts.py`: saves and restores the parts.
- `private_generators.py`: saves, restores and seeds the private generators.
- `embedded_generators.py`: handles a `state_dict()` that includes the global generators' states.
- `sampler_attributes.py`: saves the plain attributes that a sampler without `state_dict()` changes.
- `epochs.py`: calls `set_epoch` on the objects in the main process.
- `set_epoch_draws.py`: gives a repeated `set_epoch` the random numbers of the original call.
- `identity.py`: checks that an index means the same sample after a resume.
- `changes.py`: cheap tests of whether an object has changed.
- `copies.py`: copies a dataset without copying its samples.
"""
