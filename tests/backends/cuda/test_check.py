"""The check of the kernels, which a GPU runs at a model's first start."""

import gc
import json
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import triton.testing

from reprise import LLM, ModelError
from reprise.backends.cuda import attention, backend, ops, products, tiles
from reprise.backends.cuda.check import arrangements, rig, variants
from reprise.backends.cuda.kernels import linear, rows
from reprise.backends.cuda.kernels.attention import attend
from reprise.cli import app
from tests.backends.cuda.test_models import CUDA, KINDS
from tests.support import answers, ask, greedy, write_model

SMALLEST = {"hidden_size": 32, "intermediate_size": 32}


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    """Every start checks, as on a GPU, but on few rows."""

    class Device(backend.Device):
        def __init__(self, float32):
            super().__init__(float32)
            self.checks_at_start = True

    monkeypatch.setattr(backend, "Device", Device)
    monkeypatch.setattr(rig, "LENGTH", 7)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "reprise/gpu"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("checked"), "llama", **KINDS["llama"] | SMALLEST)


@pytest.fixture
def start(model):
    return partial(LLM, model, **CUDA, max_num_batched_tokens=7)


def plant(monkeypatch, module, kernel, spoil):
    """After each launch of the kernel, `spoil` gets its arguments by name."""
    launch = module.launch

    def spoiled(launched, grid, *arguments, **options):
        launch(launched, grid, *arguments, **options)
        if launched is kernel:
            spoil(dict(zip(kernel.arg_names, arguments, strict=True)))

    monkeypatch.setattr(module, "launch", spoiled)


def nudge(numbers):
    numbers[0, 0] = numbers[0, 0].nextafter(numbers[0, 0] + 1)


def fail():
    raise RuntimeError("PassManager::run failed")


def test_tiles_whose_bits_differ_are_not_used(start, records, monkeypatch, caplog):
    """Untuned, a step of a few rows takes these very tiles."""
    plant(monkeypatch, products, linear.linear, lambda a: a["TILE"].rows == 16 and nudge(a["out"]))
    plant(monkeypatch, attention, attend, lambda a: a["QUERIES"] == 16 and nudge(a["out"]))
    tuning = start()._engine.runner._step.tuning
    assert 16 not in {tile.rows for tiles in tuning.products.values() for tile in tiles}
    assert 16 not in {tile.queries for tiles in tuning.attention.values() for tile in tiles}
    (report,) = records.glob("*.txt")
    assert f"variants are not used. See {report}" in caplog.text
    assert "is not used: 1 of " in report.read_text()


@pytest.mark.slow
def test_a_wrong_first_tile_stops_the_start(start, monkeypatch):
    """The others differ from it, so it would be the only one left."""
    first = tiles._DENSE[0]
    plant(monkeypatch, products, linear.linear, lambda a: a["TILE"] == first and a["out"].mul_(2))
    with pytest.raises(ModelError, match=r"linear.*error"):
        start()


@pytest.mark.slow
def test_a_tile_that_does_not_compile_is_not_used(start, records, monkeypatch):
    plant(monkeypatch, products, linear.linear, lambda a: a["TILE"].rows == 16 and fail())
    plant(monkeypatch, attention, attend, lambda a: a["QUERIES"] == 16 and fail())
    start()
    (report,) = records.glob("*.txt")
    assert "is not used: RuntimeError: PassManager" in report.read_text()


def test_a_kernel_that_does_not_compile_stops_the_start_with_a_report(start, records, monkeypatch):
    plant(monkeypatch, ops, rows.embed, lambda _: fail())
    with pytest.raises(ModelError, match=r"compiling the kernels.*Please send us"):
        start()
    (report,) = records.iterdir()
    assert "PassManager" in report.read_text()


def test_a_gpu_is_timed_on_a_graph_that_no_collection_can_spoil(monkeypatch):
    device, events = backend.Device(float32=True), []
    device.is_real = True
    graph = SimpleNamespace(replay=lambda: events.append("replay"))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
    monkeypatch.setattr(triton.testing, "do_bench", lambda work, *_, **__: work() or 2)
    assert device.seconds(lambda: events.append(f"collects: {gc.isenabled()}")) == 0.002
    assert events == ["collects: True", "collects: False", "replay"]
    assert gc.isenabled()


@pytest.mark.slow
def test_wrong_numbers_stop_every_start_with_a_report(start, records, monkeypatch):
    plant(monkeypatch, ops, rows.angles, lambda a: a["out"].mul_(1.2))
    with pytest.raises(ModelError, match=r"angles.*error.*Please send us .*\.txt"):
        start()
    (report,) = records.iterdir()
    (wrong,) = (line for line in report.read_text().splitlines() if line.startswith("WRONG"))
    assert wrong.startswith("WRONG angles")
    assert "ok    the whole model" in report.read_text()


@pytest.mark.slow
def test_a_result_that_depends_on_the_batch_stops_the_start(start, monkeypatch):
    plant(monkeypatch, ops, rows.embed, lambda a: a["count"][0] == 1 and a["out"].mul_(1.001))
    with pytest.raises(ModelError, match="the whole model, in chunks"):
        start()


@pytest.mark.slow
def test_the_fastest_tiles_are_remembered_and_change_no_bit(start, records, monkeypatch):
    timed = []
    monkeypatch.setattr(
        backend.Device, "seconds", lambda _, work: timed.append(work) or -len(timed)
    )
    first, count = start(), len(timed)
    second = start()
    assert len(timed) == count
    tuning = second._engine.runner._step.tuning
    assert tuning == first._engine.runner._step.tuning
    assert {tile.rows for tiles in tuning.products.values() for tile in tiles} == {256}
    tuned = answers(ask(second, [[1, 2, 3]], greedy(2)))
    tuning.products.clear()
    tuning.attention.clear()
    assert answers(ask(second, [[1, 2, 3]], greedy(2, skip_reading_prefix_cache=True))) == tuned

    (record,) = records.glob("*.json")
    record.write_text(record.read_text()[:-9])
    start()
    assert len(timed) == 2 * count
    assert json.loads(record.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in KINDS if name != "llama"])
def test_the_command_passes_each_kind_of_model(tmp_path, family, capsys, monkeypatch):
    monkeypatch.setattr(variants.Tuner, "_fastest", lambda _, work, tiles, prepare: tiles[0])
    monkeypatch.setattr(arrangements, "_LAST_CHUNKS", (1,))
    folder = write_model(tmp_path / "model", family, **KINDS[family] | SMALLEST)
    flags = "--dtype float32 --max-num-batched-tokens 7 --kv-cache-dtype fp8"
    app(["check", str(folder), *flags.split()], result_action="return_value")
    report = capsys.readouterr().out
    assert "ok    the whole model, in chunks and in a batch" in report
    assert "WRONG" not in report
    assert "not used" not in report


@pytest.mark.slow
def test_adapters_are_checked_too(start, records):
    start(enable_lora=True)
    (report,) = records.glob("*.txt")
    assert "adapt" in report.read_text()
