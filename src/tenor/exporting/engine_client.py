"""Asking a running engine for its likeliest tokens, through the OpenAI API."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from tenor.runtime.errors import TenorError, listed, shortened
from tenor.runtime.openai_api import api_errors, openai_client

# The most that vLLM and Ollama give.
_CANDIDATES = 20


@dataclass(frozen=True)
class Position:
    """A token is its id where the engine gives one, and otherwise its text."""

    chosen: int | str
    log_probs: dict[int | str, float]


@dataclass(frozen=True)
class Continuation:
    prompt_tokens: int | None
    positions: list[Position]


class _Token(BaseModel):
    token: str
    logprob: float | None
    id: int | None = None
    top_logprobs: list["_Token"] = []


class _LogProbs(BaseModel):
    """`content` is a chat's form, which llama.cpp also uses for a completion. The other two are a completion's."""

    content: list[_Token] | None = None
    tokens: list[str] = []
    top_logprobs: list[dict[str, float]] = []


class EngineClient:
    """One model of one engine.

    Args:
        url: The server's address, with or without /v1.
        model: The name to ask for. By default it is `likely_name` if that is served, or else the only model.
        extra_body: Added to every request, such as llama.cpp's `lora`.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        likely_name: str | None = None,
        api_key: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise TenorError(f"--check takes an engine's address, as in http://127.0.0.1:8000, not {shortened(url)!r}.")
        self._client = openai_client(url, api_key)
        with api_errors(self._client):
            served = {each.id: each.owned_by for each in self._client.models.list().data}
        self.model = model or _choose_model(list(served), likely_name)
        # A token's text is not always enough to tell which it is.
        ids = {"return_tokens_as_token_ids": True} if "vllm" in served.values() else {}
        self._body = {"model": self.model, "temperature": 0, **ids, **(extra_body or {})}

    def continuation(
        self, prompt: str, chat: bool, max_tokens: int, template_arguments: Mapping[str, Any]
    ) -> Continuation:
        if chat:
            messages = [{"role": "user", "content": prompt}]
            route, body = "chat/completions", {"messages": messages, "logprobs": True, "top_logprobs": _CANDIDATES}
            body |= {"chat_template_kwargs": template_arguments} if template_arguments else {}
        else:
            route, body = "completions", {"prompt": prompt, "logprobs": _CANDIDATES}
        with api_errors(self._client):
            # Posted as plain JSON: engines add fields of their own, and the client deprecates `completions.create`.
            reply: Any = self._client.post(route, body=self._body | body | {"max_tokens": max_tokens}, cast_to=object)
            given: Any = next((choice["logprobs"] for choice in reply["choices"] if choice.get("logprobs")), {})
            found = _LogProbs.model_validate(given)
            prompt_tokens = (reply.get("usage") or {}).get("prompt_tokens")
        positions = [
            Position(_identity(token.token, token.id), _log_probs(token.top_logprobs)) for token in found.content or []
        ] or [
            Position(_identity(token), {_identity(name): value for name, value in likeliest.items()})
            for token, likeliest in zip(found.tokens, found.top_logprobs, strict=False)
        ]
        return Continuation(prompt_tokens, positions)


def _choose_model(served: list[str], likely_name: str | None) -> str:
    if likely_name and {likely_name, f"{likely_name}:latest"} & set(served):
        return likely_name
    if len(served) != 1:
        raise TenorError(f"Say which model to check, with --served-as. The engine lists: {listed(served)}.")
    return served[0]


def _identity(text: str, token_id: int | None = None) -> int | str:
    if token_id is not None:
        return token_id
    return int(number) if text.startswith("token_id:") and (number := text.partition(":")[2]).isdecimal() else text


def _log_probs(tokens: list[_Token]) -> dict[int | str, float]:
    # Reversed, so that of two tokens with one text the likelier stays.
    return {_identity(each.token, each.id): each.logprob for each in reversed(tokens) if each.logprob is not None}
