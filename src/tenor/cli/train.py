"""`tenor train`."""

import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tenor
from tenor.cli import flags
from tenor.cli.early import check_corpus, check_files
from tenor.cli.flag_groups import InputFlags, LoadingFlags, with_flag_groups
from tenor.cli.launch import joined_to_write
from tenor.control.storage import check_target
from tenor.data.examples import read_examples, read_given_prompts
from tenor.data.rewrites import read_rewrites
from tenor.data.voice_examples import fewest_examples, read_voice_examples
from tenor.presets import find_preset, read_preset
from tenor.runtime.logging import logger, printable
from tenor.runtime.progress import duration


@dataclass
class _SourceFlags:
    data: Annotated[list[str] | None, Argument(metavar="DATA", help=flags.DATA_HELP)] = None
    model: Annotated[
        str | None, Option(metavar="M", help="The model to steer: a Hub id or a folder. Default: the teacher's.")
    ] = None
    method: Annotated[
        str | None, Option(metavar="NAME", help="One of `tenor methods`. Default: chrt for DATA, otherwise layers.")
    ] = None
    describe: Annotated[str | None, Option(metavar="TEXT", help="A system prompt to learn, in place of DATA.")] = None
    preset: Annotated[
        str | None, Option(metavar="NAME", help="One of `tenor presets`, or your own .toml file, in place of DATA.")
    ] = None
    rewrites: Annotated[
        str | None, Option(metavar="FILE", help="Drafts with their rewrites in the voice, in place of DATA.")
    ] = None
    examples: Annotated[
        str | None, Option(metavar="FILE", help="Transcripts or documents in the voice, or a folder of them.")
    ] = None
    writer: Annotated[
        str | None, Option(metavar="W", help="A chat model or an API's URL, to rewrite drafts in the voice.")
    ] = None
    writer_model: Annotated[
        str | None, Option(metavar="NAME", help="The model to ask for, where --writer is a URL.")
    ] = None
    opposite: Annotated[str | None, Option(metavar="TEXT", help="With --describe, a manner to move away from.")] = None
    system: Annotated[
        str | None, Option(metavar="TEXT", help="The system prompt that a voice or preset will be served with.")
    ] = None
    teacher: Annotated[str | None, Option(metavar="DIR", help="A control to learn from, in place of DATA.")] = None
    text_column: flags.TextColumn = None
    label_column: flags.LabelColumn = None
    prompt_column: flags.PromptColumn = None
    corpus: Annotated[
        list[str] | None, Option(metavar="FILE", help="Unlabelled text, for a method that uses some. Repeatable.")
    ] = None
    judge: Annotated[
        str | None, Option(metavar="J", help="A classifier that labels DATA, or with no DATA the model's own samples.")
    ] = None
    judge_model: flags.JudgeModel = None
    label: Annotated[
        str | None, Option(metavar="L", help="A name for the voice. With --judge, its label to learn.")
    ] = None
    confidence: Annotated[float, Option(metavar="P", help="Keep the texts that the judge is this sure of.")] = 0.9
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Your own prompts to practise on, or for --judge to label replies to.")
    ] = None


@with_flag_groups
def train(
    output: Annotated[Path, flags.output("DIR", "The folder to save the control in.")],
    *,
    source: _SourceFlags,
    settings: flags.OptionPairs = None,
    seed: flags.Seed = 0,
    inputs: InputFlags,
    loading: LoadingFlags,
) -> None:
    """Train a control.

    It learns a voice from a preset, rewrites, examples or a description, or labels from DATA or another control.
    If it is killed, run it again to resume.
    """
    started = time.monotonic()
    options = flags.parse_settings(settings)
    check_target(output)
    _check_files(source, inputs.encoding)
    loading.check(source.model)
    with joined_to_write(output) as (is_main, work):
        control = tenor.train(
            **vars(source),
            **vars(loading),
            **inputs.keywords(),
            options=options,
            seed=seed,
            work_dir=work,
            keep_rewrites=f"{output.resolve()}.rewrites.csv",
        )
        if is_main:
            control.save_pretrained(output)
        last_label = control.labels[-1]
        # It may map files of the work folder, which Windows could not then delete.
        del control
    if not is_main:
        return
    print(printable(f"Saved {output} after {duration(time.monotonic() - started)}."), flush=True)
    folder, example = shlex.quote(str(output)), shlex.quote(last_label)
    logger.info(f'Try: tenor generate "Your prompt" --control {folder} --toward {example} --compare')


def _check_files(source: _SourceFlags, encoding: str | None) -> None:
    if source.preset is not None:
        read_preset(find_preset(source.preset))
    columns = {"text_column": source.text_column, "prompt_column": source.prompt_column}
    check_files(read_rewrites, source.rewrites, encoding)
    least = fewest_examples(source.writer is not None)
    check_files(read_voice_examples, source.examples, encoding, least=least, **columns)
    check_files(read_given_prompts, source.prompts, encoding)
    check_corpus(source.corpus, source.text_column, encoding)
    if source.judge:
        check_corpus(source.data, source.text_column, encoding)
    # A label does not go with labelled data, and training says so more helpfully.
    elif source.label is None:
        check_files(read_examples, source.data, label_column=source.label_column, encoding=encoding, **columns)
