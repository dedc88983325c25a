"""The CUDA path: pinning, copies and synchronisation. These need a GPU."""

import pytest
import torch

import loaderbench
from helpers import BOTH, LOADERBENCH, QUICK, assert_equal, corpus, launch
from loaderbench import DirectLoader, GenericDataset, autocollate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LAG_CYCLES = 20_000_000  # about 10 ms of a GPU's time, far more than a batch takes to load


@pytest.mark.parametrize("workers", [0, 1, 4])
@pytest.mark.parametrize("options", [{}, {"pin_memory": True}, {"device": "cuda"}], ids=str)
def test_no_buffer_is_reused_before_a_lagging_side_stream_has_read_it(tmp_path, workers, options):
    dataset, side = GenericDataset(corpus(tmp_path / "data", 120), BOTH[1:]), torch.cuda.Stream()
    expected = [autocollate([dataset[row], dataset[row + 1]])["wavs"] for row in range(0, 120, 2)]
    with DirectLoader(dataset, 2, num_workers=workers, **options) as loader, torch.cuda.stream(side):
        for _ in range(2):
            copies = []
            for batch in loader:
                assert (batch["wavs"].is_pinned(), batch["wavs"].is_cuda) == (
                    "pin_memory" in options,
                    "device" in options,
                )
                torch.cuda._sleep(LAG_CYCLES)
                copies.append(batch["wavs"].to("cuda", non_blocking=True, copy=True))
            assert_equal([copy.cpu() for copy in copies], expected)


def test_the_clock_stops_only_when_the_device_is_done():
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def batches():
        pinned = torch.ones(4, 100).pin_memory()
        yield pinned
        began.record()
        for _ in range(20):
            torch.cuda._sleep(LAG_CYCLES)
            yield pinned
        ended.record()

    result = loaderbench.benchmark(batches(), device="cuda", quiet=True)
    assert ended.query() and result.cases[0].epochs[0].seconds >= began.elapsed_time(ended) / 1000


def test_every_engine_delivers_to_the_gpu(data):
    flags = ("--engine", "torch", "direct", "accelerate", "--num-workers", 0, 2, "--batch-size", 2)
    status, result, output = launch(*LOADERBENCH, data, *QUICK, *flags)
    assert status == 0 and result["environment"]["ranks"][0]["device"].startswith("cuda"), output
    assert [(case["config"]["pin_memory"], case["epochs"][1]["samples"]) for case in result["cases"]] == [
        (True, 21)
    ] * 6
