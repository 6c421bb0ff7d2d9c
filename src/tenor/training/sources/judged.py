"""Learning from rows that a judge labels: those of a corpus, or what the model itself writes."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count, cycle, islice
from typing import Any

from transformers import PreTrainedTokenizerBase

from tenor.control.method import Method
from tenor.control.options import Options
from tenor.data.examples import Example, LabelledData, read_corpus, read_given_prompts
from tenor.data.samples import Prompt
from tenor.engine.generate import generate
from tenor.judges.chat import RemoteJudge
from tenor.judges.loading import Labeller, load_labeller
from tenor.methods.common.own_text import stand_in_prompts
from tenor.models.encoding import MAX_CHARACTERS_A_TOKEN, plain_tokens
from tenor.models.loading import max_positions
from tenor.runtime.distributed import on_main_process
from tenor.runtime.errors import TenorError, listed
from tenor.runtime.logging import logger
from tenor.runtime.progress import progress
from tenor.training.corpus import passage_rank, passages
from tenor.training.run import Run
from tenor.training.sources.rows import labelled_set
from tenor.training.sources.source import Arguments, Reading, Source, TrainingSet

# About a long sentence. A row's label is then true of all of it, and not only of a part that may be cut off.
_PASSAGE_CHARACTERS = 240
_SAMPLE_TOKENS, _SAMPLE_CHARACTERS = 32, 128
_ROWS_AT_A_TIME = 128
# A label that is rarer than one text in this many gets less than its share of the token budget.
MAX_TEXT_FOR_BUDGET = 3
_MIN_ROWS = 10


class FromJudge(Source):
    chosen_by, gives, usual_method = "judge", "texts", "chrt"
    takes = ("data", "text_column", "corpus", "label", "prompts")

    def __init__(self, arguments: Arguments, reading: Reading) -> None:
        if arguments.data is not None and arguments.prompts is not None:
            raise TenorError(
                "--prompts is for the model's own samples, which are used only without data. Give one of them."
            )
        if not isinstance(reading.confidence, int | float) or not 0.5 <= reading.confidence < 1:
            raise TenorError(f"confidence must be at least 0.5 and below 1, not {reading.confidence!r}.")
        assert arguments.judge is not None
        self._arguments, self._reading = arguments, reading
        self._prompts = read_given_prompts(arguments.prompts, reading.encoding)
        self._labeller = load_labeller(arguments.judge, arguments.label, reading.device, reading.dtype)

    def training_set(self, run: Run, method: Method[Any], options: Options) -> TrainingSet:
        arguments, reading, budget = self._arguments, self._reading, options.token_budget
        if arguments.data is None:
            rows = sampled_rows(run, self._prompts, bool(options.chat))
        else:
            rows = corpus_rows(read_corpus(arguments.data, arguments.text_column, reading.encoding), budget, run.seed)
        if isinstance(judge := arguments.judge, RemoteJudge):
            judge.work_dir = run.work_dir
            # A row has about as many tokens as a sample. Labelling ends sooner if each label gets its share.
            most = MAX_TEXT_FOR_BUDGET * budget // _SAMPLE_TOKENS + _ROWS_AT_A_TIME
            judge.announce(most, most * _SAMPLE_CHARACTERS, "up to about")
        label = partial(label_rows, rows, self._labeller, run.chat_format.tokenizer, budget, reading.confidence)
        found = labelled_set(on_main_process(label), arguments, reading, run, method, options)
        found.summary.labelled_by = self._labeller.name
        return found


def corpus_rows(corpus: Iterable[str], tokens: int, seed: int) -> Iterator[Example]:
    """Passages in random order, and no more than `tokens` could need, so that any size of corpus fits in memory."""
    pieces = (piece for text in corpus for piece in passages(text, _PASSAGE_CHARACTERS))
    return map(Example, dict.fromkeys(heapq.nsmallest(tokens, pieces, key=lambda piece: passage_rank(piece, seed))))


def sampled_rows(run: Run, prompts: Sequence[Prompt], chat: bool) -> Iterator[Example]:
    """The model's samples, without end: after `prompts` in turn, or else from the start of a text or a reply."""
    in_turn, length = cycle(prompts or stand_in_prompts(chat)), max_positions(run.model) // 4
    write = partial(generate, run.model, run.chat_format.tokenizer, chat_template_kwargs=run.chat_format.arguments)
    sampling: dict[str, Any] = {
        "max_new_tokens": min(_SAMPLE_TOKENS, length),
        "temperature": 1,
        "top_k": 0,
        "top_p": 0.95,
    }
    for seed in count(run.seed + 1):
        for sample in write(list(islice(in_turn, _ROWS_AT_A_TIME)), chat=chat, seed=seed, **sampling):
            yield Example(sample.text.strip(), sample.prompt or None)


def label_rows(
    rows: Iterator[Example], labeller: Labeller, tokenizer: PreTrainedTokenizerBase, budget: int, confidence: float
) -> LabelledData:
    """Judge rows until each label has its share of the `budget`, and keep those that the judge is confident of."""
    kept: dict[str, list[Example]] = {label: [] for label in labeller.labels}
    lacking = dict.fromkeys(kept, budget / len(kept))
    read = read_tokens = 0
    with progress("Labelling", budget) as advance:
        while max(lacking.values()) > 0 and read_tokens < MAX_TEXT_FOR_BUDGET * budget:
            if not (batch := list(islice(rows, _ROWS_AT_A_TIME))):
                break
            # An empty sample counts too, or a model that writes nothing would be asked for ever.
            read, read_tokens, batch = read + len(batch), read_tokens + len(batch), [row for row in batch if row.text]
            for row, scores in zip(batch, labeller.score([row.text for row in batch]) if batch else [], strict=True):
                tokens = len(plain_tokens(tokenizer, row.text[: _PASSAGE_CHARACTERS * MAX_CHARACTERS_A_TOKEN]))
                read_tokens += tokens
                if max(scores) >= confidence:
                    kept[label := labeller.labels[scores.index(max(scores))]].append(row)
                    advance(min(tokens, max(0, lacking[label])))
                    lacking[label] -= tokens
    return _checked(kept, read, labeller.name, confidence)


def _checked(kept: dict[str, list[Example]], read: int, judge: str, confidence: float) -> LabelledData:
    counts = ", ".join(f"{label} {len(rows):,}" for label, rows in kept.items())
    found = f"Of {read:,} texts, {judge} was at least {confidence:.0%} sure of: {counts}."
    enough = {label: rows for label, rows in sorted(kept.items()) if len(rows) >= _MIN_ROWS}
    if len(enough) < 2:
        raise TenorError(
            f"{found} Training needs {_MIN_ROWS} each of two labels. Lower --confidence, or give a corpus or "
            "--prompts where the rare label is common."
        )
    logger.info(found)
    if len(enough) < len(kept):
        logger.info(
            f"Left out {listed(label for label in kept if label not in enough)}, with fewer than {_MIN_ROWS} rows."
        )
    return LabelledData(enough, read - sum(map(len, enough.values())))
