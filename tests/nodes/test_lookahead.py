import pytest

from stateful_dataloader.nodes.loader import Lookahead


def test_an_item_an_error_and_the_end_each_wait_until_they_are_taken():
    reciprocals = map((1).__truediv__, [2, 0])
    item, error, end = (Lookahead(position, reciprocals.__next__) for position in range(3))
    assert [(each.state, each.is_end) for each in (item, error, end)] == [(0, False), (1, False), (2, True)]
    assert item.take() == 0.5
    with pytest.raises(ZeroDivisionError):
        error.take()
    with pytest.raises(StopIteration):
        end.take()
