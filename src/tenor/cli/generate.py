"""`tenor generate`."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tenor
from tenor.cli import flags
from tenor.cli.early import check_steer_flags
from tenor.cli.explain import show_explanations
from tenor.cli.flag_groups import InputFlags, LoadingFlags, SamplingFlags, with_flag_groups
from tenor.cli.launch import is_launched, joined_to_write
from tenor.cli.show import StreamedSample, show_samples, show_side_by_side
from tenor.data.examples import read_prompt_rows
from tenor.data.samples import Prompt, as_row
from tenor.data.spool import spooled
from tenor.data.values import answers_in, as_text
from tenor.engine.sampling_params import SamplingParams
from tenor.runtime.atomic_files import check_output_file, write_json_lines
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger

# Replies are compared by their length and their endings too, so they get more room than a sample usually does.
_COMPARED_REPLY_TOKENS, _ROOMY_CONTEXT = 160, 2048


@with_flag_groups
def generate(
    *,
    prompt: Annotated[str | None, Argument(metavar="PROMPT", help="The text to continue. It may be empty.")] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="A text file with a prompt a line, or a table with a prompt column.")
    ] = None,
    controls: flags.Controls = None,
    toward: flags.Toward = None,
    away_from: flags.AwayFrom = None,
    model: flags.Model = None,
    n: flags.SamplesAPrompt = 1,
    sampling: SamplingFlags,
    guard: flags.GuardSize = "auto",
    settings: flags.OptionPairs = None,
    seed: Annotated[
        int | None, Option(metavar="S", help="The same seed gives the same text. Default: a new one each time.")
    ] = None,
    chat: flags.Chat = None,
    system: flags.System = None,
    compare: Annotated[bool, Option("--compare", help="Show the base model's text beside the steered.")] = False,
    explain: Annotated[bool, Option("--explain", help="Show what the steer did at each token, and why.")] = False,
    output: Annotated[Path | None, flags.output("FILE.jsonl", "Write one sample a line, in prompt order.")] = None,
    inputs: InputFlags,
    loading: LoadingFlags,
) -> None:
    """Generate steered text. With -o, the same command resumes after a kill."""
    if (prompt is None) == (prompts is None):
        raise TenorError('Give either one prompt, in "quotes", or a file of them with --prompts FILE.')
    if compare and not controls:
        raise TenorError("--compare shows a steer beside the base model. Name one with --control and --toward.")
    if explain and not controls:
        raise TenorError("--explain shows what a steer did. Name one with --control and --toward.")
    guard_size, options = flags.parse_guard(guard), flags.parse_settings(settings)
    if is_launched() and (compare or not output):
        raise TenorError("Several processes can only generate into a file. Give -o FILE.jsonl, and no --compare.")
    if output:
        check_output_file(output, [prompts])
    system, answers = as_text(system), dict[int, tuple[str, ...]]()
    given = [prompt or ""] if prompts is None else _prompts_in(prompts, inputs.encoding, answers)
    with ExitStack() as stack:
        spool = stack.enter_context(spooled(given))
        check_steer_flags(controls, toward, away_from, model)
        loading.check(model)
        writing = output and stack.enter_context(joined_to_write(output))

        from tenor.chat.arguments import check_template_arguments
        from tenor.chat.format import ChatFormat
        from tenor.cli.steers import load_base, load_controls, parse_steer
        from tenor.control.binding import template_arguments, uses_chat
        from tenor.engine.bulk import BulkJob, generate_to_file, stream_sample
        from tenor.models.loading import context_length

        loaded = load_controls(controls or [], options)
        steer = parse_steer(loaded, toward, away_from)
        # Resolved here, so that the base model's side of a comparison has them too.
        arguments = template_arguments(steer, check_template_arguments(inputs.chat_template_kwargs))
        base, tokenizer = load_base(loaded, model, **vars(loading))
        chat = uses_chat(steer, has_template := ChatFormat(tokenizer).has_template, system, chat)
        has_length = sampling.max_new_tokens or sampling.min_new_tokens or base.generation_config.max_new_tokens
        if compare and chat and not has_length and (context_length(base) or _ROOMY_CONTEXT) >= _ROOMY_CONTEXT:
            sampling.max_new_tokens = _COMPARED_REPLY_TOKENS
        if not compare and (output or (sys.stdout.isatty() and n * spool.count == 1)):
            resolved = SamplingParams.resolve(vars(sampling), base.generation_config)
            job = BulkJob(
                base, tokenizer, spool, steer, resolved, n, seed, guard_size, chat, explain, system, answers, arguments
            )
            if output and writing:
                generate_to_file(job, output, writing[1])
                return
            sample = stream_sample(job, StreamedSample(next(iter(spool)), chat).show)
            if explain:
                show_explanations([sample])
            return
        # Both sides of a comparison get the same draws, so what differs is the steer's doing.
        seed = secrets.randbits(63) if seed is None else seed
        run = partial(tenor.generate, base, tokenizer, list(spool), n=n, seed=seed, guard=guard_size, chat=chat)
        run = partial(run, system=system, chat_template_kwargs=arguments, **vars(sampling))
        samples = run(steer, explain=explain)
        if output:
            write_json_lines(output, (as_row(sample, answers) for sample in samples))
            logger.info(f"Wrote {len(samples):,} samples to {output}.")
    if compare:
        prompted = []
        # A description reaches a chat model only through its template, which would make the columns unlike.
        if (described := steer.descriptions()) and chat == has_template:
            prompted = run(None, system="\n\n".join(filter(None, [system, *described])))
        show_side_by_side([run(None), samples], chat, prompted)
    else:
        show_samples(samples, chat)
    if explain and not output:
        show_explanations(samples)


def _prompts_in(file: str, encoding: str | None, answers: dict[int, tuple[str, ...]]) -> Iterator[Prompt]:
    """The file's prompts. Any right answers beside them are put into `answers` on the way."""
    for index, (prompt, row) in enumerate(read_prompt_rows(file, encoding)):
        # A file of prompts may hold another kind of answers, which is no reason not to generate.
        with suppress(TenorError):
            if found := answers_in(row, file):
                answers[index] = found
        yield prompt
