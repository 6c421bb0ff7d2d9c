"""Starting a server on loopback, and timing its streams."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import tenor_command


@dataclass
class Answer:
    status: int
    text: str = ""
    # When the request was sent, and when each piece arrived.
    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process

    def post(self, request: bytes | dict[str, Any], leaves: bool = False) -> Answer:
        """Ask for a completion. With `leaves`, hang up after its first piece."""
        body, sent = request if isinstance(request, bytes) else json.dumps(request).encode(), time.perf_counter()
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                answer = Answer(response.status, sent=sent)
                for line in (line for line in response if line.startswith(b"data: {")):
                    answer.arrivals.append(time.perf_counter())
                    # A failure after the headers can only travel in the stream.
                    if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                        return Answer(500)
                    answer.text += "".join(choice["text"] for choice in event["choices"])
                    if leaves:
                        break
                return answer

    def mebibytes(self) -> float:
        return self.process.memory_info().rss / 2**20


def environment(source: Path | None) -> dict[str, str]:
    """For a process that runs the Tenor under `source`, or the installed one."""
    return dict(os.environ) | ({"PYTHONPATH": str(source)} if source else {})


@contextmanager
def tenor_server(*flags: object, source: Path | None = None) -> Iterator[Server]:
    command = [str(word) for word in tenor_command("serve", "--port", 0, *flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment(source)) as process:
        try:
            address = next(line for line in process.stderr if "http://" in line).partition("http://127.0.0.1:")[2]
            yield Server(int(address.partition("/")[0]), psutil.Process(process.pid))
        finally:
            process.terminate()
            process.communicate()


@contextmanager
def llama_server(program: Path, gguf: Path, threads: int) -> Iterator[Server]:
    """With its prompt cache off, since Tenor has none."""
    flags = ["-m", gguf, "--offline", "--host", "127.0.0.1", "--port", 0, "-t", threads, "--cache-ram", 0]
    with subprocess.Popen([str(word) for word in (program, *flags)], stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if "listening on http://" in line)
            yield Server(int(address.rpartition(":")[2]), psutil.Process(process.pid))
        finally:
            process.terminate()
            process.communicate()


def steered_request(prompts: list[str], number: int, tokens: int, **more: Any) -> dict[str, Any]:
    """Each number has its own prompt, steer and seed."""
    steer = {"positive": (number % 9 - 4) / 4}
    fields = {"prompt": prompts[number % len(prompts)], "steer": steer, "seed": number, "stream": True, "top_p": 0.8}
    return fields | {"max_tokens": tokens, "min_tokens": tokens, "repetition_penalty": 1} | more
