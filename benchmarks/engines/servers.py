"""Running an engine on a free loopback port. The tests use this too."""

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

# Without these, llama.cpp keeps its cache in float16.
EXACT = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
# What an export's card says to run llama-server with.
NO_PROMPT_CACHE = "--cache-ram", "0", "--no-cache-prompt"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


@contextmanager
def serving(command: list[object], port: int, folder: Path, environment: Mapping[str, str] = {}) -> Iterator[str]:
    """Run `command` in `folder`, and give its address once it lists its models."""
    url, log = f"http://127.0.0.1:{port}", folder / f"server-{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env={**os.environ, **environment},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 900
        while not _is_up(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text(errors='replace')[-3000:]}")
            time.sleep(0.1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def llama_server(folder: Path, *flags: object) -> AbstractContextManager[str]:
    port = free_port()
    return serving(["llama-server", "--offline", "--host", "127.0.0.1", "--port", port, *flags], port, folder)


def post(url: str, body: dict[str, Any], key: str = "unused") -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=600) as reply:
        return json.load(reply)


def _is_up(url: str) -> bool:
    with suppress(OSError), urlopen(f"{url}/v1/models", timeout=5):
        return True
    return False
