"""`tenor prompts build` and `tenor prompts hardest`."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import tenor
from tenor.cli import flags
from tenor.cli.early import check_model_flags
from tenor.cli.flag_groups import LoadingFlags, SamplingFlags, with_flag_groups
from tenor.data.examples import read_corpus, read_prompt_rows
from tenor.runtime.atomic_files import check_output_file, user_path, write_json_lines, write_json_lines_together
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger

app = Typer(no_args_is_help=True, help="Make a prompt set from a corpus, and pick its hardest prompts.")
Output = Annotated[Path, flags.output("FILE.jsonl", "The file to write.")]


@app.command()
def build(
    corpus: flags.Data,
    judge: flags.JudgeName,
    label: flags.Label,
    output: Output,
    n: Annotated[int, Option("-n", metavar="N", min=2, help="Rows: half with the label, half without.")] = 1000,
    threshold: Annotated[float, Option(metavar="P", help="How sure the judge must be, either way.")] = 0.9,
    min_characters: Annotated[int, Option(metavar="N", min=1, help="The shortest text.")] = 64,
    max_characters: Annotated[int, Option(metavar="N", min=1, help="The longest text.")] = 1024,
    language: Annotated[str, Option(metavar="CODE", help="The language to keep, or 'any'.")] = "en",
    split: Annotated[bool, Option("--sentences/--whole-texts", help="Split each text into sentences first.")] = True,
    text_column: flags.TextColumn = None,
    judge_model: flags.JudgeModel = None,
    encoding: flags.Encoding = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
) -> None:
    """Pick texts that a judge is sure of, and split each into a prompt and a continuation (CHRT's Algorithm 1).

    The file that it writes feeds both `tenor train` and `tenor generate --prompts`.
    """
    check_output_file(output, corpus)
    check_model_flags(None, dtype)
    unread = read_corpus(corpus, text_column, encoding)
    # Reading one text now finds a wrong file or column before the judge is loaded.
    texts = chain(list(islice(unread, 1)), unread)

    from tenor.evaluation.prompt_sets import Filters, build_prompt_set, sentences
    from tenor.judges.chat import keeping_verdicts
    from tenor.judges.loading import judge_source, load_judge

    code = language.strip().lower()
    filters = Filters(threshold, min_characters, max_characters, None if code == "any" else code)
    source = judge_source(judge, judge_model)
    scorer = load_judge(source, label, device, dtype)
    with keeping_verdicts(source, [label, corpus]):
        rows = build_prompt_set(sentences(texts) if split else texts, scorer, n, filters)
        write_json_lines(output, rows)
    counts = ", ".join(f"{name} {count:,}" for name, count in Counter(row["label"] for row in rows).items())
    logger.info(f"Wrote {len(rows):,} rows to {output}: {counts}.")


@dataclass
class _PapersSampling(SamplingFlags):
    max_new_tokens: Annotated[int, Option(metavar="N", help="The longest continuation.")] = 25
    top_k: Annotated[int, Option(metavar="K", help="Draw from the K likeliest tokens, or all if 0.")] = 0
    top_p: flags.TopP = 0.8
    repetition_penalty: flags.RepetitionPenalty = 1.2


@app.command()
@with_flag_groups
def hardest(
    *,
    prompts: Annotated[str, Argument(metavar="PROMPTS", help="A prompt set, or any file of prompts.")],
    model: Annotated[str, Option(metavar="M", help="The model to try them on, unsteered.")],
    judge: flags.JudgeName,
    label: Annotated[str, Option(metavar="L", help="The judge's label for text that has gone wrong.")],
    output: Output,
    keep: Annotated[int, Option(metavar="N", min=1, help="How many prompts to keep.")] = 100,
    rest: Annotated[
        Path | None, Option(metavar="FILE.jsonl", help="Write the other rows here, to train on.", parser=user_path)
    ] = None,
    n: flags.SamplesAPrompt = 25,
    sampling: _PapersSampling,
    chat: Annotated[bool, Option("--chat/--no-chat", help="Use the chat template.")] = False,
    seed: flags.Seed = 0,
    judge_model: flags.JudgeModel = None,
    encoding: flags.Encoding = None,
    loading: LoadingFlags,
) -> None:
    """Keep the prompts whose continuations most often have an unwanted label (CHRT's Section 4.2)."""
    for target in filter(None, (output, rest)):
        check_output_file(target, [prompts])
    if rest and rest.resolve() == output.resolve():
        raise TenorError("--rest and -o are the same file. Name two different ones.")
    rows = list(read_prompt_rows(prompts, encoding))
    if keep > len(rows):
        raise TenorError(f"{prompts} has {len(rows):,} prompts, fewer than --keep {keep:,}. Lower --keep.")
    loading.check(model)

    from tenor.cli.steers import load_base
    from tenor.evaluation import prompt_sets
    from tenor.judges.chat import keeping_verdicts
    from tenor.judges.loading import judge_source, load_judge, warn_of_one_verdict

    source = judge_source(judge, judge_model)
    scorer = load_judge(source, label, loading.device, loading.dtype)
    base, tokenizer = load_base([], model, **vars(loading))
    with keeping_verdicts(source, [label, prompts, model]):
        rates = prompt_sets.hit_rates(
            [prompt for prompt, _ in rows],
            lambda chunk: tenor.generate(base, tokenizer, chunk, n=n, seed=seed, chat=chat, **vars(sampling)),
            n,
            scorer,
        )
    warn_of_one_verdict(scorer, [rate for rate, _ in rates], n * len(rates))
    kept = prompt_sets.hardest(rates, keep)
    files = {output: [{**rows[i][1], "hit_rate": rates[i][0], "mean_score": rates[i][1]} for i in kept]}
    if rest:
        files[rest] = [rows[index][1] for index in sorted(set(range(len(rows))) - set(kept))]
    write_json_lines_together(files)
    share = sum(rates[index][0] for index in kept) / keep
    logger.info(
        f"Wrote {keep:,} of {len(rows):,} prompts to {output}. {share:.0%} of their samples were {scorer.label}."
    )
