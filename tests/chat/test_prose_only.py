"""A steer at the head or the logits leaves every part but the prose to the base model."""

from functools import cache

import pytest
import torch

import tenor
from tests import tiny

REPLIES = {
    "think": ("<think>abc abc</think>", "ab"),
    "json": ('{"a": "bcd"}', ""),
    "call": ('<tool_call>{"name": "f", "arguments": {"a": "b"}}</tool_call>', ""),
}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def tokenizer():
    (made := tiny.tokenizer()).chat_template = (
        "{{ tools[0].function.name ~ '<tool_call>' if tools }}" + tiny.CHAT_TEMPLATE
    )
    return made


@cache
def reciting_model():
    """It has learned `REPLIES` by heart."""
    model, encoder = tiny.model("llama", hidden_size=32, initializer_range=0.05), tokenizer()
    chats = [
        [{"role": "user", "content": name}, {"role": "assistant", "content": "".join(reply)}]
        for name, reply in REPLIES.items()
    ]
    rows = [encoder.apply_chat_template(chat, tools=TOOLS, return_tensors="pt")["input_ids"] for chat in chats]
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(120):
        sum(model(row, labels=row).loss for row in rows).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


@pytest.mark.parametrize("method", ["chrt", "gedi"])
def test_only_the_prose_changes(method):
    model = reciting_model()
    steer = tiny.train(model, method, chat=True).with_options(guard=None, fade=None).toward("digits", 50)
    base, steered = (
        tenor.generate(model, tokenizer(), list(REPLIES), each, tools=TOOLS, temperature=0, max_new_tokens=70, n=2)
        for each in (None, steer)
    )
    for samples in (base, steered):
        thought, data, call = samples[1::2]
        assert (thought.reasoning, data.text, call.finish_reason) == ("abc abc", REPLIES["json"][0], "tool_calls")
        assert call.tool_calls[0]["function"] == {"name": "f", "arguments": {"a": "b"}}
    assert base[0].text == "ab" != steered[0].text
