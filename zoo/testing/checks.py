"""What every design must do. Each check says what it saw, or raises `Failed` or `Declined`."""

import io
from dataclasses import replace

import torch
from torch import Tensor

from zoo.kernels import KERNELS
from zoo.kernels.selection import obstacle
from zoo.model import Architecture
from zoo.model.checking import checks
from zoo.model.checking.checks import Check
from zoo.model.checking.subject import SHORT, Declined, Failed, Subject, in_pieces
from zoo.model.network import Network
from zoo.model.surveying.survey import survey
from zoo.model.weights import load_weights

_DEEP = 13  # layers: past the periods of 2, 3, 4, 6 and 12 that designs have


def _also_routed(check: Check) -> Check:
    """Check the design as it is, and then with MoBA's routing in the layers that take it."""

    def both(subject: Subject) -> str:
        detail = check(subject)
        try:
            routed = checks.with_option(subject, routing={"block_size": 4, "top_k": 3})
        except Declined:
            return detail
        try:
            check(routed)
        except Failed as reason:
            raise Failed(f"with routing, {reason}") from reason
        return detail

    return both


def gradients(subject: Subject) -> str:
    unreached: list[str] | None = None
    for model, length in subject.cases():  # some weights serve only long sequences
        grads = _gradients(model.train(), subject.tokens(2 if length == SHORT else 1, length))
        for name, grad in grads.items():
            if not grad.isfinite().all():
                raise Failed(f"the gradient of {name} is not finite")
        if length == SHORT:
            _require_recomputable(subject, model)
        unreached = [name for name in unreached or grads if not grads[name].any()]
        if not unreached:
            return f"all {len(grads)} parameters get one"
    assert unreached
    hint = ". A router learns through ctx.add_loss." if ".router." in unreached[0] else ""
    raise Failed(f"{unreached[0]} gets no gradient{hint}")


def _require_recomputable(subject: Subject, model: Network) -> None:
    tokens, grads = subject.tokens(1, 13), []
    for recompute in (False, True):
        model.recompute = recompute
        grads.append(_gradients(model.eval(), tokens))
    for name, kept in grads[0].items():
        what = f"gradients of {name} with and without activation checkpointing"
        subject.same(grads[1][name], kept, what, "Does a layer keep state between calls?")


def bf16(subject: Subject) -> str:
    model, tokens = subject.model(subject.shrunk), subject.tokens(2, 21)
    with torch.autocast(subject.device.type, torch.bfloat16), torch.enable_grad():
        total = model(tokens, targets=tokens).total
    if not all(grad.isfinite().all() for grad in _gradients_of(total, model).values()):
        raise Failed("a gradient is not finite under autocast")
    if not in_pieces(model.bfloat16(), tokens, [19, 1, 1]).isfinite().all():
        raise Failed("decoded logits are not finite in a cast model")
    worst = max(checks.half_precision(subject, torch.bfloat16, cast) for cast in (False, True))
    return f"logits within {worst:.1%} of float32's, up to {max(subject.length, SHORT):,} tokens"


def depth(subject: Subject) -> str:
    layers = max(subject.architecture.n_layers, _DEEP)
    model = subject.model(replace(subject.architecture, n_layers=layers))
    tokens = subject.tokens(1, 4)
    model(tokens[:, :1])
    what = f"decoded and full logits of {layers} layers"
    return subject.same_logits(
        in_pieces(model, tokens, [1, 2, 1]), model, lambda: model(tokens), what
    )


def compilation(subject: Subject) -> str:
    model, tokens = subject.model(subject.shrunk), subject.tokens(2, 13)
    eager = _gradients(model, tokens)
    torch.compiler.reset()
    for block in model.blocks:  # the graph is what is checked: generating C++ would take a minute
        block.compile(fullgraph=True, backend="aot_eager")
    try:
        compiled = _gradients(model, tokens)
    finally:
        torch.compiler.reset()
    for name in eager:
        subject.same(compiled[name], eager[name], f"compiled and eager gradients of {name}")
    return "one graph per block, with the same gradients"


def checkpoint(subject: Subject) -> str:
    model, tokens, file = subject.model(), subject.tokens(1, SHORT), io.BytesIO()
    torch.save({"design": model.architecture.to_dict(), "weights": model.state_dict()}, file)
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    loaded = Network(Architecture.from_dict(saved["design"]), seed=1, kernel=model.kernel)
    load_weights(loaded.to(subject.device).eval(), saved["weights"].items())
    hint = "Is a tensor neither a parameter nor a persistent buffer?"
    what = "logits before saving and after loading"
    return subject.same(loaded(tokens), model(tokens), what, hint)


def kernels(subject: Subject) -> str:
    model, tokens = subject.model(subject.shrunk), subject.tokens(1, 21)
    calls = {call for layer in survey(model) for call in layer.calls}
    if not calls:
        raise Declined("it uses no attention kernel")
    usable = [name for name in KERNELS if not any(obstacle(name, call) for call in calls)]
    grads = {}
    for kernel in usable:
        model.kernel = kernel
        grads[kernel] = _gradients(model, tokens)
    for kernel in usable:
        for name, exact in grads["reference"].items():
            what = f"gradients of {name} on {kernel} and on reference"
            subject.same(grads[kernel][name], exact, what)
    return f"{', '.join(usable)} agree"


def shards(subject: Subject) -> str:
    gated = subject.architecture.varied(lambda _: {"output_gate": True})
    return checks.shards(replace(subject, architecture=gated))


CHECKS: dict[str, Check] = {
    "causality": _also_routed(checks.causality),
    "batch_rows": checks.batch_rows,
    "gradients": gradients,
    "decoding": _also_routed(checks.decoding),
    "documents": _also_routed(checks.documents),
    "routing": checks.routing,
    "window": checks.window,
    "bf16": bf16,
    "depth": depth,
    "compilation": compilation,
    "checkpoint": checkpoint,
    "kernels": kernels,
    "shards": shards,
}


@torch.enable_grad()
def _gradients(model: Network, tokens: Tensor) -> dict[str, Tensor]:
    return _gradients_of(model(tokens, targets=tokens.roll(1)).total / tokens.numel(), model)


def _gradients_of(loss: Tensor, model: Network) -> dict[str, Tensor]:
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with torch.enable_grad():
        grads = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, grads, strict=True))
