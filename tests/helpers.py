"""What several test files share."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from zoo import attention
from zoo.model import Architecture, Transformer

ROOT = Path(__file__).parents[1]
every_variant = pytest.mark.parametrize("name", attention.names())
ROUTED = {"block_size": 4, "top_k": 2}
DSA, MSA = {"router": "dsa", "top_k": 5}, ROUTED | {"router": "msa"}
# A test holds that the others refuse routing.
ROUTABLE = [name for name in attention.names() if name not in ("csa", "gdn", "hca", "kda")]
UNSPLIT = "csa", "eg_mla", "hca"  # they refuse tensor parallelism
DESIGNS = {
    **{name: (name, None) for name in attention.names()},
    **{f"{name}-routed": (name, ROUTED) for name in ROUTABLE},
    "mla-dsa": ("mla", DSA),
    "gqa-msa": ("gqa", MSA),
}
every_design = pytest.mark.parametrize(("name", "routing"), DESIGNS.values(), ids=DESIGNS)


def random_model(name, kernel="torch", seed=0, **settings):
    """A tiny model whose attention matters: a fresh one's outputs are zero."""
    size = {
        "d_model": 40,
        "n_layers": 2,
        "n_heads": 8,
        "head_dim": 8,
        "ffn_dim": 24,
        "vocab_size": 50,
    }
    if name in ("gdn", "kda"):  # their norm of a nearly empty memory would magnify rounding
        size["norm_eps"] = 1e-2
    shape = Architecture.from_dict(size | settings | {"attention": name}).resolved(seq_len=64)
    model, generator = Transformer(shape, kernel=kernel), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + 0.2 * noise if weight.dim() == 1 else noise * weight.size(-1) ** -0.5)
    return model


def random_tokens(*shape, seed=0):
    return torch.randint(50, shape, generator=torch.Generator().manual_seed(seed))


def python(*args, check=True, **options):
    done = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def write_plugin(folder, package, source, **entry_points):
    """What pip would leave in site-packages for a one-module package."""
    info = folder / f"{package}-1.0.dist-info"
    info.mkdir(parents=True)
    (folder / f"{package}.py").write_text(source)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    lines = "".join(f"{name} = {package}:{cls}\n" for name, cls in entry_points.items())
    (info / "entry_points.txt").write_text(f"[zoo.attention]\n{lines}")
