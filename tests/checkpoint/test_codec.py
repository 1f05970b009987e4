"""Damaged states are refused, and states written by every release still load."""

import copy
import functools
import json
import zlib
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stateful_dataloader import StateError, StatefulDataLoader
from stateful_dataloader.checkpoint.codec import VERSION, decode, encode
from stateful_dataloader.checkpoint.migrate.old_keys import OLD_KEYS
from stateful_dataloader.checkpoint.schema import COUNT, NEVER_SAVED, IfAny, Record, Source
from tests.fixtures.write_states import CASES, FOLDER, SINCE, record
from tests.support import body, epochs, resumed, seed_all, with_body


@functools.cache
def recorded(name):
    return record(name)


def paths(value, path=()):
    if path:
        yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths(value[key], (*path, key))


def parent_of(state, path):
    return functools.reduce(lambda value, key: value[key], path[:-1], state)


junk = st.sampled_from(
    [None, True, False, -1, 0, 1, 2**70, 1.5, float("nan"), "", "x", b"x", [], [0], {}, {1: 2}, torch.ones(2)]
)


@pytest.mark.slow
@settings(max_examples=10 * settings().max_examples)
@given(st.sampled_from(sorted(CASES)), st.data())
def test_a_damaged_state_is_refused_or_resumes_exactly(name, choose):
    saved = recorded(name)
    state = copy.deepcopy(saved["state"])
    state["rank_0"] = list(state["rank_0"])  # as after JSON
    path = choose.draw(st.sampled_from(list(paths(state))))
    parent, key = parent_of(state, path), path[-1]
    damage = choose.draw(st.sampled_from(["delete", "retype", "nudge"]))
    if damage == "delete":
        del parent[key]
    elif damage == "nudge" and isinstance(parent[key], int | str):
        parent[key] = (
            parent[key][::-1] if isinstance(parent[key], str) else parent[key] + choose.draw(st.sampled_from([-1, 1]))
        )
    else:
        parent[key] = choose.draw(junk)
    with CASES[name]() as loader:
        try:
            loader.load_state_dict(state)
        except StateError:
            assert loader.progress[:3] == (0, 0, 0)
        else:
            assert epochs(loader, 2) == saved["expected"]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("version",), VERSION + 1, f"version {VERSION + 1} .* reads {VERSION}.*newer"),
        (("loader", "state", "batches"), -3, "state/batches is impossible.*found -3"),
        (("loader", "state", "batches"), 10**5000, "16610 bits"),
        (("loader", "state", "batches"), 1, "changed after it was saved"),
        (("loader", "state", "sampler"), {}, "'pulled' is missing from loader/state/sampler"),
        (("loader", "state", "workers"), [None] * (2**24 + 1), "at most 16777216"),
    ],
    ids=range(6),
)
def test_the_error_names_the_field_and_the_values(path, value, message):
    state = copy.deepcopy(recorded("shuffled")["state"])
    parent_of(state if path == ("version",) else body(state), path)[path[-1]] = value
    with pytest.raises(StateError, match=message):
        CASES["shuffled"]().load_state_dict(state)


class Position(NamedTuple):
    shard: int = 0
    row: int = 0
    cache: object = None


@pytest.mark.parametrize("name", ["dataset", '\0"é'])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_checksum_is_that_of_the_json_whatever_text_the_state_holds(name, shuffle):
    loader = StatefulDataLoader(range(6), 2, shuffle=shuffle)
    for _ in loader:
        saved = decode(loader.state_dict())
        checkpoint = saved.checkpoints[0]._replace(object_epochs={name: 1})
        written = body(encode(saved._replace(checkpoints=(checkpoint,))))
        assert written["checksum"] == zlib.crc32(json.dumps(written["loader"], sort_keys=True).encode())


def test_changing_a_saved_state_does_not_spoil_the_next_one():
    loader = StatefulDataLoader(range(6), 2)
    changed = body(loader.state_dict())["loader"]
    changed["signature"]["length"] = changed["signature"]["order_length"] = 8
    longer = StatefulDataLoader(range(8), 2)
    longer.load_state_dict(longer.state_dict())
    assert len(list(longer)) == 4


def test_a_format_must_list_exactly_the_attributes_of_its_record():
    with pytest.raises(TypeError, match=r"Position and its format disagree about \['cache'\]"):
        Record(Position, shard=COUNT, row=COUNT)
    with pytest.raises(TypeError, match=r"disagree about \['line'\]"):
        Record(Position, shard=COUNT, row=COUNT, line=COUNT, cache=NEVER_SAVED)
    record = Record(Position, shard=COUNT, row=COUNT, cache=NEVER_SAVED)
    saved = record.write(Position(1, 2, "unsaved"), "position", {})
    assert saved == {"shard": 1, "row": 2}
    assert record.read(saved, "position", Source()) == Position(1, 2)


def test_an_optional_field_needs_a_default_that_is_left_out():
    class Retrying(NamedTuple):
        step: int = 0
        retries: int = 3

    with pytest.raises(TypeError, match=r"Retrying\.retries"):  # A saved 0 would come back as 3.
        Record(Retrying, step=COUNT, retries=IfAny(COUNT))


@pytest.mark.parametrize("record", OLD_KEYS)
def test_the_old_keys_are_those_of_present_attributes(record):
    assert OLD_KEYS[record].keys() <= set(record._fields)


@pytest.mark.parametrize("state", [None, [], "checkpoint.pt", torch.nn.Linear(1, 1).state_dict(), {"loader": {}}])
def test_what_is_not_a_state_is_called_so(state):
    with pytest.raises(StateError, match="not a loader's state"):
        StatefulDataLoader(range(3)).load_state_dict(state)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: [inner, inner], lambda inner: {"a": inner}])
@pytest.mark.parametrize("depth", [90, 5000])
def test_absurd_nesting_and_sharing_are_refused_quickly(wrap, depth):
    bomb = functools.reduce(lambda inner, _: wrap(inner), range(depth), [])
    state = recorded("stream")["state"]
    own = body(state)["loader"]
    worker = own["state"]["workers"][0]
    chain = functools.reduce(lambda inner, _: worker | {"previous_epoch_tail": inner}, range(depth), None)
    for damaged in (
        with_body(state, user=dict.fromkeys(body(state)["user"], bomb)),
        with_body(state, loader=own | {"skip": bomb}),
        with_body(state, loader=own | {"extra": bomb}),
        with_body(state, loader=own | {"state": own["state"] | {"workers": [chain]}}),
    ):
        with pytest.raises(StateError):
            CASES["stream"]().load_state_dict(damaged)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "version"), [(name, version) for name in CASES for version in range(SINCE.get(name, 1), VERSION + 1)]
)
def test_a_state_of_every_format_version_still_resumes(name, version, caplog):
    saved = torch.load(FOLDER / f"v{version}" / f"{name}.pt", weights_only=True)
    assert saved["state"]["version"] == version
    json.dumps({key: part for key, part in body(saved["state"]).items() if key != "user"}, allow_nan=False)
    seed_all(99)
    assert epochs(resumed(CASES[name](), saved["state"]), 2) == saved["expected"]
    assert caplog.text.count("from an earlier release") == (version < VERSION)


@pytest.mark.parametrize("version", range(1, VERSION))
@pytest.mark.parametrize("field", ["seeds", "ledger", "ledger/tracks", "ledger/tracks/0", "ledger/tracks/0/since"])
@pytest.mark.parametrize("value", [None, 7, "x", [7], {"since": 1}])
def test_a_damaged_state_of_an_earlier_format_is_refused(version, field, value):
    state = torch.load(FOLDER / f"v{version}" / "stream.pt", weights_only=True)["state"]
    *way, last = (int(key) if key.isdigit() else key for key in field.split("/"))
    functools.reduce(lambda inner, key: inner[key], way, state["loader"])[last] = value
    with pytest.raises(StateError):
        CASES["stream"]().load_state_dict(state)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["loader"]["ledger"]["tracks"][0].update(mark=-1), "loader/ledger/tracks/0/mark is imposs"),
        (lambda state: state["loader"]["ledger"].pop("plan"), "'plan' is missing from loader/ledger"),
        (lambda state: state["loader"].update(state={}), r"only the fields .*'ledger'.*found \['state'\]"),
        (lambda state: state["loader"].update(salt=1), "changed after it was saved: loader should"),
        (lambda state: state["user"].update({"loader/ledger/tracks/0/objects": 7}), "loader/ledger/tracks/0/objects"),
    ],
    ids=["impossible", "missing", "unknown", "edited", "users-value"],
)
def test_the_error_names_the_field_of_an_earlier_format_by_its_old_key(version, damage, message):
    state = torch.load(FOLDER / f"v{version}" / "stream.pt", weights_only=True)["state"]
    damage(state)
    with pytest.raises(StateError, match=message):
        CASES["stream"]().load_state_dict(state)


def test_an_earlier_state_that_holds_itself_is_refused():
    state = torch.load(FOLDER / "v1" / "stream.pt", weights_only=True)["state"]
    (track, *_), ledger = state["loader"]["ledger"]["tracks"], state["loader"]["ledger"]
    track.update(lead_in=track, proof={"lead": track, "epoch_start": track}, place=track, ledger=ledger)
    with pytest.raises(StateError, match="nested"):
        CASES["stream"]().load_state_dict(state)


@pytest.mark.forks
def test_the_replay_after_one_from_format_1_is_checked_again():
    saved = torch.load(FOLDER / "v1" / "replayed-stream.pt", weights_only=True)["state"]
    batches = iter(loader := resumed(CASES["replayed-stream"](), saved))
    next(batches), next(batches)
    other = CASES["replayed-stream"]()
    other.collate_fn = len
    with pytest.raises(StateError, match="gave other data"):
        list(resumed(other, loader.state_dict()))
