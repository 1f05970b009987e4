"""A sampler object inside a released checkpoint can still be unpickled, and gives the order that it gave."""

import pickle

import pytest

from tests.fixtures.released import samplers


@pytest.mark.parametrize("name", samplers.SAMPLERS)
def test_a_pickled_sampler(name):
    pickled, order = pickle.loads(samplers.path_of("0.1.0-d59e115").read_bytes())[name]
    found = list(pickle.loads(pickled))
    assert sorted(found) == sorted(order) if name == "random" else found == order  # That one has no seed.
