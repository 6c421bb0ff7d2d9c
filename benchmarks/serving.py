"""`tenor serve` under load on loopback: throughput, latency, agreement, and mixed requests. Run it idle."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.common import parser, print_table, read_rows
from benchmarks.controls import trained
from benchmarks.servers import steered_request, tenor_server

CLIENTS = 16
_MALFORMED = [b"{", b"[]", b'{"prompt": 3}', b'{"prompt": "a", "n": 999}', b'{"prompt": "a", "steer": {"no": 1}}']
_MALFORMED += [b'{"prompt": "a", "max_tokens": 1000000}', b'{"prompt": "a", "logit_bias": {"a": 5}}', b"\xff\xfe"]


def load(clients: int) -> tuple[list[str], float, list[str]]:
    """The texts, the tokens a second, and a row of the table."""
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(server.post, (body(n, arguments.tokens) for n in range(arguments.requests))))
    rate = arguments.requests * arguments.tokens / (time.perf_counter() - started)
    waits = np.percentile([answer.arrivals[0] - answer.sent for answer in answers], [50, 95])
    return [answer.text for answer in answers], rate, [f"{1000 * wait:.0f} ms" for wait in waits]


def mixed_request(number: int) -> str:
    draw = random.Random(number)
    kind = draw.choices(["streamed", "whole", "malformed", "dropped"], [4, 2, 2, 2])[0]
    requests = {
        "streamed": body(number, draw.randint(1, 12), stop=[" the"]),
        "whole": body(number, draw.randint(1, 12), stream=False, n=draw.randint(1, 3)),
        "malformed": draw.choice(_MALFORMED),
        "dropped": body(number, 500),
    }
    return f"{kind} {server.post(requests[kind], leaves=kind == 'dropped').status}"


def mixed_rows() -> Iterator[list[object]]:
    with ThreadPoolExecutor(CLIENTS) as pool:
        for numbers in np.array_split(np.arange(arguments.mixed), 4):
            seen = Counter(pool.map(mixed_request, numbers.tolist()))
            answers = ", ".join(f"{kind}: {count}" for kind, count in sorted(seen.items()))
            yield [numbers[-1] + 1, answers, f"{server.mebibytes():.0f} MiB"]


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--requests", type=int, default=112, help="for one client, and again for 16")
    flags.add_argument("--tokens", type=int, default=32, help="in each of those")
    flags.add_argument("--mixed", type=int, default=1000, help="requests of all kinds")
    arguments = flags.parse_args()
    prompts = [row["prompt"] for row in read_rows(arguments.data / "prompts_sentiment/negative.jsonl", 100)]
    body = partial(steered_request, prompts)
    with tenor_server("--control", trained(arguments, "sst2"), "--device", arguments.device) as server:
        server.post(body(0, 8))
        runs = {clients: load(clients) for clients in (1, CLIENTS)}
        print_table(
            ["Clients", "Tokens a second", "÷ one client", "First token, median", "95th percentile"],
            (
                [clients, f"{rate:.0f}", f"{rate / runs[1][1]:.1f}", *waits]
                for clients, (_, rate, waits) in runs.items()
            ),
        )
        same = sum(alone == among for alone, among in zip(runs[1][0], runs[CLIENTS][0], strict=True))
        print(f"\n{same} of {arguments.requests} seeded requests gave the same text alone and among the others.")
        print_table(["Mixed requests", "Kind and status", "The server's memory"], mixed_rows())
