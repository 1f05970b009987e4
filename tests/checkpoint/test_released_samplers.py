"""A sampler object inside a released checkpoint can still be unpickled, and gives the order that it gave."""

import pickle

import numpy as np
import pytest

from tests.fixtures.released import samplers


@pytest.mark.parametrize("name", samplers.SAMPLERS)
def test_a_pickled_sampler(name):
    pickled, order = pickle.loads(samplers.path_of("0.1.0-d59e115").read_bytes())[name]
    if b"numpy._core" in pickled and np.lib.NumpyVersion(np.__version__) < "1.26.1":
        pytest.skip("This NumPy cannot read an array that NumPy 2 pickled.")
    found = list(pickle.loads(pickled))
    assert sorted(found) == sorted(order) if name == "random" else found == order  # That one has no seed.
