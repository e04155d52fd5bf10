"""What every variant must do. Each check says what it saw, or raises `Failed` or `Declined`."""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from zoo.attention.contract import CannotShard
from zoo.errors import ZooError
from zoo.kernels import KERNELS
from zoo.kernels.selection import obstacle
from zoo.model import Architecture, Cache, RoutingPolicy, Transformer
from zoo.model.causality import SHORT_BLOCKS, leak, randomised
from zoo.model.survey import honours_masks, survey
from zoo.model.weights import load_weights


class Failed(Exception):
    pass


class Declined(Exception):
    """The variant does without an optional ability, and the zoo will refuse to use it so."""


def causality(shape: Architecture) -> str:
    for model, how in _full_and_routed(shape):
        if reason := leak(model):
            raise Failed(f"{reason}{how}")
    return "later tokens change no earlier output"


def batch_rows(shape: Architecture) -> str:
    model, tokens = _model(shape), _tokens(shape, 3, 21)
    alone = torch.cat([model(row[None]) for row in tokens])
    return _same(model(tokens), alone, "a row's logits in a batch and alone")


def gradients(shape: Architecture) -> str:
    grads = _gradients(_model(shape).train(), _tokens(shape, 2, 21))
    for name, grad in grads.items():
        if not grad.isfinite().all():
            raise Failed(f"the gradient of {name} is not finite")
        if not grad.any():
            raise Failed(f"{name} gets no gradient")
    return f"all {len(grads)} parameters get one"


def decoding(shape: Architecture) -> str:
    tokens = _tokens(shape, 2, 21)
    for model, how in _full_and_routed(shape):
        whole = model(tokens)
        _same(_in_pieces(model, tokens, [9, 5, 7]), whole, f"chunked and whole prompts{how}")
        _same(_in_pieces(model, tokens, [5, *[1] * 16]), whole, f"decoded and full logits{how}")
        if honours_masks(model):
            padded = _in_pieces(model, tokens, [9, *[1] * 12], padding=[0, 6])[1:, 6:]
            _same(padded, model(tokens[1:, 6:]), f"a short prompt in a batch and alone{how}")
    return "cached logits equal the full pass"


def documents(shape: Architecture) -> str:
    _require_masks(shape)
    lengths, tokens = [5, 15, 1], _tokens(shape, 1, 21)
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    for model, how in _full_and_routed(shape):
        separate = torch.cat([model(part) for part in tokens.split(lengths, dim=1)], dim=1)
        _same(model(tokens, positions), separate, f"packed and separate documents{how}")
    return "packed documents equal separate ones"


def routing(shape: Architecture) -> str:
    _require_masks(shape)
    tokens = _tokens(shape, 1, 16)
    everything = _model(shape, RoutingPolicy(4, 4))(tokens)
    _same(everything, _model(shape)(tokens), "routing to every block and full attention")
    local, changed = _model(shape, RoutingPolicy(4, 1)), tokens.clone()
    changed[:, :4] = (changed[:, :4] + 1) % local.vocab_size
    what = "with top_k 1, later blocks' logits before and after changing the first block"
    _same(local(tokens)[:, 4:], local(changed)[:, 4:], what)
    return "only the chosen blocks are read"


def bf16(shape: Architecture) -> str:
    model, tokens = _model(shape), _tokens(shape, 2, 21)
    exact = model(tokens)
    with torch.autocast("cpu", torch.bfloat16):
        mixed, total = model(tokens), model(tokens, targets=tokens)[0]
    if not all(grad.isfinite().all() for grad in _gradients_of(total, model).values()):
        raise Failed("a gradient is not finite under autocast")
    cast = _in_pieces(model.bfloat16(), tokens, [20, 1])
    worst = max(
        ((logits - exact).norm() / exact.norm()).nan_to_num(torch.inf).item()
        for logits in (mixed, cast)
    )
    if worst > 0.08:
        raise Failed(f"logits are {worst:.0%} away from float32's")
    return f"logits within {worst:.1%} of float32's"


def compilation(shape: Architecture) -> str:
    model, tokens = _model(shape), _tokens(shape, 2, 21)
    eager = _gradients(model, tokens)
    torch.compiler.reset()
    for block in model.blocks:  # the graph is what is checked: generating C++ would take a minute
        block.compile(fullgraph=True, backend="aot_eager")
    try:
        compiled = _gradients(model, tokens)
    finally:
        torch.compiler.reset()
    for name in eager:
        _same(compiled[name], eager[name], f"compiled and eager gradients of {name}")
    return "one graph per block, with the same gradients"


def checkpoint(shape: Architecture) -> str:
    model, tokens, file = _model(shape), _tokens(shape, 1, 21), io.BytesIO()
    torch.save({"shape": model.architecture.to_dict(), "weights": model.state_dict()}, file)
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    loaded = Transformer(Architecture.from_dict(saved["shape"]), seed=1, kernel="torch").eval()
    load_weights(loaded, saved["weights"].items())
    loaded.routed = model.routed
    hint = " Is a tensor neither a parameter nor a persistent buffer?"
    return _same(loaded(tokens), model(tokens), "logits before saving and after loading", hint)


def kernels(shape: Architecture) -> str:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, tokens = _model(shape).to(device), _tokens(shape, 1, 21).to(device)
    calls = {call for layer in survey(model) for call in layer.calls}
    if not calls:
        raise Declined("it does its own scoring")
    usable = [name for name in KERNELS if not any(obstacle(name, call) for call in calls)]
    grads = {}
    for kernel in usable:
        model.kernel = kernel
        grads[kernel] = _gradients(model, tokens)
    for kernel in usable:
        for name, exact in grads["reference"].items():
            _same(grads[kernel][name], exact, f"gradients of {name} on {kernel} and on reference")
    return f"{', '.join(usable)} agree"


def shards(shape: Architecture) -> str:
    model = _model(replace(shape, output_gate=True))
    layer, ctx = model.blocks[0].attention, model.contexts(_tokens(shape, 2, 21))[0]
    x, degrees = torch.randn(2, 21, shape.d_model), []
    for ranks in (2, 4):
        try:
            parts = [layer.shard(rank, ranks) for rank in range(ranks)]
        except CannotShard as reason:
            raise Declined(str(reason)) from reason
        except ZooError:  # this degree does not divide
            continue
        total = torch.stack([part(x, ctx)[0] for part in parts]).sum(dim=0)
        _same(total, layer(x, ctx)[0], f"the sum of {ranks} shards and the whole layer")
        degrees.append(str(ranks))
    if not degrees:
        raise Declined("it divides by neither 2 nor 4 at this size")
    return f"{' and '.join(degrees)} shards sum to the whole"


CHECKS: dict[str, Callable[[Architecture], str]] = {
    check.__name__: check
    for check in (
        *(causality, batch_rows, gradients, decoding, documents, routing),
        *(bf16, compilation, checkpoint, kernels, shards),
    )
}


def _model(shape: Architecture, policy: RoutingPolicy | None = None) -> Transformer:
    model = randomised(replace(shape, routing=policy)).eval()
    model.routed = policy is not None  # even for a variant that is routed by default
    return model


def _full_and_routed(shape: Architecture) -> list[tuple[Transformer, str]]:
    full = _model(shape)
    routed = [(_model(shape, SHORT_BLOCKS), ", with routing")] if honours_masks(full) else []
    return [(full, ""), *routed]


def _require_masks(shape: Architecture) -> None:
    if not honours_masks(_model(shape)):
        raise Declined("it does its own scoring, and does not set honours_masks")


def _tokens(shape: Architecture, rows: int, length: int) -> Tensor:
    return torch.randint(shape.site(0).vocab_size, (rows, length))


def _in_pieces(
    model: Transformer, tokens: Tensor, sizes: list[int], padding: Sequence[int] | None = None
) -> Tensor:
    cache = Cache(model, len(tokens), tokens.size(1), padding)
    return torch.cat([model.extend(piece, cache) for piece in tokens.split(sizes, dim=1)], dim=1)


def _gradients(model: Transformer, tokens: Tensor) -> dict[str, Tensor]:
    return _gradients_of(model(tokens, targets=tokens.roll(1))[0] / tokens.numel(), model)


def _gradients_of(loss: Tensor, model: Transformer) -> dict[str, Tensor]:
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    grads = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, grads, strict=True))


def _same(got: Tensor, want: Tensor, what: str, hint: str = "") -> str:
    error = (got - want).abs().max().item()
    if not error <= 1e-4 * max(want.abs().max().item(), 0.01):
        raise Failed(f"{what} differ by {error:.2g}" + (hint and f".{hint}"))
    return f"{what} agree"
