"""The real chat templates that `trl` ships, each on a tokenizer of bytes that has the template's markup as tokens."""

import re
from functools import cache
from importlib.metadata import distribution

from tests import tiny

# Each template's file, and the token that ends its turns.
FAMILIES = {
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "gemma4_v10": "<turn|>",
    "gptoss": "<|return|>",
    "mistral_medium_3_5": "<|end|>",
    "glm4_7": None,
    "lfm2_2_5": "<|im_end|>",
    "phi4_mini": "<|end|>",
}
WITH_TOOLS = [name for name in FAMILIES if name not in ("gemma", "phi4_mini")]
WITH_THOUGHTS = ["qwen3", "qwen3_5_think", "gemma4_v10", "gptoss", "mistral_medium_3_5", "glm4_7", "lfm2_2_5"]
_SPECIAL = re.compile(r'<\|[\w"]+\|>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>')
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response)>")


@cache
def tokenizer(family):
    made = tiny.tokenizer()
    made.chat_template = distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text("utf-8")
    made.add_special_tokens({"bos_token": "<|begin|>"} | ({"eos_token": "<|return|>"} if family == "gptoss" else {}))
    made.add_tokens(sorted(set(_SPECIAL.findall(made.chat_template))), special_tokens=True)
    made.add_tokens(sorted(set(_ADDED.findall(made.chat_template))))
    return made


def turn(role, content, **more):
    return {"role": role, "content": content, **more}
