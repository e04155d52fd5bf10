"""Any zoo model as a back end of EleutherAI's lm-evaluation-harness."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from zoo.errors import ZooError, require_positive, suggest
from zoo.interop.scoring import tokenizer_of
from zoo.model import Transformer
from zoo.model.decoding.batching import for_passes
from zoo.progress import progress_bar

try:
    from lm_eval import simple_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise ZooError(
        f"Tasks need lm-evaluation-harness: pip install 'attention-zoo[eval]'. ({error})"
    ) from error

Ids = list[int]
_GENERATION_SETTINGS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}


def run_tasks(
    model: Transformer,
    tasks: Sequence[str],
    seq_len: int,
    *,
    batch_size: int = 8,
    num_fewshot: int | None = None,
    limit: int | None = None,
) -> dict[str, dict[str, Any]]:
    """Each task's metrics. A task is one of the harness's names, or a YAML file."""
    require_positive(limit=limit)
    if num_fewshot is not None and num_fewshot < 0:
        raise ZooError(f"num_fewshot must be at least 0, not {num_fewshot}.")
    adapter = HarnessModel(model, seq_len, batch_size)
    with as_zoo_errors(tasks):
        report = simple_evaluate(
            adapter,
            tasks=list(tasks),
            task_manager=task_manager(tasks),
            num_fewshot=num_fewshot,
            limit=limit,
            log_samples=False,
        )
    return report["results"]


def task_manager(tasks: Sequence[str]) -> TaskManager:
    """The harness's loader for these tasks. An unknown name is refused."""
    names = [task for task in tasks if not Path(task).is_file()]
    manager = _manager(with_index=bool(names))
    for name in names:
        if name not in manager.all_tasks:
            near = get_close_matches(name, manager.all_tasks, n=1)
            hint = suggest(name, near) if near else "`lm-eval ls tasks` lists them."
            raise ZooError(f"'{name}' is neither a task nor a file. {hint}")
    return manager


@cache
def _manager(with_index: bool) -> TaskManager:
    return TaskManager(include_defaults=with_index)  # its index takes seconds to build


@contextmanager
def as_zoo_errors(tasks: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except ZooError:
        raise
    except (OSError, KeyError, TypeError, ValueError) as error:  # data out of reach, or invalid
        raise ZooError(f"The harness cannot run {', '.join(tasks)}: {error}") from error


class HarnessModel(TemplateLM):
    """Pass this as `model` to `lm_eval.simple_evaluate`.

    Args:
        model: A loaded model, with its tokenizer.
        seq_len: The most tokens that it reads at once. Longer contexts lose their beginning.
        batch_size: Sequences per forward pass.
    """

    def __init__(self, model: Transformer, seq_len: int, batch_size: int = 8) -> None:
        super().__init__()
        require_positive(**{"data.seq_len": seq_len, "data.batch_size": batch_size})
        model.require_scoring(seq_len)
        self.model, self.seq_len, self.batch_size = model, seq_len, batch_size
        self._tokenizer, self._device = tokenizer_of(model), model.device

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        bos_id = self._tokenizer.bos_id
        return self.eot_token_id if bos_id is None else bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Ids:
        plain = add_special_tokens is False
        return self._tokenizer.encode(string) if plain else self._tokenizer.encode_prompt(string)

    def loglikelihood_rolling(self, requests: list[Instance], **_: Any) -> list[float]:
        windows = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens([(None, *w) for each in windows for w in each]))
        return [sum(log_p for log_p, _ in islice(scores, len(each))) for each in windows]

    def generate_until(self, requests: list[Instance], **_: Any) -> list[str]:
        alike = defaultdict(list)
        for request in requests:
            alike[repr(request.args[1])].append(request)
        answers: dict[int, str] = {}
        for group in alike.values():
            settings = normalize_gen_kwargs(group[0].args[1])
            for batch in self._batches(group, lambda request: len(request.args[0]), "Generating"):
                texts = self._complete([request.args[0] for request in batch], settings)
                answers |= zip(map(id, batch), texts, strict=True)
        return [answers[id(request)] for request in requests]

    def _encode_pair(self, context: str, continuation: str) -> tuple[Ids, Ids]:
        """The whole text's tokens. One that spans the join belongs to the answer.

        The harness cuts at the context's number of tokens, which drops such a token's letters.
        """
        whole, alone = self.tok_encode(context + continuation), self.tok_encode(context.rstrip())
        shared = 0
        while shared < min(len(whole), len(alone)) and whole[shared] == alone[shared]:
            shared += 1
        return whole[:shared], whole[shared:]

    @torch.inference_mode()
    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, Ids, Ids]], **_: Any
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would give it."""
        by_input = defaultdict(list)  # one-token answers to a question share a forward pass
        for index, (texts, context, answer) in enumerate(requests):
            if not answer:  # it would score as certain
                raise ZooError(f"The answer {texts[1]!r} has no tokens, so it cannot be scored.")
            self._require_room(len(answer) - 1, "An answer")
            whole = (context or [self.prefix_token_id]) + answer
            by_input[tuple(whole[-self.seq_len - 1 : -1])].append((index, answer))
        scores = {}
        passes = (
            [batch[n] for n in group]
            for batch in self._batches(by_input, len, "Scoring")
            for group in for_passes(list(map(len, batch)), self._device)
        )
        for rows in passes:
            # Padding comes last, where no causal model's earlier outputs can see it.
            tokens = pad_sequence([torch.tensor(row) for row in rows], True).to(self._device)
            hidden, _ = self.model.hidden(tokens, self.model.contexts(tokens))
            for row, states in zip(rows, hidden, strict=True):
                for index, answer in by_input[row]:
                    wanted = torch.tensor(answer, device=self._device)
                    last = states[len(row) - len(answer) : len(row)]
                    logits = self.model.logits(last).float()
                    log_p = -F.cross_entropy(logits, wanted, reduction="sum").item()
                    scores[index] = log_p, torch.equal(logits.argmax(dim=1), wanted)
        return [scores[index] for index in range(len(requests))]

    def _windows(self, text: str) -> list[tuple[Ids, Ids]]:
        ids = self.tok_encode(text)
        windows = get_rolling_token_windows(ids, self.prefix_token_id, self.seq_len, context_len=1)
        return [make_disjoint_window(window) for window in windows]

    def _complete(self, texts: list[str], settings: Mapping[str, Any]) -> list[str]:
        if unknown := settings.keys() - _GENERATION_SETTINGS:
            raise ZooError(
                f"The task generates with {', '.join(sorted(unknown))}, which zoo lacks."
            )
        most, until = settings["max_gen_toks"], [end for end in settings["until"] if end]
        self._require_room(most, "The task's max_gen_toks")
        room = self.seq_len - most
        prompts = [self.tok_encode(text)[-room:] or [self.prefix_token_id] for text in texts]
        sampling: dict[str, Any] = {"temperature": 0}
        if settings["do_sample"]:
            sampling = {key: settings.get(key) or None for key in ("top_k", "top_p")}  # 0 is off
            sampling["temperature"] = settings.get("temperature", 1)
        new: list[Ids] = [[] for _ in prompts]
        going = set(range(len(prompts)))
        for step in self.model.stream(prompts, most, stop=self._tokenizer.stop_ids, **sampling):
            for row in list(going):
                if (token := step[row]) is not None:
                    new[row].append(token)
                text = self._tokenizer.decode(new[row])
                if token is None or any(end in text for end in until):
                    going.remove(row)
            if not going:
                break
        return [postprocess_generated_text(self._tokenizer.decode(ids), until, None) for ids in new]

    def _batches[Item](
        self, items: Iterable[Item], length: Callable[[Item], int], doing: str
    ) -> Iterator[list[Item]]:
        """Longest first, so that little is padding and a lack of memory shows at once."""
        ordered = sorted(items, key=length, reverse=True)
        with progress_bar() as progress:
            for first in progress.track(range(0, len(ordered), self.batch_size), description=doing):
                yield ordered[first : first + self.batch_size]

    def _require_room(self, tokens: int, what: str) -> None:
        if tokens >= self.seq_len:
            raise ZooError(f"{what} leaves no room for context in data.seq_len {self.seq_len}.")
