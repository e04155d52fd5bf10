"""Benchmarks: a model's time and memory on random data, and the machine's peak rates."""

import os
import statistics
import time
from collections.abc import Callable
from functools import cache
from itertools import accumulate

import torch

from zoo.model.architecture import Architecture
from zoo.model.decoding.cache import Cache
from zoo.model.decoding.stepping import Stepper
from zoo.model.linears import linear
from zoo.model.optimizers import Optimization
from zoo.model.transformer import Transformer

Work = Callable[[], object]
MOST_REPEATS = 50


def now(device: torch.device) -> float:
    """The time once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def timings(work: Work, device: torch.device, budget: float = 1.0) -> list[float]:
    """Seconds for each of three runs or more, after a warm-up, within about `budget` seconds."""
    for _ in range(2):  # the heap still grows in the second
        work()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < budget and len(times) < MOST_REPEATS):
        began = now(device)
        work()
        times.append(now(device) - began)
    return times


def seconds(work: Work, device: torch.device, budget: float = 1.0) -> float:
    return statistics.median(timings(work, device, budget))


def extra_memory(work: Work, device: torch.device) -> int:
    """The most bytes of tensors that the work holds at once, beyond those that existed before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in changes), initial=0))


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest of a few large matrix products."""
    size = 8192 if device.type == "cuda" else 256 if dtype == torch.float16 else 1024
    generator = torch.Generator(device).manual_seed(0)
    a, b = torch.randn(2, size, size, generator=generator, device=device, dtype=dtype)
    return 2 * size**3 / min(timings(torch.no_grad()(lambda: linear(a, b)), device, budget=0.05))


@cache
def peak_bandwidth(device: torch.device) -> float:
    """Bytes per second, at best, of reading or of copying a tensor too large for any cache."""
    source, target = torch.ones(2, 2**27, device=device)
    read = min(timings(source.sum, device, budget=0.1))
    copy = min(timings(lambda: target.copy_(source), device, budget=0.1))
    return source.nbytes / min(read, copy / 2)


def training_step(
    model: Transformer, batch: int, length: int, dtype: torch.dtype, documents: bool = False
) -> Work:
    """Both passes, clipping and AdamW, in mixed precision, as a bare loop would run them."""
    device = model.device
    tokens, targets = torch.randint(model.vocab_size, (2, batch, length), device=device)
    positions = None
    if documents:  # the same four in every row, so that all variants get the same work
        cuts = [length * tenths // 10 for tenths in (1, 5, 7)]
        pieces = torch.arange(length, device=device).tensor_split(cuts)
        positions = torch.cat([piece - piece[:1] for piece in pieces]).repeat(batch, 1)
    optimizer = Optimization().build(model, dtype)

    def step() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            total = model(tokens, positions, targets).total
        (total / targets.numel()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def prefill(model: Transformer, batch: int, length: int) -> Work:
    prompts = torch.randint(model.vocab_size, (batch, length)).tolist()
    return lambda: model.generate(prompts, 1, temperature=0)


def decoding_step(model: Transformer, batch: int, context: int) -> tuple[Work, Cache]:
    """One more token per row, over a cache that is filled with noise to spare the prefill."""
    model.require_decoding(context)
    held = Cache(model, batch, (context + 2 * MOST_REPEATS) // 8 * 8)
    for layer in held.layers:
        for name in layer.facts.own:
            if layer.buffers[name].is_floating_point():
                layer.buffers[name].uniform_(-1, 1)
    noise = torch.rand(batch, held.capacity, device=model.device)
    ids = (model.vocab_size**noise - 1).long()  # Zipf's law, as in text
    if held.ids is not None:
        held.ids.copy_(ids)
    held.advance(context)
    held.finish_prompt(model)
    step, tokens = Stepper(model, held), ids[:, 0]
    return torch.inference_mode()(lambda: step(tokens).argmax(dim=-1).tolist()), held


def decode_seconds(architecture: Architecture, context: int, batch: int = 1) -> float:
    """Seconds per generated token with random weights: in bf16 on a GPU, if there is one."""
    model = Transformer(architecture).eval()
    if torch.cuda.is_available():
        model.to("cuda", torch.bfloat16)
    device = model.device
    return seconds(decoding_step(model, batch, context)[0], device, budget=0.05)
