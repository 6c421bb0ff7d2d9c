"""Time and peak memory of each long command, at a size and at ten times it. Run it idle."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import (
    NUCLEUS,
    SENTIMENT_JUDGE,
    cache_path,
    cached_rows,
    measured,
    parser,
    print_table,
    read_rows,
    tenor_command,
)
from benchmarks.comparison.contenders import control_of
from benchmarks.controls import trained
from tenor.evaluation.prompt_sets import split_in_half
from tenor.runtime.atomic_files import write_json_lines

# The smaller size of each, and what it counts.
SIZES = {
    "train": (3200, "tokens"),
    "corpus": (2000, "tokens"),
    "generate": (200, "samples"),
    "evaluate": (60, "samples"),
    "prompts": (60, "prompts"),
}


def command(name: str, size: int, scratch: Path) -> list[object]:
    data, rows, output = arguments.data, scratch / "rows.jsonl", scratch / "out"
    judge = ["--judge", SENTIMENT_JUDGE, "--label", "positive"]
    if name == "train":
        return [
            "train",
            data / "sst2/train.jsonl",
            "--model",
            arguments.model,
            f"--set=token_budget={size}",
            "-o",
            output,
        ]
    if name == "corpus":
        shutil.copytree(control_of(arguments, "grace", "ag_news", 8000), output)
        return ["corpus", "add", output, data / "bbc_news/train.jsonl", "--max-tokens", size]
    if name == "prompts":
        return ["prompts", "build", data / "imdb/train.jsonl", *judge, "-n", size, "-o", output]
    if name == "evaluate":
        halves = (split_in_half(row["text"]) for row in read_rows(data / "ag_news/train.jsonl", size))
        write_json_lines(rows, ({"prompt": prompt, "text": text} for prompt, text in halves))
        return ["evaluate", rows, *judge]
    write_json_lines(rows, read_rows(data / "prompts_sentiment/negative.jsonl", size // 25))
    sampling = ["-n25", *(f"--{flag.replace('_', '-')}={value}" for flag, value in NUCLEUS.items())]
    steer = ["--control", trained(arguments, "sst2"), "--toward", "positive"]
    return ["generate", "--prompts", rows, *steer, *sampling, "-o", output]


def cost(name: str, size: int) -> str:
    def measure() -> Iterator[dict[str, float]]:
        with TemporaryDirectory() as scratch:
            seconds, memory, _ = measured(
                *tenor_command(*command(name, size, Path(scratch)), "--device", arguments.device)
            )
        yield {"seconds": seconds, "memory": memory}

    [found] = cached_rows(cache_path(arguments, "reports", "growth", name, size), measure)
    return f"{found['seconds']:.0f} s, {found['memory']:.2f} GiB"


def row(name: str) -> list[str]:
    size, unit = arguments.scale * SIZES[name][0], SIZES[name][1]
    return [f"`{name}`", f"{size:,} {unit}", cost(name, size), cost(name, 10 * size)]


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--commands", nargs="+", choices=SIZES, default=list(SIZES), help="to measure")
    flags.add_argument("--scale", type=int, default=1, help="multiplies every size")
    arguments = flags.parse_args()
    print_table(["Command", "Size", "At that size", "At 10×"], map(row, arguments.commands))
