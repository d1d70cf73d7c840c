"""Tensors share a batch's memory, and pinned memory is not reused while a copy reads it."""

import types

import numpy as np
import pytest
from gymnasium import spaces

import mmreplay

torch = pytest.importorskip("torch")
from mmreplay.torch import ToDevice, as_tensors  # noqa: E402


@pytest.fixture
def nested(make):
    pair = spaces.Tuple((spaces.Box(0, 255, (2, 3), np.uint8), spaces.Discrete(3)))
    buffer = make(spaces.Dict(pair=pair, task=spaces.Text(8)))
    obs = {"pair": (np.arange(6).reshape(2, 3), 1), "task": "lift"}
    buffer.add(obs, 2, 0.5, obs, True, False)
    return buffer


@pytest.mark.parametrize("convert", [as_tensors, ToDevice("cpu")], ids=["as_tensors", "ToDevice"])
def test_tensors_share_memory_and_text_passes_through(nested, convert):
    batch = nested.sample(4)
    tensors = convert(batch)
    assert tensors.keys() == batch.keys() and type(tensors["obs"]["pair"]) is tuple
    assert tensors["obs"]["task"] is batch["obs"]["task"]
    pairs = [(tensors[key], batch[key]) for key in ("action", "reward", "terminated", "id")]
    for tensor, array in [*pairs, *zip(tensors["obs"]["pair"], batch["obs"]["pair"], strict=True)]:
        assert tensor.data_ptr() == array.ctypes.data
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def test_partial_tuples_and_single_steps_convert(nested):
    missing, number = as_tensors(nested.get(0, fields=["obs/pair/1"]))["obs"]["pair"]
    assert missing is None and number.shape == () and number.item() == 1


def test_other_devices_get_a_plain_transfer(nested):
    assert ToDevice("meta")(nested.sample(4))["obs"]["pair"][0].is_meta


def test_errors_name_their_cause(monkeypatch):
    with pytest.raises(mmreplay.SchemaError, match="obs/0"):
        as_tensors({"obs": (np.arange(3)[::-1],)})
    with pytest.raises(mmreplay.SchemaError, match="abacus"):
        ToDevice("abacus")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(mmreplay.SchemaError, match="no CUDA device"):
        ToDevice("cuda")


def test_without_torch_the_error_gives_the_install_line(run_python):
    assert "pip install torch" in run_python("""
        import sys
        sys.modules["torch"] = None
        try:
            import mmreplay.torch
        except ImportError as error:
            print(error)
    """)


@pytest.fixture
def slow_stream(monkeypatch):
    """Simulates the slowest possible GPU: a copy happens only when a later event is waited for."""
    copies, pinned, empty = [], [], torch.empty
    done = 0

    def finish(count):
        nonlocal done
        for source, target in copies[done:count]:
            target.copy_(source)
        done = max(done, count)

    def record_event():
        count = len(copies)
        return types.SimpleNamespace(synchronize=lambda: finish(count))

    def allocate(*shape, pin_memory, **options):
        pinned.append(empty(*shape, **options))
        assert pin_memory and pinned[-1].is_cpu  # no other memory can be pinned
        return pinned[-1]

    def to(source, device, non_blocking):
        assert non_blocking and any(source.data_ptr() == memory.data_ptr() for memory in pinned)
        copies.append((source, torch.full_like(source, -1)))
        return copies[-1][1]

    stream = types.SimpleNamespace(record_event=record_event, pinned=pinned)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "to", to)
    return stream


def test_pinned_memory_is_reused_only_after_its_copy(slow_stream):
    to_device, array, sent = ToDevice("cuda"), np.zeros((4, 3)), []
    for number in range(10):
        array[:] = number
        sent.append(to_device({"obs": array, "next_obs": array + 100}))
    assert (sent[-1]["obs"] == -1).all()  # the call did not wait
    slow_stream.record_event().synchronize()
    for number, batch in enumerate(sent):
        assert (batch["obs"] == number).all() and (batch["next_obs"] == number + 100).all()
    assert len(slow_stream.pinned) == 4


def test_memory_is_pinned_on_the_cpu_whatever_the_default_device(slow_stream):
    with torch.device("meta"):
        sent = ToDevice("cuda")(np.arange(3))
    slow_stream.record_event().synchronize()
    assert sent.tolist() == [0, 1, 2]


def test_shapes_and_dtypes_may_change_between_batches(slow_stream):
    arrays = [np.arange(size, dtype=dtype) for dtype in (np.int8, np.float32) for size in (4, 4, 2, 9, 9, 1)]
    sent = list(map(ToDevice("cuda"), arrays))
    slow_stream.record_event().synchronize()
    for tensor, array in zip(sent, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_reach_a_busy_gpu_intact():
    to_device, array, sent = ToDevice("cuda"), np.zeros((256, 4, 84, 84), np.uint8), []
    work = torch.ones(4096, 4096, device="cuda")
    for number in range(20):
        torch.mm(work, work)  # the copy queues behind it
        array[:] = number
        sent.append(to_device({"obs": array})["obs"])
    assert all(tensor.is_cuda and (tensor == number).all() for number, tensor in enumerate(sent))


@pytest.mark.parametrize(
    ("module", "library"),
    [("compat.sb3", "stable_baselines3"), ("compat.torchrl", "torchrl"), ("ray", "ray")],
)
def test_a_module_whose_library_is_missing_gives_the_install_line(run_python, module, library):
    printed = run_python(f"""
        import sys, mmreplay
        sys.modules["{library}"] = sys.modules["torch"] = None
        try:
            import mmreplay.{module}
        except mmreplay.Error as error:
            print(error)
    """)
    assert "pip install" in printed and library.replace("_", "-") in printed
