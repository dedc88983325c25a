from collections import namedtuple

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from helpers import assert_equal
from loaderbench import DataError, GenericDataset, autocollate, pad_or_trim


def field(*values, **options):
    return autocollate([{"key": f"k{i}", "x": value} for i, value in enumerate(values)], **options)


shape_lists = st.integers(0, 3).flatmap(
    lambda rank: st.lists(st.tuples(*[st.integers(0, 3)] * rank), min_size=1, max_size=4)
)


@given(shape_lists, st.booleans(), st.sampled_from([torch.float32, torch.bfloat16, torch.int16]))
def test_padding_equals_padding_each_dimension(shapes, left, dtype):
    tensors = [torch.arange(np.prod(shape, dtype=int)).reshape(shape).to(dtype) for shape in shapes]
    batch = field(*tensors, pad_value=-1, left=left)
    expected = tensors
    for dim, length in enumerate(map(max, zip(*shapes, strict=True))):
        expected = [pad_or_trim(tensor, length, dim, left, -1) for tensor in expected]
    assert_equal(batch["x"], torch.stack(expected))
    assert_equal(batch["shapes"], {"x": torch.tensor(shapes, dtype=torch.int64)})


def test_nesting_numbers_and_text():
    Pair = namedtuple("Pair", "a b")
    batch = field(*({"pair": Pair(np.ones(n), "t"), "n": n, "ids": [n]} for n in (1, 2)))
    ones = torch.tensor([[1, 0], [1, 1]], dtype=torch.float64)
    assert_equal(batch["x"], {"pair": Pair(ones, ["t", "t"]), "n": torch.tensor([1, 2]), "ids": [[1], [2]]})
    assert batch["shapes"]["x"]["pair"].a.tolist() == [[1], [2]] and batch["key"] == ["k0", "k1"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.tensor([2**24 + 1], dtype=torch.int32), torch.tensor([0.5])),
        (torch.tensor([40001]), torch.tensor([0.5], dtype=torch.float16)),
        (torch.tensor([200], dtype=torch.uint8), torch.tensor([-1], dtype=torch.int8)),
        (torch.tensor([2.0**100], dtype=torch.bfloat16), torch.tensor([1 + 2**-10], dtype=torch.float16)),
        (torch.tensor([True]), torch.tensor([40000], dtype=torch.uint16)),
    ],
)
def test_mixed_dtypes_lose_no_value(first, second):
    assert field(first, second)["x"].tolist() == [first.tolist(), second.tolist()]


def test_an_absent_field_fits_any_other():
    batch = field(torch.empty(0), torch.ones(2, 1, dtype=torch.int16), None, pad_value={"x": 7})
    assert_equal(batch["x"], torch.tensor([[[7], [7]], [[1], [1]], [[7], [7]]], dtype=torch.int16))
    assert batch["shapes"]["x"].tolist() == [[0, 0], [2, 1], [0, 0]]
    assert field({"a": torch.ones(1)}, torch.empty(0))["x"]["a"].tolist() == [[1], [0]]
    assert autocollate([None, {"key": "a"}])["key"] == ["a"]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ((torch.ones(2), torch.ones(2, 3)), {}, r"'x'.*'k0' has \[2\], 'k1' has \[2, 3\]"),
        ((torch.ones(2), "text"), {}, "'k0' has Tensor, 'k1' has str"),
        ((torch.tensor([2**53 + 1]), torch.ones(1)), {}, "no one dtype"),
        ((1, 2), {"pad_value": {"y": 1}}, "names 'y'"),
        ((np.ones(1, "u1"), np.ones(2, "u1")), {"pad_value": -1}, "-1 does not fit 'x'"),
    ],
)
def test_refusals(values, options, message):
    with pytest.raises(DataError, match=message):
        field(*values, **options)


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_pad_or_trim(make):
    x = make([[1, 2, 3]])
    assert pad_or_trim(x, 2, -1, False).tolist() == [[1, 2]]
    assert pad_or_trim(x, 2, 1, True).tolist() == [[2, 3]]
    assert pad_or_trim(x, 4, left=True).tolist() == [[0, 1, 2, 3]]
    assert pad_or_trim(x, 2, dim=0).tolist() == [[1, 2, 3], [0, 0, 0]]
    assert type(pad_or_trim(x, 0)) is type(x)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_in_a_users_own_prepared_loader(data, method):
    dataset = GenericDataset(data, ["wavs", "speech_tokens"])
    loader = DataLoader(dataset, 8, collate_fn=autocollate, num_workers=1, multiprocessing_context=method)
    expected = [autocollate(list(dataset)[start : start + 8]) for start in (0, 8, 16)]
    assert_equal(list(Accelerator(cpu=True).prepare(loader)), expected)
