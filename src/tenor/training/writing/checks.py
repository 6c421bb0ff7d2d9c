"""Whether a writer's reply can be trained on. Each fault is in words that follow "the rewrite"."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from difflib import SequenceMatcher

from tenor.data.figures import figures_in
from tenor.data.refusals import declines
from tenor.data.rewrite_faults import rewrite_fault, words_in
from tenor.data.rewrites import Rewrite
from tenor.data.samples import prompt_text
from tenor.judges.soundness import GRAMMAR_WORDS, is_looping, is_refusal
from tenor.runtime.hosted_model import Answer
from tenor.training.writing.brief import INSTRUCTIONS, Brief
from tenor.training.writing.tidying import TASK_WORDS, closing_sentence, content_words, unwrapped, with_drafts_opening

# A rewrite that shares more of its words with the draft than this shows no voice.
_COPY = 0.95
# With fewer of the draft's content words than this, it has answered or obeyed the draft. A short draft may keep none.
_MIN_KEPT, _MIN_WORDS_TO_TELL = 0.15, 8
_ECHO_WORDS = 6
_MAX_CLOSING_WORDS = 25
# At most this share of the closing sentences, or this many, may start with the same word.
_SHARE_ALIKE, _FEW_ALIKE = 0.1, 3
# A phrase that a description quotes is one that the voice is meant to use.
_QUOTED = re.compile(r'"[^"]*"|“[^”]*”')
# An e-mail address, a code with digits, or a capitalised word inside a sentence.
_NAME = re.compile(r"[\w.+-]+@[\w.-]*\w|\b(?=[\w-]*\d)\w[\w-]{3,}|(?<=[\w,.] )(?<![a-z]{3}\. )[A-Z][a-z]{2,}")


class Checker:
    """`samples` are the examples as the writer saw them."""

    def __init__(self, brief: Brief, samples: list[str]) -> None:
        told = [*INSTRUCTIONS, *_QUOTED.split(brief.description), brief.opposite, *samples]
        self._told = {phrase for text in told for phrase in _phrases(text)}
        # A name that runs through the examples, such as the company's, belongs to the voice.
        counts = Counter(word for text in brief.examples for word in set(words_in(text)))
        names = {name for text in samples for name in _NAME.findall(text) if name not in brief.description}
        most = max(1, len(brief.examples) // 10)
        self._names = {name for name in names if min(counts[word] for word in words_in(name)) <= most}

    def read(self, draft: Rewrite, answer: Answer, closes: bool) -> tuple[Rewrite, str | None]:
        """The row with its rewrite, and what is wrong with that. With `closes`, the answer is one sentence to add."""
        text = unwrapped(answer.text, draft.draft)
        if closes:
            # A writer that ran on has still written its first sentence.
            written = closing_sentence(text) or (text if answer.finish_reason != "length" else "")
            is_block = "\n" in draft.draft or not draft.draft.endswith((".", "!", "?"))
            rewrite = draft.draft + ("\n\n" if is_block else " ") + written
            is_cut, fault = not written, _closing_fault(written, draft.draft)
        else:
            written, rewrite = text, with_drafts_opening(text, draft.draft)
            is_cut, fault = True, _change_fault(text, rewrite, draft.draft)
        if answer.finish_reason in ("rejected", "content_filter"):
            fault = "was refused, or its draft is too long"
        elif answer.finish_reason == "length" and is_cut:
            fault = "is cut off"
        else:
            request = prompt_text(draft.messages)
            fault = self._fault(written, draft.draft, request) or fault or rewrite_fault(draft.draft, rewrite, request)
        return replace(draft, rewrite=rewrite), fault

    def _fault(self, written: str, draft: str, request: str) -> str | None:
        if not words_in(written):
            return "is empty"
        if is_refusal(written) and not is_refusal(draft) and not declines(draft):
            return "refuses"
        if is_looping(written) and not is_looping(draft):
            return "loops"
        if (_phrases(written) - _phrases(draft)) & self._told:
            return "echoes the brief"
        if TASK_WORDS.search(written) and not TASK_WORDS.search(draft):
            return "talks about the task"
        known = f"{request}\n{draft}".lower()
        if any(name.lower() not in known and re.search(rf"\b{re.escape(name)}\b", written) for name in self._names):
            return "has a name from the examples"
        return None


def stock_closings(rows: Mapping[int, Rewrite]) -> list[int]:
    """The rows whose closing sentence starts as too many earlier ones do.

    A control learns such a start as a way to end any reply, and then stops after one sentence.
    """
    most, counts, found = max(_FEW_ALIKE, round(_SHARE_ALIKE * len(rows))), Counter[str](), []
    for index, row in rows.items():
        start = next((word for word in words_in(row.rewrite.removeprefix(row.draft)) if word not in GRAMMAR_WORDS), "")
        counts[start] += 1
        if counts[start] > most:
            found.append(index)
    return found


def _change_fault(written: str, rewrite: str, draft: str) -> str | None:
    if SequenceMatcher(None, draft.split(), rewrite.split(), autojunk=False).ratio() > _COPY:
        return "copies the draft"
    words = content_words(draft)
    # Scripts with no spaces have whole clauses for words, and any edit changes them all.
    can_tell = len(words) >= _MIN_WORDS_TO_TELL and len(draft.split()) >= len(words)
    if can_tell and len(words & content_words(written)) < _MIN_KEPT * len(words):
        return "says something other than the draft"
    return None


def _closing_fault(sentence: str, draft: str) -> str | None:
    if _phrases(sentence) & _phrases(draft) or sentence.lower() in draft.lower():
        return "copies the draft"
    if "`" in sentence or any(map(str.isdigit, sentence)) or any(each.text != "one" for each in figures_in(sentence)):
        return "adds a figure or code to the answer"
    return "adds more than a short sentence" if len(sentence.split()) > _MAX_CLOSING_WORDS else None


def _phrases(text: str) -> set[tuple[str, ...]]:
    words = words_in(text)
    return {tuple(words[start : start + _ECHO_WORDS]) for start in range(len(words) - _ECHO_WORDS + 1)}
