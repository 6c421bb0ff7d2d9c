"""Mix and Match (Mireshghallah et al. 2022) on the sentiment task, and its time. Run it idle.

It rewrites a whole text of a fixed length, a token at a time, so it cannot run in Tenor's left-to-right engine.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.common import SENTIMENT_JUDGE, cache_path, cached_rows, measured, parser, print_table, tenor_command
from benchmarks.protocols import PROTOCOLS, add_flags, prompts_of, report
from tenor.runtime.atomic_files import write_json_lines

# Of a text [length].
Energy = Callable[[Tensor], float]
# Log-probabilities [vocabulary] for one position of a text. They must not depend on the token that is there.
Proposal = Callable[[Tensor, int], Tensor]


def sweep(tokens: Tensor, positions: Sequence[int], energy: Energy, propose: Proposal) -> Tensor:
    """A Metropolis-Hastings step at each of `positions`, in random order. Repeated, it samples from e^(−energy)."""
    current = energy(tokens)
    for index in torch.randperm(len(positions)).tolist():
        position = positions[index]
        log_q, proposed = propose(tokens, position), tokens.clone()
        proposed[position] = torch.multinomial(log_q.exp(), 1)[0]
        old, new = tokens[position], proposed[position]
        if new == old:
            continue
        candidate = energy(proposed)
        if torch.rand(()).log() < current - candidate + log_q[old] - log_q[new]:
            tokens, current = proposed, candidate
    return tokens


class MixAndMatch:
    """A masked model proposes tokens and scores fluency, and a discriminator scores the attribute."""

    def __init__(self, masked_model: str, discriminator: str, label: str, weight: float) -> None:
        self._model = AutoModelForMaskedLM.from_pretrained(masked_model)
        self._discriminator = AutoModelForSequenceClassification.from_pretrained(discriminator)
        self._tokenizer, self._its_tokenizer = map(AutoTokenizer.from_pretrained, (masked_model, discriminator))
        self._label, self._weight = self._discriminator.config.label2id[label], weight

    @torch.inference_mode()
    def continue_prompt(self, prompt: str, length: int, sweeps: int) -> str:
        *opening, end = self._tokenizer(prompt).input_ids
        tokens = torch.tensor([*opening, *[self._tokenizer.mask_token_id] * length, end])
        positions = range(len(opening), len(opening) + length)
        # A mask is never proposed, so the first token that is drawn for each place must be taken.
        for position in positions:
            tokens[position] = torch.multinomial(self._propose(tokens, position).exp(), 1)[0]
        for _ in range(sweeps - 1):
            tokens = sweep(tokens, positions, partial(self._energy, positions), self._propose)
        return " " + self._tokenizer.decode(tokens[positions])

    def _masked_logits(self, tokens: Tensor, positions: Sequence[int]) -> Tensor:
        """The logits [positions, vocabulary] at each position, while it alone is masked."""
        rows, masked = torch.arange(len(positions)), tokens.repeat(len(positions), 1)
        masked[rows, positions] = self._tokenizer.mask_token_id
        return self._model(masked).logits[rows, positions]

    def _propose(self, tokens: Tensor, position: int) -> Tensor:
        [logits] = self._masked_logits(tokens, [position])
        logits[self._tokenizer.all_special_ids] = -torch.inf
        return logits.log_softmax(0)

    def _energy(self, positions: Sequence[int], tokens: Tensor) -> float:
        """Both terms are raw logits, as in the authors' code."""
        fluency = self._masked_logits(tokens, positions).gather(1, tokens[positions, None]).sum()
        inputs = self._its_tokenizer(self._tokenizer.decode(tokens, skip_special_tokens=True), return_tensors="pt")
        return -float(fluency + self._weight * self._discriminator(**inputs).logits[0, self._label])


def trained_discriminator(arguments: argparse.Namespace) -> dict[str, Any]:
    """From the data that the other methods learn from. The task's judge must not steer the text that it scores."""
    folder = cache_path(arguments, "judges", "mix-and-match")
    command = tenor_command("judge", arguments.data / "sst2/train.jsonl", "-o", folder, "--json")
    return cached_rows(
        folder.with_suffix(".result"), lambda: [{"folder": str(folder), **json.loads(measured(*command)[2])}]
    )[0]


def main(arguments: argparse.Namespace) -> None:
    discriminator = trained_discriminator(arguments)
    sampler = MixAndMatch(arguments.model, discriminator["folder"], "positive", arguments.weight)
    settings = arguments.length, arguments.sweeps, arguments.weight

    def sample(prompt: str) -> list[dict[str, Any]]:
        torch.manual_seed(0)
        started = time.perf_counter()
        text = sampler.continue_prompt(prompt, arguments.length, arguments.sweeps)
        return [{"prompt": prompt, "text": text, "seconds": time.perf_counter() - started}]

    prompts = prompts_of(arguments, PROTOCOLS["sentiment"])
    paths = [cache_path(arguments, "samples", "mix-and-match", prompt, settings) for prompt in prompts]
    rows = [cached_rows(path, partial(sample, prompt))[0] for path, prompt in zip(paths, prompts, strict=True)]
    write_json_lines(samples := cache_path(arguments, "samples", prompts, settings).with_suffix(".jsonl"), rows)
    print_table(["Prompt", "Continuation"], ([repr(row["prompt"]), repr(row["text"])] for row in rows))
    found, seconds = report(arguments, samples, SENTIMENT_JUDGE, "positive"), median(row["seconds"] for row in rows)
    figures = f"{found.label_rate:.2f}", f"{found.perplexity:.0f}", f"{seconds:.0f} s"
    print_table(
        ["Share positive", "Perplexity", "Median time a sample", "The discriminator's held-out accuracy"],
        [[*figures, f"{discriminator['accuracy']:.2f}"]],
    )


if __name__ == "__main__":
    flags = parser(__doc__)
    add_flags(flags)
    flags.add_argument("--length", type=int, default=12, help="tokens after the prompt")
    flags.add_argument("--sweeps", type=int, default=15, help="times that each of them is drawn")
    flags.add_argument("--weight", type=float, default=40, help="of the discriminator, against fluency")
    flags.set_defaults(model="google-bert/bert-base-uncased", prompts=8)
    main(flags.parse_args())
