import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        task = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        self.server.tasks.append(task)
        self.send_response(200 if self.server.answer else 503)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        message = {"role": "assistant", "content": self.server.answer and self.server.answer(task)}
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def judge_server():
    """An OpenAI-style API that replies with its `answer` to each task, or is down if that is None."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.url, server.tasks = f"http://127.0.0.1:{server.server_port}/v1", []
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
