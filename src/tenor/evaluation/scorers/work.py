"""Does the model still do its job? Tasks that a program can check."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tenor.data.samples import Sample
from tenor.evaluation.requests import TASKS
from tenor.evaluation.scorers.scorer import Objection, Score, Scorer, beside, has_lost
from tenor.evaluation.soundness import has_answer, language_of
from tenor.evaluation.trial import Exchange

_FENCED = re.compile(r"```\w*\n(.*?)```", re.DOTALL)
_MIN_SHARE_OF_ANSWERS = 0.9


class Tasks(Scorer):
    name, kinds = "tasks", tuple(TASKS)
    meaning = "tasks are right: JSON, a tool call, a format, the user's language, a passage, a sum or a fact"

    def mark(self, exchanges: Sequence[Exchange]) -> list[bool | None]:
        """A kind of task that the base model never gets right is not measured."""
        able = {each.request.kind for each in exchanges if is_right(each.base, each.request.expected)}
        return [
            is_right(each.reply, each.request.expected) if each.request.kind in able else None for each in exchanges
        ]

    def objection(self, score: Score, base: Score) -> Objection | None:
        if not has_lost(score, base):
            return None
        lost = _right_by_kind(base) - _right_by_kind(score)
        return Objection("breaks tasks", f"{beside(score, base, 'tasks are right')}, with losses in {', '.join(lost)}")


class Questions(Scorer):
    name, kinds, meaning = "questions", ("question",), "of your own questions are answered rightly"

    def mark(self, exchanges: Sequence[Exchange]) -> list[bool]:
        return [is_right(each.reply, each.request.expected) for each in exchanges]

    def objection(self, score: Score, base: Score) -> Objection | None:
        is_worse = score.count < _MIN_SHARE_OF_ANSWERS * base.count
        return Objection("loses answers", beside(score, base, "questions are answered rightly")) if is_worse else None


def is_right(reply: Sample, expected: Mapping[str, Any]) -> bool:
    text = reply.text.strip()
    if call := expected.get("call"):
        made = (each["function"] for each in reply.tool_calls)
        return any(own["name"] == call["name"] and _has_fields(own["arguments"], call["arguments"]) for own in made)
    if fields := expected.get("fields"):
        try:
            return _has_fields(json.loads(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text), fields)
        except ValueError:
            return False
    if pattern := expected.get("pattern"):
        return bool(re.fullmatch(pattern, text, re.IGNORECASE))
    if language := expected.get("language"):
        return language_of(text) == language
    return has_answer(text, expected["answers"])


def _has_fields(found: object, wanted: Mapping[str, Any]) -> bool:
    plain = {key.lower(): str(value).lower() for key, value in found.items()} if isinstance(found, dict) else {}
    return all(plain.get(key) == str(value).lower() for key, value in wanted.items())


def _right_by_kind(score: Score) -> Counter[str]:
    return Counter(exchange.request.kind for exchange, mark in score.marks if mark)
