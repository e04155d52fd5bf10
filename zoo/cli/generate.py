"""zoo generate. Under torchrun, the model is split over the processes."""

import json
import os
import sys
from argparse import Namespace
from itertools import chain

import torch

from zoo.cli.options import add_model_options, load_model, ready_device
from zoo.cli.parser import Parser
from zoo.data.streaming import text_pieces
from zoo.errors import ZooError
from zoo.model import Transformer, tensor_parallel


def main(command: str, args: list[str]) -> None:
    parser = Parser(
        "zoo generate", description="Continue one prompt as it streams, or several as JSON Lines."
    )
    add_model_options(parser)
    parser.add_argument(
        "--prompt",
        action="append",
        required=True,
        help="text, or - for standard input; repeat it for a batch",
    )
    parser.add_argument("--max_new_tokens", type=int, default=128, metavar="N")
    parser.add_argument(
        "--temperature", type=float, default=1.0, help="0 takes the likeliest token"
    )
    parser.add_argument("--top_k", type=int, metavar="K")
    parser.add_argument("--top_p", type=float, metavar="P")
    parser.add_argument("--seed", type=int)
    parser.add_argument(
        "--stop", type=int, nargs="*", metavar="ID", help="default: the end-of-text token"
    )
    parser.add_argument("--prefill_chunk", type=int, default=2048, metavar="N")
    given = parser.parse(args)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "LOCAL_RANK" not in os.environ:
        _generate(load_model(given), given, speaks=True)
        return
    device, _ = ready_device(given)
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        model = tensor_parallel(load_model(given, move=False)).to(device)
        _generate(model, given, speaks=torch.distributed.get_rank() == 0)
    finally:
        torch.distributed.destroy_process_group()


def _generate(model: Transformer, given: Namespace, speaks: bool) -> None:
    if (tokenizer := model.tokenizer) is None:
        raise ZooError(f"{given.source} has no tokenizer. Give ids to model.generate in Python.")
    texts = [sys.stdin.read() if text == "-" else text for text in given.prompt]
    if model.ranks > 1:  # only one process gets the standard input
        torch.distributed.broadcast_object_list(texts)
    prompts = [tokenizer.encode_prompt(text) for text in texts]
    options = {
        key: getattr(given, key)
        for key in ("temperature", "top_k", "top_p", "seed", "stop", "prefill_chunk")
    }
    if len(prompts) > 1:
        rows = model.generate(prompts, given.max_new_tokens, **options)
        for text, prompt, new in zip(texts, prompts, rows, strict=True):
            line = {"prompt": text, "text": "".join(text_pieces(tokenizer, prompt, new))}
            if speaks:
                print(json.dumps(line, ensure_ascii=False))
        return
    ids = (
        token
        for (token,) in model.stream(prompts, given.max_new_tokens, **options)
        if token is not None
    )
    for piece in chain(texts, text_pieces(tokenizer, prompts[0], ids), ["\n"]):
        if speaks:
            print(piece, end="", flush=True)
