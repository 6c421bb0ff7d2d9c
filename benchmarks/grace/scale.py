"""A GRACE repository of 30,000 items and one ten times as large: building, size, fidelity and speed. Run it idle.

Both use GT's discriminator and corpus. The large one is built in float32, as the exact reference, and then quantised
and indexed. That gives the same shards as a direct build, and takes a little longer.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

import tenor
from benchmarks.common import TOP_10, cache_path, cached_rows, measured, parser, print_table, read_rows
from benchmarks.grace.controls import control_folder, counting_gradient_steps, sources
from benchmarks.speed import median_seconds, with_transformers
from tenor.core.model.head import Head
from tenor.core.model.loading import load_model, load_tokenizer
from tenor.core.model.runner import Runner
from tenor.core.parts import Stages
from tenor.methods.grace.equations import fusion_shift
from tenor.methods.grace.repository import compressed
from tenor.methods.grace.retrieval import retrieve
from tenor.methods.grace.shards import SPACES


def folder_of(items: int, exact: bool) -> Path:
    return cache_path(arguments, "controls", "GT", "grace", items, exact)


def build(items: int) -> None:
    """In a process of its own, so that its memory can be measured. Prints the seconds that building took."""
    description = (trained := tenor.load(control_folder(arguments, "GT")))._description
    exact_only = description.model_copy(update={"options": description.options | {"exact_items": 10**12}})
    labelled, corpus = sources(arguments, "GT")
    model, work = load_model(arguments.model, arguments.device), cache_path(arguments, "work", items, time.time())
    started = time.perf_counter()
    exact = tenor.add_corpus(
        tenor.Control(exact_only, trained._weights), [labelled, *corpus], model=model, max_tokens=items, work_dir=work
    )
    parts = exact._parts
    if items > trained.options["exact_items"]:
        parts = compressed(list(parts.values()), None, Stages(work, None))
    seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "items": exact._description.corpus.tokens}))
    exact.save_pretrained(folder_of(items, True))
    usual = exact._description.model_copy(update={"options": description.options})
    tenor.Control(usual, trained._weights, parts=parts).save_pretrained(folder_of(items, False))
    for file in work.iterdir():
        file.unlink()


def build_row(items: int) -> list[str]:
    def measure() -> list[dict[str, Any]]:
        _, memory, output = measured(sys.executable, "-m", __spec__.name, *sys.argv[1:], "--child", items)
        return [json.loads(output) | {"memory": memory}]

    [found] = cached_rows(folder_of(items, False).with_suffix(".result"), measure)
    size = sum(file.stat().st_size for file in folder_of(items, False).glob("part-*"))
    return [
        f"{found['items']:,}",
        f"{found['seconds']:.0f} s",
        f"{found['items'] / found['seconds']:.0f}",
        f"{found['memory']:.1f} GiB",
        f"{size / found['items']:,.0f}",
    ]


def contexts(model: Any, tokenizer: Any, control: tenor.Control) -> list[tuple[list[int], int, int]]:
    """Tokens, a label and a step, spread over the first 20 steps of steered samples."""
    labels = [index % len(control.labels) for index in range(len(prompts))]
    steers = [control.toward(control.labels[label]) for label in labels]
    samples = tenor.generate(model, tokenizer, prompts, steers, seed=0, **TOP_10 | {"max_new_tokens": 20})
    found = [
        (tokenizer(sample.prompt).input_ids + tokenizer(sample.text).input_ids[:step], label, step)
        for step in chain(range(0, 20, 2), range(1, 20, 2))
        for sample, label in zip(samples, labels, strict=True)
    ]
    return found[: arguments.contexts]


@torch.inference_mode()
def fidelity(model: Any, tokenizer: Any) -> Iterator[list[str]]:
    """The exact form searches float32 keys, and projects every member of N⁺ and N⁻ through the head."""
    usual, reference = (
        tenor.load(folder_of(arguments.items[-1], exact)).with_options(steps=20, revisions=0) for exact in (False, True)
    )
    fast, exact = (own._seam(model).retriever for own in (usual, reference))
    head, found = Head(model), []
    for tokens, label, step in contexts(model, tokenizer, usual):
        inputs = torch.tensor([tokens]), torch.ones(1, len(tokens), dtype=torch.long)
        states = [Runner(own).advance(*inputs) for own in (model, fast.encoders.discriminator.encoder)]
        near, truly = (
            [own.neighbours(*query)[0] for query in zip(SPACES, states, strict=True)] for own in (fast, exact)
        )
        recalls = [float(torch.isin(true, own).float().mean()) for true, own in zip(truly, near, strict=True)]
        strengths = torch.eye(len(usual.labels))[label]
        sets = retrieve([exact], [strengths], truly[:1])
        members = exact.encoders.standardise["attributed"].undo(
            exact.repository.standard_states("attributed", sets.items[0])
        )
        weights = sets.wanted / sets.wanted.sum().clamp(min=1) - sets.unwanted / sets.unwanted.sum().clamp(min=1)
        differences = [
            weights @ head(members.to(model.device)).softmax(1).cpu(),
            sets.difference(head.vocabulary),
            retrieve([fast], [strengths], near[:1]).difference(head.vocabulary),
        ]
        log_probs = head(states[0])[0].log_softmax(0).cpu()
        wanted, *others = (top_10(log_probs + fusion_shift(log_probs, d, fast.weight(step, 1))) for d in differences)
        found.append([*recalls, *(float((own - wanted).abs().sum()) / 2 for own in others)])
    names = [
        "Exact neighbours found, by rˢ",
        "Exact neighbours found, by rᶜ",
        "Total variation, from stored distributions alone",
        "Total variation, with the quantised index too",
    ]
    return ([name, f"{mean:.4f}"] for name, mean in zip(names, torch.tensor(found).mean(0).tolist(), strict=True))


def top_10(scores: torch.Tensor) -> torch.Tensor:
    return scores.masked_fill(scores < scores.topk(10).values[-1], -torch.inf).softmax(0)


def speed(model: Any, tokenizer: Any) -> Iterator[list[str]]:
    """Each turn takes the next of GT's prompts, and the next label."""
    sampling = TOP_10 | {"min_new_tokens": 80}
    small, large = (tenor.load(folder_of(items, False)).with_options(steps=20) for items in arguments.items)
    controls = {
        f"{arguments.items[0]:,} items, no revision": small.with_options(revisions=0),
        f"{arguments.items[1]:,} items, no revision": large.with_options(revisions=0),
        f"{arguments.items[1]:,} items, with revision": large,
    }

    def steered(control: tenor.Control, turn: int) -> None:
        steer = control.toward(control.labels[turn % len(control.labels)])
        tenor.generate(model, tokenizer, prompts[turn], steer, seed=0, **sampling)

    def sides(turn: int) -> dict[str, Any]:
        plain = partial(with_transformers, model, tokenizer, [prompts[turn]], 1, sampling)
        return {"`transformers`, unsteered": plain} | {k: partial(steered, own, turn) for k, own in controls.items()}

    median_seconds(sides(-1), 1)
    with counting_gradient_steps() as steps:
        turns = [median_seconds(sides(turn), 1) for turn in range(arguments.turns)]
    seconds = {name: torch.tensor([turn[name] for turn in turns]) for name in turns[0]}
    baseline = next(iter(seconds.values())).quantile(0.5)
    for name, own in seconds.items():
        count = f"{len(steps) / len(turns):.1f}" if "with revision" in name else ""
        yield [name, f"{own.quantile(0.5):.2f} s", f"{own.quantile(0.5) / baseline:.2f}×", f"{own.max():.2f} s", count]


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="+", choices=["build", "fidelity", "speed"])
    flags.add_argument("--items", type=int, nargs=2, default=[30_000, 300_000], help="the two sizes")
    flags.add_argument("--contexts", type=int, default=200, help="over which fidelity is averaged")
    flags.add_argument("--turns", type=int, default=8, help="prompts to time")
    flags.add_argument("--child", type=int, help=argparse.SUPPRESS)
    arguments = flags.parse_args()
    if arguments.child:
        sys.exit(build(arguments.child))
    print_table(["Items", "Time", "Items a second", "Peak memory", "Bytes an item"], map(build_row, arguments.items))
    prompts = [row["prompt"] for row in read_rows(arguments.data / "prompts_pplm/topic.jsonl")]
    loaded = load_model(arguments.model, arguments.device, "float32"), load_tokenizer(arguments.model)
    loaded[1].pad_token = loaded[1].eos_token
    if "fidelity" in arguments.parts:
        print_table([f"Over {arguments.contexts} contexts", "Mean"], fidelity(*loaded))
    if "speed" in arguments.parts:
        print_table(["80 tokens", "Median time", "÷ unsteered", "Longest", "Gradient steps a sample"], speed(*loaded))
