"""The Triton back end's host code, with no kernel run: refusals, tuning and memory."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zoo.kernels import Call, Routing
from zoo.kernels.call import Operands

triton = pytest.importorskip("triton")

from benchmarks.triton_offline import all_passes  # noqa: E402
from zoo.kernels import triton_backend  # noqa: E402
from zoo.kernels.triton_backend import launch  # noqa: E402
from zoo.kernels.triton_backend.tilings import SMALLEST, Tiling  # noqa: E402

META = torch.device("meta")
PLAIN = Call(torch.device("cuda", 0), torch.bfloat16, 4, 4, 128, 0, 128)
SLOW, FAST, TOO_BIG = (Tiling(rows, 32, 4, 2) for rows in (32, 64, 128))


def operands(batch, length, heads=16, kv_heads=16):
    q, k, v = (
        torch.empty(batch, length, n, 128, dtype=torch.bfloat16, device=META)
        for n in (heads, kv_heads, kv_heads)
    )
    return Operands(q, k, v, None, None, None, 0, 0.1)


@pytest.mark.parametrize(
    ("change", "card", "reason"),
    [
        ({}, 86, None),
        ({"k_dim": 576, "v_dim": 512}, 86, None),
        ({"k_dim": 576, "v_dim": 512, "dtype": torch.float32}, 86, "this GPU has 99"),
        ({}, 75, "not sm_75"),
        ({"dtype": torch.float64}, 86, "not in torch.float64"),
        ({"device": torch.device("cpu")}, 86, "TRITON_INTERPRET=1"),
    ],
)
def test_it_declines_with_a_reason(monkeypatch, change, card, reason):
    monkeypatch.setattr(triton_backend, "INTERPRETED", False)
    monkeypatch.setattr(triton_backend, "capability", lambda _: card)
    monkeypatch.setattr(triton_backend, "shared_memory", lambda _: 99 * 1024)
    given = triton_backend.decline(PLAIN._replace(**change))
    assert given is None if reason is None else reason in given


def test_determinism_rules_out_routed_training_but_not_routed_decoding(monkeypatch):
    monkeypatch.setattr(triton_backend, "INTERPRETED", False)
    monkeypatch.setattr(triton_backend, "capability", lambda _: 90)
    monkeypatch.setattr(triton_backend, "shared_memory", lambda _: 227 * 1024)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    routed = PLAIN._replace(routing=Routing(128, 8))
    assert "determinism" in triton_backend.decline(routed)
    assert triton_backend.decline(routed._replace(decoding=True)) is None


@pytest.fixture
def tuner(monkeypatch):
    """A kernel that adds one to its output, and has a slow, a fast and an oversized tiling."""
    seen = SimpleNamespace(rows=[], timings=0)

    def run(total, ROWS, **_):
        if TOO_BIG.rows == ROWS:
            raise triton.OutOfResources(2, 1, "shared memory")
        seen.rows.append(ROWS)
        total += 1

    def do_bench(function, **_):
        function()
        seen.timings += 1
        return 1 / seen.rows[-1]

    def call(length, tilings=(TOO_BIG, SLOW, FAST)):
        total, kernel = torch.zeros(()), SimpleNamespace(run=run, fn=run)
        launch.Launch(kernel, (total,), {}, int, tilings, total).run(META, operands(1, length))
        assert total == 1
        return seen.rows[-1], seen.timings

    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "_fastest", {})
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(triton.testing, "do_bench", do_bench)
    return call


def test_tuning_happens_once_for_a_range_of_lengths_and_spoils_no_sum(tuner):
    assert tuner(333) == (SLOW.rows, 0)
    for length in 5000, 5001, 2**20:
        assert tuner(length) == (FAST.rows, 2)


def test_a_check_takes_each_tiling_in_turn_and_leaves_tuning_alone(tuner, monkeypatch):
    monkeypatch.setattr(triton_backend, "INTERPRETED", False)
    taken = []
    for tuning in triton_backend.tunings(PLAIN):
        with tuning:
            taken.append(tuner(333))
    assert set(taken) == {(SLOW.rows, 0), (FAST.rows, 0)}
    assert tuner(333) == (SLOW.rows, 0)


@pytest.mark.parametrize("length", [333, 5000])
def test_the_smallest_tiling_is_the_last_resort(tuner, length):
    assert tuner(length, [TOO_BIG, TOO_BIG._replace(stages=1)]) == (SMALLEST.rows, 0)


class PeakMemory(TorchDispatchMode):
    """The most bytes that were allocated at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.live.update(x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


def peak_bytes(shape, routing):
    """Of both passes, operands included. Meta tensors also prove that nothing is read back."""
    with PeakMemory() as memory:
        all_passes(operands(*shape), routing)
    return memory.peak


@pytest.mark.parametrize("routing", [Routing(128, 8), Routing(16, 64), Routing(4096, 12)], ids=str)
@pytest.mark.parametrize("shape", [(2, 2**16, 16, 16), (1, 2**20, 32, 8)], ids=str)
def test_routing_takes_at_most_half_as_much_memory_again(monkeypatch, shape, routing):
    monkeypatch.setattr(launch.Launch, "run", lambda *_: None)
    monkeypatch.setattr(launch, "capability", lambda _: 90)
    dense = peak_bytes(shape, None)
    assert dense < peak_bytes(shape, routing) <= 1.5 * dense
