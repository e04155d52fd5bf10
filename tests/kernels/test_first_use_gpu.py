"""The check at first use, on a GPU, for one call of each kind. The most used come first."""

import pytest
import torch

from zoo.kernels import Call, Routing, checking
from zoo.kernels.backends import backend

pytestmark = pytest.mark.gpu
GQA = Call(torch.device("cuda", 0), torch.bfloat16, 4, 2, 64, 0, 64)
MLA = GQA._replace(kv_heads=4, k_dim=128, shared_dim=64, v_dim=128)
STEP, BLOCKS = GQA._replace(decoding=True, documents=True), Routing(128, 8)
CALLS = {
    "dense": GQA,
    "routed": GQA._replace(kv_heads=4, k_dim=128, v_dim=128, routing=BLOCKS),
    "shared key": MLA._replace(documents=True),
    "window and sink": GQA._replace(kv_heads=4, window=128, lse=True),
    "gathered": MLA._replace(gathered=256, lse=True),
    "step": STEP,
    "tied step": STEP._replace(
        heads=16, kv_heads=1, k_dim=512, shared_dim=64, v_dim=512, tied=True
    ),
    "factored step": STEP._replace(factored=True),
    "routed step": STEP._replace(routing=BLOCKS),
    "gathered step": STEP._replace(gathered=256, lse=True),
    "score_mod": GQA._replace(score_mod=True),
}
DECLINED = {"triton": ["score_mod"], "xformers": ["score_mod", "window", "gathered"], "torch": []}
SERVED = [
    (name, kind)
    for name in ("triton", "torch", "xformers")
    for kind, call in CALLS.items()
    if not any(getattr(call, option) for option in DECLINED[name])
]


@pytest.mark.parametrize(("name", "kind"), SERVED)
def test_a_back_end_passes_its_check(name, kind):
    assert backend(name).decline(CALLS[kind]) is None
    assert checking.check(name, CALLS[kind]) is None
