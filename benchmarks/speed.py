"""Steered generation beside unsteered `transformers` and CTranslate2, and how far batching changes it. Run it idle."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import tenor
from benchmarks.common import NUCLEUS, median_seconds, parser, print_table, read_rows
from benchmarks.controls import trained
from benchmarks.engines.on_ctranslate2 import on_ctranslate2
from tenor.models.loading import load_model, load_tokenizer


def with_transformers(
    model: Any, tokenizer: Any, prompts: list[str], batch_size: int, sampling: dict[str, Any]
) -> None:
    for start in range(0, len(prompts), batch_size):
        inputs = tokenizer(prompts[start : start + batch_size], return_tensors="pt", padding=True).to(model.device)
        output = model.generate(**inputs, do_sample=True, pad_token_id=tokenizer.pad_token_id, **sampling)
        tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :])


def with_ctranslate2(engine: Any, prompts: list[str], n: int, sampling: dict[str, Any]) -> None:
    results = engine.generate_batch(
        [tokenizer.tokenize(prompt) for prompt in prompts],
        num_hypotheses=n,
        include_prompt_in_result=False,
        max_length=sampling["max_new_tokens"],
        min_length=sampling["min_new_tokens"],
        sampling_topk=sampling["top_k"],
        sampling_topp=sampling["top_p"],
        repetition_penalty=sampling["repetition_penalty"],
    )
    tokenizer.batch_decode([tokens for result in results for tokens in result.sequences_ids])


def compare(name: str, prompts: list[str], n: int, new_tokens: int, repeats: int) -> Iterator[list[str]]:
    sampling = NUCLEUS | {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    rows = [prompt for prompt in sorted(prompts, key=lambda text: len(tokenizer(text).input_ids)) for _ in range(n)]
    sizes = {min(size, len(rows)) for size in arguments.batch_sizes}
    # Finding the baseline's best batch size is also its warm-up.
    by_size = median_seconds({s: partial(with_transformers, model, tokenizer, rows, s, sampling) for s in sizes}, 1)
    best = min(by_size, key=by_size.__getitem__)
    sides: dict[str, Callable[[], object]] = {
        "`tenor.generate`": partial(tenor.generate, model, tokenizer, prompts, steer, n=n, **sampling),
        "`tenor.apply`": partial(with_transformers, tenor.apply(model, steer), tokenizer, rows, best, sampling),
    }
    for precision, engine in engines.items():
        sides[f"CTranslate2, unsteered, {precision}"] = partial(with_ctranslate2, engine, prompts, n, sampling)
    median_seconds(sides, 1)
    baseline = f"`transformers`, unsteered, batch {best}"
    seconds = median_seconds(
        {baseline: partial(with_transformers, model, tokenizer, rows, best, sampling)} | sides, repeats
    )
    for side, own in seconds.items():
        yield [name, side, f"{own:.2f} s", f"{seconds[baseline] / own:.2f}×"]


def same_share(guard: Any) -> str:
    run = partial(tenor.generate, model, tokenizer, prompts, steer, n=arguments.agreement_samples, seed=0, guard=guard)
    together, apart = run(**NUCLEUS), run(batch_size=arguments.agreement_batch, **NUCLEUS)
    return f"{sum(one == other for one, other in zip(together, apart, strict=True))} of {len(together)}"


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--repeats", type=int, default=5, help="timed runs of each side")
    flags.add_argument("--batch-sizes", type=int, nargs="+", default=[50, 200], help="to try for the baseline")
    flags.add_argument("--agreement-samples", type=int, default=13, help="samples a prompt in the test of batching")
    flags.add_argument("--agreement-batch", type=int, default=1, help="the batch size to compare with the automatic")
    flags.add_argument("--ctranslate2", nargs="*", default=["float32", "int8"], help="its precisions to time")
    flags.add_argument("--dtype", default="float32", help="of the model, on every side but CTranslate2's")
    arguments = flags.parse_args()
    torch.manual_seed(0)
    model, tokenizer = load_model(arguments.model, arguments.device, arguments.dtype), load_tokenizer(arguments.model)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    steer = tenor.load(trained(arguments, "sst2")).toward("positive")
    with TemporaryDirectory() as scratch:
        engines = {kind: on_ctranslate2(arguments.model, Path(scratch), kind) for kind in arguments.ctranslate2}
    prompts = [row["prompt"] for row in read_rows(arguments.data / "prompts_sentiment/negative.jsonl", 8)]
    works = [("200 samples", prompts, 25, 25), ("One sample", prompts[:1], 1, 80)]
    rows = (row for work in works for row in compare(*work, arguments.repeats))
    print_table(["Work", "Path", "Median time", "Speed"], rows)
    print_table(
        ["Guard", "Samples that are the same"], ([guard or "off", same_share(guard)] for guard in ("auto", None))
    )
