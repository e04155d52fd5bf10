"""Measure one kind of work for one variant, kernel and size."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from zoo import kernels
from zoo.errors import ZooError, first_line
from zoo.kernels import Kernel
from zoo.kernels.delta import selection as delta
from zoo.model import Architecture, Transformer, parallel
from zoo.model.decoding.cache import row_bytes
from zoo.model.measuring import timing
from zoo.model.measuring.cost import bytes_read, measure
from zoo.model.surveying.survey import survey

Row = dict[str, Any]
WORKS = "train", "prefill", "decode"


@dataclass(frozen=True)
class Case:
    """With `shards`, the work is one rank's, without the sums between ranks."""

    work: Literal["train", "prefill", "decode"]
    architecture: Architecture
    kernel: Kernel
    length: int
    batch: int
    device: torch.device
    dtype: torch.dtype
    shards: int = 1
    documents: bool = False
    compiled: bool = False
    recompute: bool = False

    def measure(self, budget: float) -> Row:
        """The case's row. One that cannot run says why under `skipped`."""
        row = {key: getattr(self, key) for key in ("work", "length", "batch", "shards")}
        row["kernel"] = self.kernel if isinstance(self.kernel, str) else ", ".join(self.kernel)
        row |= {"variant": "-".join(self.architecture.variants), "label": self.architecture.label}
        try:
            model = Transformer(self.architecture, kernel=self.kernel)
            if self.shards > 1:
                parallel.shard(model, 0, self.shards)
            model.to(self.device, torch.float32 if self.work == "train" else self.dtype)
            row |= (
                self._decode(model, budget) if self.work == "decode" else self._pass(model, budget)
            )
            return row | {
                "tokens_per_s": row["tokens"] / row["seconds"],
                "ran_on": self._ran_on(model),
            }
        except (ZooError, torch.OutOfMemoryError) as reason:
            return row | {"skipped": first_line(reason)}

    def _pass(self, model: Transformer, budget: float) -> Row:
        flops = measure(self.architecture, self.length).flops_per_token
        held = sum(weight.nbytes for weight in model.parameters())
        if self.work == "train":
            model.recompute = self.recompute
            if self.compiled:
                torch.compiler.reset()
                model.compile_blocks()
            work = timing.training_step(model, self.batch, self.length, self.dtype, self.documents)
            held *= 3  # with AdamW's two moments
        else:
            work = timing.prefill(model.eval(), self.batch, self.length)
            flops = flops / 3 - 2 * model.head_weight.numel()  # only the last token has logits
        seconds, tokens = timing.seconds(work, self.device, budget), self.batch * self.length
        # Masks skip an unknown share of the pairs, and a shard's share of the work is not counted.
        counted = self.shards == 1 and not (self.documents and self.work == "train")
        peak = timing.peak_flops(self.device, self.dtype)
        return {
            "seconds": seconds,
            "tokens": tokens,
            "peak_bytes": held + timing.extra_memory(work, self.device),
            "share_of_peak": flops * tokens / seconds / peak if counted else None,
        }

    def _decode(self, model: Transformer, budget: float) -> Row:
        work, cache = timing.decoding_step(model.eval(), self.batch, self.length)
        seconds = timing.seconds(work, self.device, budget)
        layers = [layer.facts for layer in cache.layers]
        cache_bytes = self.batch * row_bytes(layers, self.length)
        model.routed = cache.routed  # a step reads as it is routed, whatever the prompt was
        reading = layers if cache.routed else survey(model)
        read = self.batch * sum(bytes_read(facts, self.length) for facts in reading)
        weights = sum(weight.nbytes for weight in model.parameters())
        return {
            "seconds": seconds,
            "tokens": self.batch,
            "peak_bytes": weights + cache_bytes + timing.extra_memory(work, self.device),
            "cache_bytes": cache_bytes,
            "cache_bytes_per_s": read / seconds,
            "share_of_peak": read / seconds / timing.peak_bandwidth(self.device),
        }

    def _ran_on(self, model: Transformer) -> str:
        decoding, documents = self.work == "decode", self.documents and self.work == "train"
        layers = survey(model)
        calls = (call for layer in layers for call in layer.calls)
        work: dict[str, Any] = {"decoding": decoding, "documents": documents}
        alike = {
            c._replace(dtype=self.dtype, inference=self.work != "train", **work) for c in calls
        }
        names = {
            kernels.choose(self.kernel, [c], batch=self.batch, length=self.length).name
            for c in alike
        }
        for call in (call for layer in layers for call in layer.delta_calls):
            call = call._replace(dtype=self.dtype, documents=documents)
            names.add("reference" if decoding else delta.choose(self.kernel, call).name)
        return ", ".join(sorted(names)) or "its own"
