"""distilgpt2 with a linear steer folded in, on CTranslate2, beside the steered model in Tenor."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tenor
from benchmarks.common import print_table, read_rows
from benchmarks.comparison.contenders import control_of
from benchmarks.protocols import generator


def on_ctranslate2(checkpoint: object, scratch: Path, precision: str) -> Any:
    import ctranslate2

    if not (converted := scratch / "ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(str(checkpoint)).convert(str(converted))
    return ctranslate2.Generator(str(converted), compute_type=precision, intra_threads=torch.get_num_threads())


@torch.inference_mode()
def largest_difference(engine: Any, model: Any, rows: list[list[int]]) -> float:
    """Over every token's log-probability, at every place."""
    differences = (
        torch.tensor(np.array(engine.forward_batch([row], return_log_probs=True)))
        - model(torch.tensor([row])).logits.log_softmax(2)
        for row in rows
    )
    return max(float(difference.abs().max()) for difference in differences)


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    arguments = argparse.Namespace(**vars(arguments) | {"model": "distilbert/distilgpt2"})
    model, tokenizer = generator(arguments.model, "cpu")
    steer = tenor.load(control_of(arguments, "linear", "sst2", 32_000)).toward("positive")
    prompts = [row["prompt"] for row in read_rows(arguments.data / "prompts_sentiment/negative.jsonl", 20)]
    tenor.export(model, tokenizer, steer, checkpoint := scratch / "exported")
    engine, rows = on_ctranslate2(checkpoint, scratch, "float32"), tokenizer(prompts).input_ids
    sides = {"The steered model in Tenor": tenor.apply(model, steer), "The base model": model}
    print_table(
        ["CTranslate2 on the exported checkpoint, against", "Largest difference in a log-probability"],
        ([name, f"{largest_difference(engine, side, rows):.4f}"] for name, side in sides.items()),
    )
