"""The GPU's rules, on a CPU that is told to follow them, with stand-ins for the GPU's back ends."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from zoo.errors import ZooError
from zoo.kernels import (
    Blocks,
    Call,
    Routing,
    attend_gathered,
    attention,
    backends,
    checking,
    choose,
    selection,
    top_blocks,
    torch_backend,
    trials,
)

CALL = Call(torch.device("cpu"), torch.float32, 4, 2, 16, 0, 16)
BLOCKS = Blocks(torch.zeros(1, 8, 1, 1, dtype=torch.long), 4)


@pytest.fixture
def as_on_a_gpu(monkeypatch, tmp_path):
    """Gives the stand-ins for triton and xformers, which start out correct."""
    real = backends.backend
    fakes = {name: SimpleNamespace(**vars(torch_backend)) for name in ("triton", "xformers")}
    for module in (backends, checking, selection, trials):
        monkeypatch.setattr(module, "backend", lambda name: fakes.get(name) or real(name))
    monkeypatch.setattr(selection, "_CHECKED_ON", {"cpu"})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    selection._choose.cache_clear()
    yield SimpleNamespace(**fakes)
    selection._choose.cache_clear()


def wrong_gradient(x):
    return torch_backend.attend(x._replace(k=x.k * 1.01 - x.k.detach() * 0.01))


def test_auto_is_torch_on_a_cpu():
    choice = choose("auto", [CALL])
    assert (choice.name, set(choice.passed_over)) == ("torch", {"triton", "xformers"})


def test_a_single_name_is_never_replaced():
    with pytest.raises(ZooError, match=r"xformers cannot, as it .*GPU"):
        choose("xformers", [CALL])
    assert choose(["xformers", "reference", "torch"], [CALL]).name == "reference"


def test_a_list_takes_the_first_that_passes_its_check(as_on_a_gpu):
    as_on_a_gpu.triton.attend = wrong_gradient
    with torch.inference_mode(), torch.autocast("cpu"):  # as a first call might be
        choice = choose(["triton", "xformers"], [CALL])
    assert choice.name == "xformers"
    assert "gradient of k is off" in choice.passed_over["triton"]
    with pytest.raises(ZooError, match="gradient of k is off"):
        choose("triton", [CALL])


@pytest.mark.parametrize(
    ("option", "spoil", "fault"),
    [
        ({"window": 4096}, lambda x: x._replace(window=x.window + 1), "output"),
        ({"score_mod": True}, lambda x: x._replace(score_mod=None), "output"),
        ({"lse": True}, None, "gradient of q"),
    ],
)
def test_the_check_covers_each_option(as_on_a_gpu, option, spoil, fault):
    def attend(x):
        out, lse = torch_backend.attend(spoil(x) if spoil else x)
        return out, lse if spoil else lse.detach() + 0 * lse

    as_on_a_gpu.triton.attend = attend
    choice = choose(["triton", "torch"], [CALL._replace(heads=1, kv_heads=1, **option)])
    assert f"{fault} is off" in choice.passed_over["triton"]


def test_a_choice_of_blocks_is_checked_and_timed_except_in_decoding(as_on_a_gpu):
    as_on_a_gpu.triton.top_blocks = lambda x: torch_backend.top_blocks(x._replace(q=-x.q))
    q, zero = torch.randn(1, 2, 2, 8), torch.zeros(1, 2, dtype=torch.long)
    options = {"size": 4, "picks": 1}
    with pytest.raises(ZooError, match="chooses other blocks"):
        top_blocks(q, q, **options, starts=zero, positions=zero, kernel="triton")
    top_blocks(q.requires_grad_(), q, **options, starts=zero, positions=zero)
    with mock.patch.object(selection, "_choose", None):
        top_blocks(q[:, :1], q, **options, starts=zero[:, :1], positions=zero[:, :1])


def test_auto_takes_the_fastest_that_passes_and_remembers_it(as_on_a_gpu, monkeypatch):
    as_on_a_gpu.triton.decline = lambda call: 1 / 0
    monkeypatch.setattr(trials, "seconds", lambda name, *_: {"xformers": 1.0, "torch": 1.5}[name])
    choice = choose("auto", [CALL])
    assert choice.name == "xformers"
    assert choice.passed_over == {
        "triton": "it raised ZeroDivisionError: division by zero",
        "torch": "it takes 1.50× as long",
    }
    selection._choose.cache_clear()  # as in a new process
    monkeypatch.setattr(trials, "seconds", None)
    monkeypatch.setattr(checking, "check", None)
    assert choose("auto", [CALL]) == choice


def test_a_score_mod_on_a_gpu_is_not_checked_from_inside_the_compiler(monkeypatch):
    from zoo.kernels.tracing import choose_once

    monkeypatch.setattr(selection.verdicts, "fault", None)
    call = {"sizes": [4, 2, 16, 0, 16], "rule": [], "score_mod": True}
    assert choose_once("auto", torch.device("cuda"), torch.float16, **call) == "torch"
    with pytest.raises(ZooError, match="cannot run a score_mod"):
        choose_once("xformers", torch.device("cuda"), torch.float16, **call)


def test_a_fault_in_any_tuning_fails_the_check(as_on_a_gpu):
    as_on_a_gpu.triton.tunings = lambda call: [
        nullcontext(),
        mock.patch.object(as_on_a_gpu.triton, "attend", wrong_gradient),
    ]
    assert "gradient of k is off" in choose(["triton", "torch"], [CALL]).passed_over["triton"]


@pytest.mark.parametrize("option", [{"routing": Routing(512, 4)}, {"gathered": 16}], ids=str)
@pytest.mark.parametrize(("share", "free_gib"), [(1 / 8, 14), (1.0, 1)], ids=["limit", "full"])
def test_the_check_fits_the_memory_that_a_run_has_left(monkeypatch, option, share, free_gib):
    """A card of 24 GiB, of which this run holds 2. Either way it can have 1 more."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * 2**30, 24 * 2**30))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: share)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2 * 2**30)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2 * 2**30)
    sample, scores = trials.sample, []

    def on_the_cpu(call, *sizes):
        return sample(call._replace(device=CALL.device), *sizes)

    def count_scores(name, x, *_, **__):
        scores.append(x.q.shape[:3].numel() * x.k.size(1))

    monkeypatch.setattr(trials, "sample", on_the_cpu)
    monkeypatch.setattr(trials, "disagreement", count_scores)
    checking.check("torch", CALL._replace(device=torch.device("cuda"), heads=128, **option))
    assert 2**28 < max(scores) * 64 <= 2**30  # eight float64 numbers for each score


def test_running_out_of_memory_in_a_timing_is_not_fatal(as_on_a_gpu, monkeypatch):
    def seconds(name, *_):
        if name != "xformers":
            raise torch.OutOfMemoryError
        return 1.0

    monkeypatch.setattr(trials, "seconds", seconds)
    choice = choose("auto", [CALL])
    assert choice.name == "xformers"
    assert set(choice.passed_over.values()) == {"timing it ran out of memory"}


@pytest.mark.parametrize("grad", [False, True])
def test_only_what_needs_gradients_is_timed(as_on_a_gpu, monkeypatch, grad):
    timed = set()
    monkeypatch.setattr(checking, "check", lambda *_: None)
    monkeypatch.setattr(trials, "seconds", lambda _, call, *size: timed.add(call) or 1.0)
    q, k, v = (x.requires_grad_() for x in trials.sample(CALL, 1, 8)[:3])
    with torch.set_grad_enabled(grad):
        attention(q, k, v, scale=1.0, routing=Routing(2, 2))
        attend_gathered(q, k, v, torch.zeros(1, 8, 1, dtype=torch.long), scale=1.0)
    assert len(timed) == (3 if grad else 0)  # choosing blocks, attending to them, and gathering


def test_inference_takes_the_first_that_passes_and_asks_once(as_on_a_gpu, monkeypatch):
    check = mock.Mock(side_effect=lambda name, _: "it is wrong" if name == "triton" else None)
    monkeypatch.setattr(checking, "check", check)
    for length in 100, 1000:
        assert choose("auto", [CALL._replace(inference=True)], length=length).name == "torch"
    assert check.call_count == 2


def test_a_back_end_that_fails_while_it_is_timed_is_passed_over(as_on_a_gpu, monkeypatch):
    times = {"torch": 1.0}
    monkeypatch.setattr(checking, "check", lambda *_: None)
    monkeypatch.setattr(trials, "seconds", lambda name, *_: times[name])
    choice = choose("auto", [CALL])
    assert choice.name == "torch"
    assert choice.passed_over["triton"] == "timing it raised KeyError: 'triton'"
    times.clear()
    with pytest.raises(ZooError, match="torch cannot, as timing it raised KeyError"):
        choose("auto", [CALL], length=64)


def test_the_verdict_is_reached_outside_the_compiled_graph(as_on_a_gpu, monkeypatch):
    checked = []
    monkeypatch.setattr(checking, "check", lambda *trial: checked.append(trial))
    monkeypatch.setattr(backends, "backend", lambda name: torch_backend)
    q, k, v = trials.sample(CALL, 1, 8)[:3]
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="eager")
    got = compiled(q, k, v, scale=0.5, kernel="torch")
    assert checked == [("torch", CALL._replace(inference=True))]
    torch.testing.assert_close(got, attention(q, k, v, scale=0.5, kernel="reference"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(8, 4, 16)}, r"\[batch, time, heads, width\]"),
        ({"q": torch.zeros(1, 9, 4, 16)}, "do not fit"),
        ({"q": torch.zeros(1, 8, 4, 12)}, "12 wide, but keys are 16"),
        ({"v": torch.zeros(1, 8, 2, 16).half()}, "same dtype"),
        ({"k_shared": torch.zeros(1, 8, 4)}, "k_shared must be"),
        ({"positions": torch.zeros(8)}, "positions must be"),
        ({"positions": torch.zeros(1, 8)}, "integers"),
        ({"window": 0}, "window must be"),
        ({"window": 2.5}, "window must be"),
        ({"window": 4, "routing": Routing(4, 2)}, "window cannot be combined"),
        ({"window": 4, "chosen": BLOCKS}, "window cannot be combined"),
        ({"routing": Routing(4, 2), "chosen": BLOCKS}, "not both"),
        ({"chosen": BLOCKS.numbers}, "must be Blocks"),
        ({"chosen": BLOCKS._replace(size=0)}, "chosen.size must be"),
        ({"chosen": Blocks(BLOCKS.numbers.float(), 4)}, "integers"),
        ({"chosen": Blocks(BLOCKS.numbers.expand(-1, -1, 3, -1), 4)}, "a divisor of 4"),
        ({"sink": torch.zeros(2)}, r"sink must be \[4\]"),
        ({"score_mod": 1.0}, "must be a function"),
        ({"score_mod": lambda score, *_: 1.0}, "must return a tensor"),
        ({"score_mod": lambda s, b, h, t, u: s if t > u else -s}, "torch.where"),
        ({"kernel": "trition"}, "Did you mean 'triton'"),
        ({"kernel": []}, "empty list"),
    ],
)
def test_bad_calls_are_refused(change, message):
    q, k, v = trials.sample(CALL, 1, 8)[:3]
    with pytest.raises(ZooError, match=message):
        attention(**{"q": q, "k": k, "v": v, "scale": 1.0} | change)
