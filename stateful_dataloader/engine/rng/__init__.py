"""The random generators of the main process, kept so that a resume repeats every draw of the data.

Two words are used throughout. *The data* is all the code that makes batches in the main process: torch's own draws for
a shuffle and a worker seed, the sampler, and with `num_workers=0` the dataset and `collate_fn`. *The program* is the
rest of the script, such as the model's dropout. The *global generators* are those of `random`, NumPy and torch.

- `main.py`: `MainRng`, the entry point. It covers the global generators and those that users' objects hold.
- `data.py`: the data's own states of the global generators, which are swapped in around the data's code. Start here.
- `program.py`: what the loader remembers about the program's states of the global generators.
- `seeding.py`: the rules that tell whether the program has seeded a generator, or has only drawn from it.
- `guesses.py`: tells the user when a resumed script's seeding has been misjudged.
- `collector.py`: when a finalizer must leave torch's generators alone.

Workers' generators are handled in `worker/context.py`.
"""
