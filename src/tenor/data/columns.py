"""Finding the columns that hold the text, the label and the prompt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from tenor.runtime.errors import TenorError, listed

_LONGEST_NAME = 1000


@dataclass(frozen=True)
class Role:
    """A column to look for. `name` is its usual name, and wins over `aliases`. `given` is the user's choice."""

    name: str
    aliases: tuple[str, ...] = ()
    given: str | None = None
    # Whether a --NAME-column flag exists.
    has_flag: bool = True
    is_optional: bool = False

    def matches(self, column: object) -> bool:
        wanted = (self.given,) if self.given is not None else (self.name, *self.aliases)
        if not isinstance(column, str) or len(column) > _LONGEST_NAME:
            return False
        # The questions of a Label Studio export are called whatever their author chose.
        is_answer = wanted[0] == "label" and self.given is None and column.startswith("annotations.")
        return (
            is_answer or plain_name(column.removeprefix("annotations.")) in _plain_names(wanted) or column == self.given
        )

    def is_own_name(self, column: object) -> bool:
        return self.matches(column) and (self.given is not None or plain_name(str(column)) == self.name)

    def find(self, columns: Sequence[str], source: str) -> str | None:
        """The one column in this role, or None if there is none and the user named none."""
        found = [column for column in columns if self.matches(column)]
        exact = [column for column in found if column == self.given]
        # What annotators answered wins over a label that came with the task.
        answers = [column for column in found if column.startswith("annotations.")]
        found = exact or answers or [column for column in found if plain_name(column) == self.name] or found
        if len(found) > 1:
            advice = self.advice() if len(set(found)) > 1 else "Rename one."
            raise TenorError(f"{source} has more than one {self.name} column: {listed(found)}. {advice}")
        if not found and self.given is not None:
            raise TenorError(f"{source} has no column {self.given!r}. Its columns are: {listed(columns)}.")
        return found[0] if found else None

    def require(self, columns: Sequence[str], source: str) -> str:
        column = self.find(columns, source)
        if column is None and self.has_flag and {"draft", "rewrite"} <= set(columns):
            raise TenorError(f"{source} has no {self.name} column. It is a sheet of rewrites: give it as --rewrites.")
        if column is None:
            raise TenorError(
                f"{source} has no {self.name} column. Its columns are: {listed(columns)}. {self.advice()} "
                f"If those are not names, add a header row.{unlabelled_hint([self])}"
            )
        return column

    def advice(self) -> str:
        if self.has_flag:
            return f"Name the right one with --{self.name}-column ({self.name}_column in Python)."
        return f"Call the right one {self.name!r}."


def unlabelled_hint(roles: Sequence[Role]) -> str:
    """Where training data lacks labels, a sentence to end the message with."""
    if any(role.name == "label" and role.has_flag and role.given is None for role in roles):
        return " To learn one voice from texts with no labels, give them as --examples (examples in Python)."
    return ""


def count_required_roles(names: Sequence[object], roles: Sequence[Role]) -> int:
    """How many of the roles that a table must have are among `names`. A pair's two sides are text and label in one."""
    needed = [role for role in roles if not role.is_optional]
    is_pair = any(all(any(map(side.matches, names)) for side in pair) for pair in PAIRS)
    is_pair = is_pair or any(map(REJECTED_REPLY.matches, names))
    if is_pair and any(role.name == "label" and role.given is None for role in needed):
        return len(needed)
    return sum(any(map(role.matches, names)) for role in needed)


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", " ", column).strip().lower()


@lru_cache(maxsize=1024)
def _plain_names(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(plain_name, names))


RESPONSE_NAMES = ("response", "completion", "continuation", "answer", "reply", "output")
MESSAGES_NAMES = ("messages", "conversation", "conversations")
TEXT_NAMES = (
    *("texts", "sentence", "sentences", "review", "reviews", "review text", "content", "comment", "comments"),
    *("comment text", "body", "tweet", "message", "document", "utterance", "description", "feedback"),
    *RESPONSE_NAMES,
    *MESSAGES_NAMES,
)
LABEL_NAMES = (
    *("labels", "label text", "label name", "class", "category", "sentiment", "topic", "emotion", "tone", "style"),
    *("target", "tag", "polarity", "intent", "attribute", "rating", "stars", "label.responses"),
)
PROMPT_NAMES = ("prompts", "instruction", "question", "input", "query", "request")
# ms-swift's pairs have no column of chosen replies: that one is the row's own reply.
REJECTED_REPLY = Role("rejected response", ("response rejected", "rejected messages"))
# The columns of a row that holds both sides. Each side's first name is its label.
PAIRS = (
    (
        Role("chosen", ("chosen response", "response chosen", "chosen messages", "preferred", "preferred output")),
        Role("rejected", (REJECTED_REPLY.name, *REJECTED_REPLY.aliases, "dispreferred", "non preferred output")),
    ),
    (Role("positive", ("pos",)), Role("negative", ("neg",))),
    (Role("matching", ("answer matching behavior",)), Role("not matching", ("answer not matching behavior",))),
)
