import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest

from tenor.engine.engine import Engine
from tests.server.calls import call, complete, wait_for_load


@contextmanager
def serving_command(control_folder, *flags):
    command = [sys.executable, "-m", "tenor", "serve", "--control", control_folder, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(word for line in process.stderr for word in line.split() if word.endswith("/v1,"))[:-1]
            assert url.startswith("http://127.0.0.1:")
            client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
            yield SimpleNamespace(client=client, port=urlsplit(url).port, process=process)
        finally:
            process.kill()


@pytest.mark.slow
def test_sigterm_finishes_what_is_in_flight(control_folder, model_folder):
    with serving_command(control_folder, "--batch-size", "1", "--shutdown-seconds", "120") as server:
        name, lengths = f"{model_folder.name}@digits", {"max_tokens": 120, "min_tokens": 120}
        stream = complete(server, model=name, n=8, stream=True, **lengths)
        chunks = [next(stream)]
        server.process.send_signal(signal.SIGTERM)
        chunks += stream
        assert [chunk.choices[0].finish_reason for chunk in chunks].count("length") == 8
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_sigterm_does_not_wait_for_a_client_that_has_stopped_reading(control_folder):
    flags = "--shutdown-seconds", "1", "--max-samples", "512"
    # The reply is larger than the buffers of both sockets.
    request = {"prompt": "a", "n": 512, "max_tokens": 120, "min_tokens": 120, "stream": True, "explain": True}
    body = json.dumps(request)
    with serving_command(control_folder, *flags) as server, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", server.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_for_load(server, running=0)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        log = server.process.stderr.read()
        assert "graceful shutdown exceeded" in log and "Traceback" not in log


def test_a_fault_in_the_engine_is_logged_and_answered_with_503(serve, monkeypatch, caplog):
    server = serve()
    monkeypatch.setattr(Engine, "step", lambda _: 1 / 0)
    assert [call(server, body={"prompt": "a"})[0] for _ in range(2)] == [503, 503]
    assert call(server, "/health")[:2] == (503, {"status": "failed", "running": 0, "waiting": 0})
    assert "The engine has stopped" in caplog.text and "ZeroDivisionError" in caplog.text
