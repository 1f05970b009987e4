"""One test for each private torch name that the package relies on."""

import re

import pytest
import torch

from stateful_dataloader import torch_private
from tests.distributed.support import TIMEOUT, on_ranks
from tests.support import ROOT, output_of, script


def test_worker_info_is_what_torch_returns():
    torch_private.set_worker_info(torch_private.make_worker_info(1, 2, 3, "data"))
    try:
        info = torch.utils.data.get_worker_info()
    finally:
        torch_private.set_worker_info(None)
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "data")


def test_default_collate_reads_the_registry(monkeypatch):
    registry = torch_private.collate_functions()
    assert torch_private.is_stock_collate(registry[torch.Tensor])
    monkeypatch.setitem(registry, torch.Tensor, lambda batch, collate_fn_map: "ours")
    assert torch.utils.data.default_collate([torch.ones(1)]) == "ours"
    assert not torch_private.is_stock_collate(registry[torch.Tensor])


def test_pin_honours_a_batchs_own_method():
    class Batch:
        def pin_memory(self):
            return "pinned"

    assert torch_private.pin({"key": [Batch()]}) == {"key": ["pinned"]}


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_whether_to_pin_is_asked_of_torchs_loader_and_draws_no_random_number():
    before = torch.get_rng_state()
    assert torch_private.pin_function(False, "") is None
    assert (torch_private.pin_function(True, "") is not None) == torch.cuda.is_available()
    assert torch.equal(torch.get_rng_state(), before)


def test_the_parts_of_a_sparse_tensor_that_is_not_coalesced():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2, 3], (4,), check_invariants=True)
    assert [part.tolist() for part in torch_private.coo_parts(sparse)] == [[[1, 1]], [2, 3]]


class Tagged(torch.Tensor):
    pass


def test_a_subclass_is_reduced_around_an_ordinary_tensor():
    rebuild, arguments = torch_private.reduce_around_bare_tensor(torch.arange(9).as_subclass(Tagged)[2:4])
    assert type(arguments[2][0]) is torch.Tensor
    assert (type(rebuild(*arguments)), rebuild(*arguments).tolist()) == (Tagged, [2, 3])


def test_the_profiler_flag():
    assert not torch_private.profiler_is_on()
    with torch.profiler.profile():
        assert torch_private.profiler_is_on()


def test_no_other_module_uses_a_private_torch_name():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|from torch[\w.]* import .*\b_[A-Za-z]")
    users = [path.name for path in (ROOT / "stateful_dataloader").rglob("*.py") if private.search(path.read_text())]
    assert users == ["torch_private.py"]


def test_a_tensors_version_rises_with_a_change_in_place():
    tensor = torch.zeros(2)
    before = torch_private.version_of(tensor)
    tensor[1] = 3
    assert torch_private.version_of(tensor) > before
    with torch.inference_mode():
        assert torch_private.version_of(torch.zeros(2)) == 0


def test_a_gloo_group_like_another_has_its_members_its_timeout_and_a_store_of_its_own():
    def describe():
        group = torch_private.new_gloo_group_like(torch.distributed.group.WORLD)
        torch_private.store_under("a").add("count", 1)
        torch.distributed.barrier()
        counts = [torch_private.store_under(prefix).add("count", 0) for prefix in "ab"]
        return group.rank(), group.size(), group.options._timeout, counts

    assert on_ranks(2, describe) == [(rank, 2, TIMEOUT, [2, 0]) for rank in range(2)]


def test_a_seed_for_cudas_start_replaces_the_one_from_manual_seed():
    source = """
        import torch
        from stateful_dataloader import torch_private

        torch.cuda.manual_seed(1)
        torch.manual_seed(2)
        print(torch_private.seed_in(torch_private.call_that_seeds_cuda()))
        torch_private.seed_when_cuda_starts(print)
        print([call is print for call, _ in torch.cuda._lazy_seed_tracker.get_calls()])
        torch.cuda.manual_seed(3)
        print(torch_private.seed_in(torch_private.call_that_seeds_cuda()))
    """
    assert output_of(script(source)) == "2\n[False, True]\n3\n"


def test_a_process_that_was_not_forked_has_lost_no_device():
    assert torch.cuda._is_in_bad_fork() is False
    assert not any(torch_private.is_lost_by_fork(torch.device(kind)) for kind in ("cpu", "cuda"))
    assert torch_private.can_start_cuda() == torch.backends.cuda.is_built()
