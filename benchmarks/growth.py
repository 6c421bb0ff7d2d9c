"""Time and peak memory of `tenor evaluate` and `tenor prompts build`, at a size and at ten times it. Run it idle."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import SENTIMENT_JUDGE, measured, parser, print_table, read_rows, tenor_command
from tenor.core.files.output import write_json_lines
from tenor.evaluation.prompt_sets import split_in_half


def rows(scratch: Path) -> Iterator[list[object]]:
    judge = ["--judge", SENTIMENT_JUDGE, "--label", "positive", "--device", arguments.device]
    for size in (arguments.size, 10 * arguments.size):
        halves = (split_in_half(row["text"]) for row in read_rows(arguments.data / "ag_news/train.jsonl", size))
        write_json_lines(scratch / "samples.jsonl", ({"prompt": prompt, "text": text} for prompt, text in halves))
        seconds, memory, _ = measured(*tenor_command("evaluate", scratch / "samples.jsonl", *judge))
        yield ["`evaluate`", size, f"{seconds:.0f} s", f"{memory:.2f} GiB"]
    corpus = arguments.data / "imdb/train.jsonl"
    for size in (arguments.size, 10 * arguments.size):
        seconds, memory, _ = measured(
            *tenor_command("prompts", "build", corpus, *judge, "-n", size, "-o", scratch / "set.jsonl")
        )
        yield ["`prompts build`", size, f"{seconds:.0f} s", f"{memory:.2f} GiB"]


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--size", type=int, default=100, help="the smaller number of rows")
    arguments = flags.parse_args()
    with TemporaryDirectory() as folder:
        print_table(["Command", "Rows", "Time", "Peak memory"], rows(Path(folder)))
