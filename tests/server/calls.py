"""Talking to a test's own server without a client's help."""

import json
import time
from contextlib import closing
from http.client import HTTPConnection


def call(server, path="/v1/completions", body=None, method=None, **headers):
    """The status, the parsed answer and its headers."""
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        raw = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, raw, headers)
        response = connection.getresponse()
        text = response.read()
        return response.status, json.loads(text) if text.startswith(b"{") else text, response.headers


def wait_for_load(server, **wanted):
    # Only so that a hang ends. A slow machine must not fail.
    deadline = time.monotonic() + 180
    while not wanted.items() <= (load := call(server, "/health")[1]).items():
        assert time.monotonic() < deadline, load
        time.sleep(0.005)


def complete(server, prompt="ab", model="model", n=1, stop=None, stream=False, seed=0, max_tokens=12, **extra):
    return server.client.completions.create(
        model=model, prompt=prompt, n=n, stop=stop, stream=stream, seed=seed, max_tokens=max_tokens, extra_body=extra
    )


def text_of(server, *arguments, **settings):
    return complete(server, *arguments, **settings).choices[0].text
