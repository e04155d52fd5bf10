"""Kimi Delta Attention, arXiv 2510.26692.

Gated DeltaNet with heads of width `h`, in which each row of the memory `S` decays at its own rate.
Both gates have rank `h`.

    [q | k | v] = silu(conv(W x))      q = unit(q) / √h      k = unit(k)
    β = sigmoid(Wb x)                  α = exp(−exp(a_log) · softplus(Wf₂ Wf₁ x + dt_bias))
    S ← diag(α) S                      S ← S + β k (v − Sᵀk)ᵀ
    heads = norm(Sᵀq) · sigmoid(Wg₂ Wg₁ x)

Cache: nothing for each token. In all, H·h² in float32, and 3(taps − 1)·H·h.
"""

from torch import Tensor, nn

from zoo.attention.contract import linear
from zoo.attention.division import undivided
from zoo.attention.gdn import GDN
from zoo.attention.site import Site


class KDA(GDN):
    """Kimi Delta Attention.

    Args:
        taps: The tokens that the convolution sees. Default: 4.
    """

    paper = "arXiv 2510.26692"

    def __init__(self, site: Site, taps: int | None = None) -> None:
        super().__init__(site, taps=taps)

    def add_gates(self) -> int:
        d, heads, h = self.site.d_model, self.site.n_heads, self.site.head_dim
        self.decay_down, self.decay_up = undivided(linear(d, h)), undivided(linear(h, heads * h))
        self.gate_down, self.gate_up = undivided(linear(d, h)), undivided(linear(h, heads * h))
        return self.decay_up.out_features

    def gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.decay_up(self.decay_down(x)), self.gate_up(self.gate_down(x)).sigmoid()

    def gates_by_head(self) -> tuple[nn.Linear, ...]:
        return self.decay_up, self.gate_up

    def open_gate(self, constant: Tensor) -> None:
        """Nothing to do: with small weights, the sigmoid is near a half for all tokens."""
