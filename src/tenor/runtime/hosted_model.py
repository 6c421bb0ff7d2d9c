"""A chat model behind an OpenAI-style API, as judges and writers use it: many requests, each of which costs money."""

import json
import os
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import count
from pathlib import Path
from threading import Event, Lock
from typing import Any, NamedTuple

from openai import APIConnectionError, APIStatusError, APITimeoutError

from tenor.runtime.errors import TenorError, warn
from tenor.runtime.journal import Keep, make_once
from tenor.runtime.logging import logger
from tenor.runtime.openai_api import api_errors, describe_failure, openai_client
from tenor.runtime.progress import Advance

_REQUESTS_AT_A_TIME = 8
_RETRIES, _FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 6, 1.0, 600
# With these, a server may be refusing one text (a content filter, a context limit), or a setting, or the account.
_REJECTIONS = (400, 403, 413, 422, 451)
_PROBE = "Reply with the word OK."
_CHARACTERS_A_TOKEN = 4
# Anything shorter is a placeholder such as "none", which an answer may hold as a word.
_SHORTEST_KEY = 12


class Answer(NamedTuple):
    """`finish_reason` is the API's, or "rejected" where the server gave no reply to this one prompt."""

    text: str
    finish_reason: str


REJECTED = Answer("", "rejected")


class _Stopped(Exception):
    """Another request has failed, so this one is not sent."""


class HostedModel:
    """The key is read from the environment variable `key_variable`. `sends` names the user's data in the notice."""

    def __init__(self, url: str, name: str, key_variable: str, sends: str, temperature: float, seconds: float) -> None:
        self.name, self._key_variable, self._sends, self._seconds = name, key_variable, sends, seconds
        self._key = os.environ.get(key_variable, "").strip()
        self._url = url
        with openai_client(url, self._key) as client:
            self.host, self._base_url = client.base_url.netloc.decode(), str(client.base_url)
        self._settings = {"temperature": temperature}
        self._has_answered, self._announced, self._not_before = False, 0, 0.0
        self._rejections: list[str] = []
        self._stop, self._diagnosing = Event(), Lock()

    def announce(self, requests: int, characters: int, amount: str = "about") -> None:
        """Tell the user what will leave the machine. `ask` does so itself for any requests beyond these."""
        self._announced = requests
        logger.info(
            f"Sending {self._sends} to {self.host}, for the model {self.name}: {amount} {requests:,} requests and "
            f"{characters // _CHARACTERS_A_TOKEN:,} input tokens."
        )

    def check(self) -> None:
        """One small request, which fails if the address, the key or the model's name is wrong."""
        logger.info(f"Checking that {self.host} serves {self.name}, with one request of about 10 tokens.")
        self._announced += 1
        self.ask([_PROBE])

    def ask(
        self, prompts: Sequence[str], journal: Path | None = None, advance: Advance = lambda _: None
    ) -> list[Answer]:
        """Each prompt is a user's turn. Answers go into `journal` as they come, and those there are not asked for."""

        def ask_rest(indices: list[int], keep: Keep) -> None:
            if unannounced := indices[self._announced :]:
                characters = sum(len(prompts[index]) for index in unannounced)
                self.announce(len(unannounced), characters, "a further" if self._has_answered else "about")
            self._announced = max(0, self._announced - len(indices))
            advance(len(prompts) - len(indices))
            self._ask_all({index: prompts[index] for index in indices}, keep, advance)

        lines = make_once(journal, [(self._base_url, self.name, prompt) for prompt in prompts], ask_rest)
        if rejections := self._rejections:
            self._rejections = []
            warn(f"{len(rejections):,} of {len(prompts):,} requests were rejected. For one, {rejections[0]}")
        return [Answer(*json.loads(line)) if line else REJECTED for line in lines]

    def _ask_all(self, prompts: dict[int, str], keep: Keep, advance: Advance) -> None:
        self._stop.clear()
        with openai_client(self._url, self._key) as self._client, ThreadPoolExecutor(_REQUESTS_AT_A_TIME) as pool:
            # The first goes alone, so that a wrong key or setting costs one request.
            alone = 0 if self._has_answered else 1
            for indices in (list(prompts)[:alone], list(prompts)[alone:]):
                pending = {}
                try:
                    for index in indices:
                        pending[pool.submit(self._answer, prompts[index])] = index
                    for future in as_completed(pending):
                        with suppress(_Stopped):
                            if answer := future.result():
                                keep(pending[future], json.dumps(answer))
                            del pending[future]
                            advance(1)
                except BaseException:
                    # After a failure or Ctrl-C, the requests in flight are still paid for.
                    self._stop.set()
                    for future in as_completed(pending):
                        if not future.exception() and (answer := future.result()):
                            keep(pending[future], json.dumps(answer))
                    raise

    def _answer(self, prompt: str) -> Answer | None:
        """None if the server rejects this prompt, and takes others."""
        try:
            with api_errors(self._client, self._key_variable):
                while True:
                    try:
                        return self._with_retries(prompt, settings := self._settings)
                    except APIStatusError as error:
                        if error.status_code not in _REJECTIONS:
                            raise
                        if self._is_caused_by_prompt(settings):
                            self._rejections.append(describe_failure(self._client, error))
                            return None
        except TenorError:
            self._stop.set()
            raise

    def _is_caused_by_prompt(self, settings: dict[str, float]) -> bool:
        """Servers word their errors in many ways, so a harmless prompt finds the cause. False means: send it again."""
        with self._diagnosing:
            if settings != self._settings:
                return False
            try:
                self._with_retries(_PROBE, settings)
            except APIStatusError as error:
                if not settings or error.status_code not in _REJECTIONS:
                    raise
                # Reasoning models take no temperature.
                self._settings = {}
                return False
            return True

    def _with_retries(self, prompt: str, settings: dict[str, float]) -> Answer:
        for retries in count():
            if self._stop.wait(max(0, self._not_before - time.monotonic())):
                break
            try:
                return self._request(prompt, settings)
            except (APIStatusError, APIConnectionError) as error:
                if retries == _RETRIES or not self._is_transient(error, retries):
                    raise
                seconds = _retry_after(error) or _FIRST_WAIT_SECONDS * 2**retries * random.uniform(0.75, 1)
                if seconds > _LONGEST_WAIT_SECONDS:
                    raise TenorError(
                        f"{self.host} asks for a wait of {seconds / 60:,.0f} minutes. Run the same command then."
                    ) from None
                # A limit is on the account, so every thread waits.
                self._not_before = max(self._not_before, time.monotonic() + seconds)
        raise _Stopped

    def _is_transient(self, error: APIStatusError | APIConnectionError, retries: int) -> bool:
        if isinstance(error, APIStatusError):
            status = error.status_code
            is_transient = status in (408, 409, 429) or (status >= 500 and status != 501)
            return is_transient and error.code != "insufficient_quota"
        if isinstance(error, APITimeoutError):
            return self._has_answered and not retries
        # An address that has never taken a connection is a wrong one.
        return self._has_answered or type(error.__cause__).__name__ not in ("ConnectError", "UnsupportedProtocol")

    def _request(self, prompt: str, settings: dict[str, float]) -> Answer:
        # A lone surrogate cannot be encoded.
        messages = [{"role": "user", "content": prompt.encode(errors="replace").decode()}]
        body = {"model": self.name, "messages": messages, **settings}
        reply: Any = self._client.post(
            "chat/completions", body=body, cast_to=object, options={"timeout": self._seconds}
        )
        # A content filter leaves out the choice, its message or its content. With an error, the API itself has failed.
        choices = reply.get("choices") if "id" in reply and not reply.get("error") else reply["choices"]
        self._has_answered = True
        choice = (choices or [None])[0] or {}
        if not (content := (choice.get("message") or {}).get("content")):
            return Answer("", "length") if choice.get("finish_reason") == "length" else REJECTED
        text = "".join(part.get("text", "") for part in content) if isinstance(content, list) else str(content)
        text = text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_KEY else text
        return Answer(text, choice.get("finish_reason") or "stop")


def _retry_after(error: APIStatusError | APIConnectionError) -> float:
    """The header is a number of seconds or a date. 0 if there is none."""
    value = error.response.headers.get("retry-after", "") if isinstance(error, APIStatusError) else ""
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0
