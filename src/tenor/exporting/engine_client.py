"""Asking a running engine for its likeliest tokens, through the OpenAI API."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from pydantic import BaseModel, ValidationError

from tenor.runtime.errors import TenorError, first_line, listed, shortened

# The most that vLLM and Ollama give.
_CANDIDATES = 20
# An engine may load its model on the first request.
_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Position:
    """A token is its id where the engine gives one, and otherwise its text."""

    chosen: int | str
    log_probs: dict[int | str, float]


@dataclass(frozen=True)
class Continuation:
    prompt_tokens: int | None
    positions: list[Position]


class _Model(BaseModel):
    id: str
    owned_by: str | None = None


class _Models(BaseModel):
    data: list[_Model]


class _Token(BaseModel):
    token: str
    logprob: float | None
    id: int | None = None
    top_logprobs: list["_Token"] = []


class _LogProbs(BaseModel):
    """`content` is the form of a chat. The other two are the older form of a completion."""

    content: list[_Token] | None = None
    tokens: list[str] = []
    top_logprobs: list[dict[str, float]] = []


class _Choice(BaseModel):
    logprobs: _LogProbs | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice]
    usage: _Usage | None = None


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
        self._url, self._api_key = url.rstrip("/").removesuffix("/v1") + "/v1", api_key
        served = self._call("models", None, _Models).data
        self.model = model or _choose_model([each.id for each in served], likely_name)
        # A token's text is not always enough to tell which it is.
        ids = {"return_tokens_as_token_ids": True} if any(each.owned_by == "vllm" for each in served) else {}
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
        reply = self._call(route, self._body | body | {"max_tokens": max_tokens}, _Completion)
        found = next((choice.logprobs for choice in reply.choices if choice.logprobs), _LogProbs())
        positions = [
            Position(_identity(token.token, token.id), _log_probs(token.top_logprobs)) for token in found.content or []
        ] or [
            Position(_identity(token), {_identity(name): value for name, value in likeliest.items()})
            for token, likeliest in zip(found.tokens, found.top_logprobs, strict=False)
        ]
        return Continuation(reply.usage.prompt_tokens if reply.usage else None, positions)

    def _call(self, route: str, body: dict[str, Any] | None, reply_type: type[BaseModel]) -> Any:
        url = f"{self._url}/{route}"
        try:
            request = Request(url, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"})
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
            with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                return reply_type.model_validate_json(response.read())
        except HTTPError as error:
            reason = shortened(error.read(4096).decode(errors="replace").strip(), 300)
            mend = " Give its key with --api-key." if error.code == 401 else ""
            raise TenorError(f"{url} answered {error.code}: {reason}{mend}") from error
        except ValidationError as error:
            raise TenorError(f"{url} did not answer as the OpenAI API does. Check the address.") from error
        except (OSError, HTTPException, ValueError) as error:
            raise TenorError(f"Cannot reach {url} ({first_line(error)}). Is the engine running?") from error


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
