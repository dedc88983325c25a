import pickle
import tracemalloc
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from helpers import assert_equal
from loaderbench import DictArray, IntsArray, NamedTupleArray, StringArray


class Utterance(NamedTuple):
    path: str
    seconds: float


texts = st.text(st.characters())
int64 = st.integers(-(2**63), 2**63 - 1)
floats = st.floats(allow_nan=False)
records = st.fixed_dictionaries(
    {"a": texts, "n": int64, "b": st.booleans(), "l": st.lists(int64), "d": st.fixed_dictionaries({"x": floats})}
)
CONTAINERS = {
    StringArray: texts,
    IntsArray: st.lists(int64),
    DictArray: records,
    NamedTupleArray: st.builds(Utterance, texts, floats),
}


@pytest.mark.parametrize("container", CONTAINERS)
@given(data=st.data())
def test_behaves_as_a_list(container, data):
    items = data.draw(st.lists(CONTAINERS[container], max_size=6))
    column = container(iter(items[:2]))
    for item in items[2:]:
        column.append(item)
    assert column.tolist() == list(column) == pickle.loads(pickle.dumps(column)).tolist() == items
    assert [column[i] for i in range(-len(items), len(items))] == items * 2
    part = data.draw(st.slices(8))
    assert column[part].tolist() == items[part]
    assert all(column.index(item) == items.index(item) for item in items)
    for beyond in (len(items), -len(items) - 1):
        with pytest.raises(IndexError):
            column[beyond]


def test_tensors_keep_their_shape_and_dtype_and_are_copies():
    tensors = [torch.ones(2, 3).T, torch.tensor(4), torch.empty(0, 5), torch.ones(3, dtype=torch.bfloat16)]
    column = DictArray({"x": tensor} for tensor in tensors)
    column[0]["x"].zero_()
    assert_equal([record["x"] for record in column[::-1]], tensors[::-1])


def test_numbers_widen_without_changing():
    assert [record["x"] for record in DictArray({"x": [True, 2, 0.1]})] == [1, 2, 0.1]
    with pytest.raises(ValueError, match="record 1, field 'x'"):
        DictArray({"x": [2**53 + 1, 0.5]})


def test_given_types_are_used_and_checked():
    column = DictArray([{"n": 1, "x": [1, 2]}], types={"n": np.int8, "x": torch.float16})
    assert column.columns["n"].nbytes == 1
    assert column[0]["x"].dtype == torch.float16
    with pytest.raises(OverflowError, match="field 'n'"):
        column.append({"n": 300, "x": []})
    with pytest.raises(OverflowError):
        IntsArray([np.array([40000])], dtype=torch.int16)


@pytest.mark.parametrize("bad", [{"a": "y", "n": "text"}, {"a": "y"}, {"a": "y", "n": None}, "text"])
def test_a_refused_record_leaves_no_trace(bad):
    column = DictArray([{"a": "x", "n": 1}])
    with pytest.raises((TypeError, ValueError), match="record 1"):
        column.append(bad)
    column.append({"a": "z", "n": 2})
    assert column.tolist() == [{"a": "x", "n": 1}, {"a": "z", "n": 2}]


def test_building_from_a_generator_holds_no_list():
    tracemalloc.start()
    column = StringArray(f"speaker/{i:09d}" for i in range(20_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * column.nbytes


def mapped_shared(strings):
    return strings, any("torch_" in region.path for region in psutil.Process().memory_maps())


def test_a_spawned_worker_maps_the_buffers():
    strings = StringArray(["x" * 2**20, "é"])
    loader = DataLoader(strings, 2, collate_fn=mapped_shared, num_workers=1, multiprocessing_context="spawn")
    assert list(loader) == [(strings.tolist(), True)]
    strings.append("more")
    assert strings[1:].tolist() == ["é", "more"]
