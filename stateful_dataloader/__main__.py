import multiprocessing
import sys

from .cli import main

if __name__ == "__main__":
    # From Python 3.14, workers come from a fork server. `check` starts hundreds, and each would import torch again.
    multiprocessing.set_forkserver_preload(["stateful_dataloader"])
    sys.exit(main())
