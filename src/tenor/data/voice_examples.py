"""Reading texts that are all in one voice: an assistant's turns, replies to prompts, or documents."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tenor.data.columns import PROMPT_NAMES, TEXT_NAMES, Role
from tenor.data.documents import pieces_of, without_front_matter
from tenor.data.files import DataFile
from tenor.data.folders import files_in, log_skipped_files
from tenor.data.layout_choice import log_layout, unlabelled_layout
from tenor.data.layouts import Example
from tenor.data.private_words import without_private_words
from tenor.data.rewrites import Rewrite
from tenor.data.samples import Messages, as_chat, prompt_text
from tenor.data.sources import DOCUMENT_ENDINGS, has_header, is_named_like_data, open_tables
from tenor.data.table import Table
from tenor.data.values import as_text, tidy
from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger

# A writer needs only a few, as a sample of the style.
MIN_EXAMPLES, MIN_EXAMPLES_FOR_A_WRITER = 40, 3
# For a document, and for a request that is all private words.
_ANY_REQUEST = "Tell me something."


@dataclass(frozen=True)
class VoiceExample:
    """`messages` is the chat that `text` replies to, and ends with a user's or a tool's turn. A document has none."""

    messages: list[dict[str, Any]]
    text: str

    @property
    def request(self) -> str:
        return self.messages[-1]["content"] if self.messages and self.messages[-1]["role"] == "user" else ""


def fewest_examples(has_writer: bool) -> int:
    return MIN_EXAMPLES_FOR_A_WRITER if has_writer else MIN_EXAMPLES


def read_scrubbed_examples(
    source: Any, least: int, encoding: str | None = None, **columns: str | None
) -> list[Rewrite]:
    """The examples as a model is shown them: each with its request, and with no names or numbers.

    The source must have `least`. Most real files lose a few here, so only half that many need be left.
    """
    found = read_voice_examples(source, encoding, least=least, **columns)
    replies = [each.text for each in found]
    texts = without_private_words(replies, [prompt_text(each.messages) for each in found])
    requests = without_private_words([each.request for each in found], replies)
    if changed := sum(before != after for before, after in zip(replies, texts, strict=True)):
        logger.info(f"Left out names, addresses or long numbers, mostly with their sentences, in {changed:,}.")
    pairs = zip(requests, texts, strict=True)
    rows = [Rewrite(as_chat(request or _ANY_REQUEST), "", text) for request, text in pairs if text]
    if 2 * len(rows) < least:
        raise TenorError(
            f"Only {len(rows)} of the {len(found):,} examples can be used. The others have a name, an address or a "
            "long number in every sentence. Add examples that have none."
        )
    return rows


def read_voice_examples(
    source: Any,
    encoding: str | None = None,
    *,
    least: int = 0,
    text_column: str | None = None,
    prompt_column: str | None = None,
) -> list[VoiceExample]:
    """A text that is repeated after the same turn is given once. Logs what it read and what it left out."""
    roles = Role("text", TEXT_NAMES, text_column), Role("prompt", PROMPT_NAMES, prompt_column, is_optional=True)
    found = list(_examples(source, roles, encoding))
    distinct: dict[tuple[str, str], VoiceExample] = {}
    for each in found:
        distinct.setdefault((each.messages[-1]["content"] if each.messages else "", each.text), each)
    if not distinct:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"
        raise TenorError(f"{name} has no text to learn from. In a chat, that is a turn whose role is 'assistant'.")
    replies, repeats = sum(bool(each.messages) for each in distinct.values()), len(found) - len(distinct)
    logger.info(
        f"Examples read: {len(distinct):,}, of them {replies:,} with a prompt."
        + f" Left out {repeats:,} that repeat another." * bool(repeats)
    )
    if len(distinct) < least:
        raise TenorError(
            f"A voice needs at least {least} examples, and Tenor found {len(distinct)}."
            + f" A --writer needs only {MIN_EXAMPLES_FOR_A_WRITER}." * (least > MIN_EXAMPLES_FOR_A_WRITER)
        )
    return list(distinct.values())


def _examples(source: Any, roles: tuple[Role, Role], encoding: str | None) -> Iterator[VoiceExample]:
    if isinstance(source, list | tuple) and source and all(isinstance(each, str | os.PathLike) for each in source):
        yield from (example for each in source for example in _examples(each, roles, encoding))
    elif isinstance(source, str | os.PathLike) and (documents := _documents(source, roles, encoding)):
        for file in documents:
            text = without_front_matter(tidy(as_text(file.text())))
            yield from (VoiceExample([], piece) for piece in pieces_of(text))
    else:
        yield from (example for table in open_tables(source, roles, encoding) for example in _in_table(table, roles))


def _documents(source: str | os.PathLike[str], roles: tuple[Role, Role], encoding: str | None) -> list[DataFile]:
    """The documents at a path. A folder that has as many tables is read for those."""
    path = user_path(source)
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
    files = [DataFile(each, encoding) for each in (files_in(path) if is_folder else filter(os.path.isfile, [path]))]
    documents = [file for file in files if file.kind in DOCUMENT_ENDINGS]
    if not is_folder and any(file.kind == ".txt" and has_header(file, roles) for file in documents):
        return []
    tables = [file for file in files if file.kind not in DOCUMENT_ENDINGS and is_named_like_data(file.path)]
    if len(documents) <= len(tables):
        return []
    if is_folder:
        log_skipped_files(path, (file.path for file in documents))
    return documents


def _in_table(table: Table, roles: tuple[Role, Role]) -> Iterator[VoiceExample]:
    log_layout(layout := unlabelled_layout(table, *roles), table)
    # Earlier turns are in the voice in a transcript. Before a reply that has its own column, they may not be.
    has_transcripts = layout.name == "Conversations" or "history" in layout.columns
    chat = layout.columns.get("messages")
    others = {part: column for part, column in layout.columns.items() if part != "messages"}
    transcripts = replace(layout, columns=others | {"text": chat}) if chat else layout
    empty = []
    for where, row in layout.rows(table, roles):
        [(_, example)] = layout.examples(row, where, table)
        # The text is missing, or is the whole chat in a template.
        if is_only_chat := bool(chat and not (example.text and example.prompt) and layout.name == "Texts"):
            [(_, turns)] = transcripts.examples(row, where, table)
            example = turns if turns.text else example
        if not example.text:
            empty.append(where)
        elif not example.prompt:
            yield from (VoiceExample([], piece) for piece in pieces_of(example.text))
        else:
            yield from _replies(example, has_transcripts or is_only_chat)
    if empty:
        logger.info(f"Skipped {len(empty):,} of the rows, which have no text (first: {empty[0]}).")


def _replies(example: Example, with_earlier: bool) -> Iterator[VoiceExample]:
    turns = [*as_chat(example.prompt or []), {"role": "assistant", "content": example.text}]
    chat: Messages = [{key: value for key, value in turn.items() if key != "weight"} for turn in turns]
    asked = 0
    for index, turn in enumerate(turns):
        if turn["role"] in ("user", "tool"):
            asked = index + 1
        is_wanted = turn["role"] == "assistant" and turn.get("weight") != 0 and (with_earlier or turn is turns[-1])
        if is_wanted and (text := tidy(turn["content"])):
            # A greeting answers nothing, and each of several turns in a row answers the same one.
            yield VoiceExample(chat[:asked], text)
