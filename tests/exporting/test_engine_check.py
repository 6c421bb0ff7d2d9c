"""The check against a stand-in engine, which answers from a model that each test chooses."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import tenor
from benchmarks.engines.servers import free_port
from tenor import TenorError
from tenor.exporting.engine_check import compare_engine
from tenor.exporting.engine_client import Continuation, EngineClient, Position
from tests import tiny
from tests.exporting.steers import random_control

JSON = {"Content-Type": "application/json"}


@pytest.fixture
def serve():
    """Starts a server whose `answer(body)` gives a reply, or a status, headers and text. Returns its address."""
    servers = []

    def start(answer, requests=None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
                if requests is not None:
                    requests.append((self.path, self.headers, body))
                reply = answer(body)
                is_json = isinstance(reply, dict)
                status, headers, text = (200, JSON, json.dumps(reply)) if is_json else reply
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

            do_POST = do_GET

            def log_message(self, *arguments):
                pass

        servers.append(server := HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def stand_in(serve):
    """A client of an engine that gives tokens as text, in the older form of a completion."""

    def start(model, served=("only",), opening="", **arguments):
        listing = {"data": [{"id": name} for name in served]}
        return EngineClient(serve(lambda body: complete(model, opening, body) if body else listing), **arguments)

    def complete(model, opening, body):
        tokenizer = tiny.tokenizer()
        tokens, chosen, likeliest = tokenizer(opening + body["prompt"]).input_ids, [], []
        usage = {"prompt_tokens": len(tokens)}
        for _ in range(body["max_tokens"]):
            values, ids = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).topk(body["logprobs"])
            texts = tokenizer.batch_decode(ids[:, None])
            tokens.append(int(ids[0]))
            chosen.append(texts[0])
            likeliest.append(dict(zip(texts, values.tolist(), strict=True)))
        return {"choices": [{"logprobs": {"tokens": chosen, "top_logprobs": likeliest}}], "usage": usage}

    return start


def quantised(model, levels=63):
    for weight in model.parameters():
        step = weight.abs().amax(-1, keepdim=True) / levels
        weight.data = (weight / step).round() * step
    return model


@pytest.mark.parametrize("strength, verdict", [(1, "as meant. It differs by more than rounding"), (0, "not steered")])
def test_it_allows_for_quantisation(strength, verdict, tokenizer, stand_in):
    steer = random_control(model := tiny.model("llama")).toward("pirate")
    rounded = tenor.apply(quantised(tiny.model("llama")), steer)
    found = compare_engine(stand_in(rounded if strength else quantised(tiny.model("llama"))), model, tokenizer, steer)
    assert verdict in found.verdict() and found.largest_difference > 0.05


@pytest.mark.parametrize("strength, factor", [(0.8, 0.8), (1, None), (1.25, 1.25)])
def test_a_close_strength_is_found_even_where_the_share_would_pass(strength, factor, tokenizer, stand_in, monkeypatch):
    monkeypatch.setattr("tenor.exporting.engine_check._SHARE_TOLERANCE", 0.45)
    steer = random_control(model := tiny.model("llama")).toward("pirate")
    found = compare_engine(stand_in(tenor.apply(model, strength * steer)), model, tokenizer, steer)
    assert (found.better_factor, found.is_steered_as_meant) == (factor, strength == 1)


def test_another_prompt_is_found_though_the_weights_are_right(tokenizer, stand_in):
    steer = random_control(model := tiny.model("llama")).toward("pirate")
    assert compare_engine(stand_in(tenor.apply(model, steer)), model, tokenizer, steer).largest_difference < 1e-4
    found = compare_engine(stand_in(tenor.apply(model, steer), opening="Hi. "), model, tokenizer, steer)
    assert not found.is_steered_as_meant and "chat template" in found.verdict()


def test_the_model_is_the_one_named_or_the_cards_or_the_only_one(stand_in):
    served = "base", "pirate:latest"
    assert stand_in(None, served, likely_name="pirate").model == "pirate"
    assert stand_in(None, likely_name="pirate").model == "only"
    with pytest.raises(TenorError, match=r"--served-as.*'base', 'pirate:latest'"):
        stand_in(None, served, likely_name="child")


@pytest.mark.parametrize("chat", [True, False])
def test_tokens_are_read_by_id_and_extra_fields_are_sent(chat, serve):
    likeliest = [{"token": "a", "id": 7, "logprob": -1}, {"token": "token_id:8", "logprob": -2}]
    likeliest.append({"token": "never", "logprob": None})
    reply = {"choices": [{"logprobs": {"content": [likeliest[0] | {"top_logprobs": likeliest}]}}]}
    url = serve(lambda body: reply if body else {"data": [{"id": "only", "owned_by": "vllm"}]}, requests := [])
    engine = EngineClient(f"{url}/v1/", extra_body={"lora": [1], "max_tokens": 99})
    assert engine.continuation("Hi", chat, 3, {"think": False}) == Continuation(None, [Position(7, {7: -1, 8: -2})])
    path, _, body = requests[-1]
    assert path == ("/v1/chat/completions" if chat else "/v1/completions")
    assert (body["lora"], body["max_tokens"], body["temperature"]) == ([1], 3, 0) and body["return_tokens_as_token_ids"]
    assert body.get("chat_template_kwargs") == ({"think": False} if chat else None)


@pytest.mark.parametrize("key", [None, "mine"])
def test_nothing_meant_for_openai_reaches_an_engine(key, serve, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: secret\nAuthorization: Bearer secret")
    url = serve(lambda body: {"choices": [], "data": [{"id": "only"}]}, requests := [])
    EngineClient(url, api_key=key).continuation("Hi", True, 1, {})
    assert [headers["Authorization"] for _, headers, _ in requests] == [key and "Bearer mine"] * 2
    assert not any("secret" in str(headers) for _, headers, _ in requests)


def test_a_redirect_is_named_and_not_followed(serve):
    elsewhere = serve(lambda body: {"data": [{"id": "only"}]}, requests := [])
    with pytest.raises(TenorError, match=f"307: it redirects to {elsewhere}"):
        EngineClient(serve(lambda body: (307, {"Location": elsewhere}, "")), api_key="mine")
    assert not requests


@pytest.mark.parametrize("at_listing", [True, False])
@pytest.mark.parametrize(
    "reply, message",
    [
        ((401, {}, "No."), "401: No. Give its key with --api-key"),
        ((500, JSON, '{"error": "full"}'), "500: .*full"),
        ((200, {"Content-Type": "text/html"}, "<p>Hello"), "did not answer as the OpenAI API does"),
        ((200, JSON, "{"), "did not answer as the OpenAI API does"),
        ({"other": 1}, "did not answer as the OpenAI API does"),
    ],
)
def test_a_refusal_or_a_strange_reply_is_explained(reply, message, at_listing, serve):
    url = serve(lambda body: reply if body or at_listing else {"data": [{"id": "only"}]})
    with pytest.raises(TenorError, match=message):
        EngineClient(url).continuation("Hi", False, 1, {})


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--check", "127.0.0.1:8000"], "as in http://"),
        (["--check", f"http://127.0.0.1:{free_port()}"], "Is the engine running?"),
        (["--check", "http://127.0.0.1:port"], "Cannot reach"),
        (["--check", f"http://127.0.0.1:{free_port()}", "--extra-body", "[1]"], "JSON object"),
        (["--served-as", "x", "-o", "out"], "go with --check"),
        ([], "with -o"),
    ],
    ids=range(6),
)
def test_a_mistake_is_named_before_the_model_loads(flags, message, run, tmp_path):
    random_control(tiny.model()).save_pretrained(tmp_path)
    status, _, error = run("export", "--control", tmp_path, "--toward", "pirate", "--model", "never/loaded", *flags)
    assert status == 2 and message in error
