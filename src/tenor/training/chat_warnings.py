"""Rows that a chat template would not show to the model as their author meant."""

from collections.abc import Iterator
from itertools import chain

from transformers import PreTrainedTokenizerBase

from tenor.data.examples import LabelledData
from tenor.models.chat import around_reply, render_chat
from tenor.runtime.errors import shortened

_MARK = "TenorTurn"


def chat_warnings(data: LabelledData, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    rows = list(chain.from_iterable(data.by_label.values()))
    scaffolding = "".join(around_reply(tokenizer, [{"role": "user", "content": "Hello"}]))
    markup = [token for token in tokenizer.get_added_vocab() if token.strip() and token in scaffolding]
    if found := next((token for row in rows for token in markup if token in row.text), None):
        # The control stores its warnings, so none quotes a row.
        yield (
            f"A text holds {found}, which is the chat template's own markup, and is put inside the template again. "
            "Give the replies alone, or a messages column."
        )
    # One conversation for each role, since a template passes over a role that it does not know in silence.
    chats = {turn["role"]: row.prompt for row in rows if isinstance(row.prompt, list) for turn in row.prompt}
    for role, chat in chats.items():
        marked = [turn | {"content": _MARK} if turn["role"] == role else turn for turn in chat]
        if role != "assistant" and _MARK not in render_chat(tokenizer, marked, open_turn=True):
            yield f"This model's chat template leaves out the turns of the role {shortened(role)!r}. Rename that role."
