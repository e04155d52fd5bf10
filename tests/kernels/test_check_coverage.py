"""The check at first use launches every compiled kernel that a real layer launches.

The host code runs as for an H100. Each launch is noted with what Triton would specialise its
kernel on, and is not carried out.
"""

from functools import cache
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import DESIGNS, random_model, random_tokens
from zoo.kernels import checking, reference, selection, trials
from zoo.kernels.delta import fla_backend
from zoo.kernels.delta import selection as delta_selection
from zoo.kernels.delta import trials as delta_trials
from zoo.model.decoding.cache import Cache

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime.jit import create_function_from_signature  # noqa: E402

from zoo.kernels import triton_backend  # noqa: E402
from zoo.kernels.triton_backend import gathering, launch  # noqa: E402

SIZE = {"n_layers": 1, "n_heads": 12, "head_dim": 32}
BLOCKS = {"block_size": 16, "top_k": 5}
LAYERS = {
    **{name: {"name": name} for name, routing in DESIGNS.values() if routing is None},
    **{f"{name}-routed": {"name": name, "routing": BLOCKS} for name in ("gqa", "mla", "tpa")},
    "moba": {"name": "moba", "routing": {"block_size": 160, "top_k": 2}},
    "mla-dsa": {"name": "mla", "routing": {"router": "dsa", "top_k": 130}},
    "gqa-dsa": {"name": "gqa", "routing": {"router": "dsa", "top_k": 5}, "sink": True},
    "gqa-msa": {"name": "gqa", "routing": BLOCKS | {"router": "msa"}},
    "gqa-window": {"name": "gqa", "window": 20, "sink": True},
    "tpa-window": {"name": "tpa", "window": 20},
}
DELTA_RULES = "gdn", "kda"


@cache
def binder(kernel):
    """Triton's own function from a launch's arguments to its specialisation."""
    if not isinstance(kernel, triton.JITFunction):
        kernel = triton.JITFunction(kernel.fn, **kernel.kwargs)
    target = triton.compiler.make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(kernel.signature, kernel.params, target)


def use(model, batch, length, packed):
    """Training, prefill in chunks, and decoding."""
    tokens = random_tokens(batch, length)
    positions = (torch.arange(length) % (length - 7)).expand(batch, -1) if packed else None
    model.train()(tokens, positions, tokens).total.backward()
    cache = Cache(model.eval(), batch, length + batch, [packed * row % 3 for row in range(batch)])
    for chunk in tokens.split([9, length - 11, 1, 1], dim=1):
        cache.extend(model, chunk)


@pytest.fixture
def seen(monkeypatch):
    """The launches, and the calls for which a check was asked."""
    seen = SimpleNamespace(launches=set(), calls=set())

    def start(self, tiling):
        sides = {"ROWS": tiling.rows, "STEP": tiling.step}
        specialisation = binder(self.kernel)(*self.arguments, **self.constants, **sides)[1]
        seen.launches.add((self.kernel.fn.__name__, tiling, repr(specialisation)))
        if self.kernel.fn.__name__ == "_top_blocks":  # the one result that is used as an index
            self.arguments[self.kernel.arg_names.index("numbers")].fill_(-1)

    for module in launch, gathering, triton_backend:
        monkeypatch.setattr(module, "INTERPRETED", False)
    monkeypatch.setattr(launch, "capability", lambda _: 90)
    monkeypatch.setattr(launch, "processors", lambda _: 16)  # so that a small batch fills them
    monkeypatch.setattr(launch, "_fastest", {})
    monkeypatch.setattr(launch.Launch, "start", start)
    monkeypatch.setattr(selection, "obstacle", lambda _, call: seen.calls.add(call))
    selection._choose.cache_clear()
    yield seen
    selection._choose.cache_clear()


def compare_nothing(monkeypatch):
    """No kernel ran, so the check's results are void. Without the reference it is fast, too."""
    outcomes = trials.outcomes
    monkeypatch.setattr(
        trials, "outcomes", lambda name, *rest: outcomes(name, *rest) if name == "triton" else {}
    )
    monkeypatch.setattr(trials, "_other_blocks", lambda *_: None)
    monkeypatch.setattr(trials, "excess_error", lambda *_: None)
    monkeypatch.setattr(reference, "decode", lambda x: (None, None))


@pytest.mark.parametrize("layer", [name for name in LAYERS if name not in DELTA_RULES])
def test_the_check_launches_what_a_layer_launches(seen, monkeypatch, layer):
    model = random_model(kernel="triton", **SIZE, **LAYERS[layer]).bfloat16()
    use(model, batch=1, length=171, packed=False)
    use(model, batch=17, length=32, packed=True)
    by_layer, seen.launches = seen.launches, set()
    assert {"_decode", "_gathered_forward"} & {name for name, *_ in by_layer}
    compare_nothing(monkeypatch)
    for call in seen.calls:
        assert checking.check("triton", call) is None
    assert not by_layer - seen.launches


@pytest.mark.parametrize("name", DELTA_RULES)
def test_the_check_gives_fla_what_a_layer_gives_it(monkeypatch, name):
    """Its kernels are compiled and tuned for each number of heads, width, dtype and option."""
    given, calls = [], set()

    def kernel(initial_state, cu_seqlens=None, **rest):
        tensors = {key: x for key, x in rest.items() if torch.is_tensor(x)}
        forms = {(key, x.dtype, x.shape[2:]) for key, x in tensors.items()}
        given.append(frozenset([*forms, initial_state.dtype, cu_seqlens is None]))
        return rest["v"] + sum(x.sum() for x in tensors.values()).to(rest["v"]), initial_state

    monkeypatch.setattr(fla_backend, "_kernel", lambda by_column: kernel)
    monkeypatch.setattr(delta_selection, "obstacle", calls.add)
    monkeypatch.setattr(delta_selection, "_choose", delta_selection._choose.__wrapped__)
    model = random_model(name, "auto", n_layers=1).bfloat16()
    for packed in False, True:
        use(model, batch=2, length=16, packed=packed)
    by_layer = set(given)
    given.clear()
    for call in calls:
        delta_trials.check_fla(call)
    assert len(by_layer) == 2
    assert by_layer <= set(given)
