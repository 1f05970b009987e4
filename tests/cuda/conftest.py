"""These tests need a CUDA device, and skip without one."""

import pytest
import torch


@pytest.fixture(autouse=True)
def cuda_in_use():
    """Start CUDA first, as a trainer has by the time that it forks workers."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.ones(1, device="cuda")
