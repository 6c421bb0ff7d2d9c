"""Runs in mlx-lm's own environment, and answers each line of JSON with another."""

import json
import sys
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.tuner.utils import load_adapters
from mlx_lm.utils import load_model


def log_probs(model: Any, tokens: list[int]) -> list[float]:
    logits = model(mx.array([tokens]))[0, -1]
    return (logits - mx.logsumexp(logits)).tolist()


@cache
def in_float32(model: str, adapter: str) -> tuple[Any, Any]:
    loaded, tokenizer = mlx_lm.load(model, adapter_path=adapter)
    loaded.set_dtype(mx.float32)
    return loaded, tokenizer


def answer(model: str, adapter: str, tokens: list[int] | None = None, request: str = "", most: int = 0) -> Any:
    if tokens:
        tiny = load_model(Path(model))[0]
        return [log_probs(tiny, tokens), log_probs(load_adapters(tiny, adapter).eval(), tokens)]
    loaded, tokenizer = in_float32(model, adapter)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": request}], add_generation_prompt=True)
    return mlx_lm.generate(loaded, tokenizer, prompt, max_tokens=most)


for line in sys.stdin:
    print(json.dumps(answer(**json.loads(line))), flush=True)
