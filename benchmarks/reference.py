"""`tenor evaluate` beside an independent scoring script, on sentiment samples: agreement and time. Run it idle."""

import json
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.common import NUCLEUS, SENTIMENT_JUDGE, measured, parser, print_table, read_rows, tenor_command
from benchmarks.controls import WITHOUT_ADDITIONS, trained
from tenor.runtime.atomic_files import write_json_lines

if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("script", type=Path, help="takes a samples file, and prints JSON with positive and perplexity")
    flags.add_argument("--repeats", type=int, default=1, help="timed runs of each")
    arguments = flags.parse_args()
    with TemporaryDirectory() as scratch:
        prompts, samples = Path(scratch, "prompts.jsonl"), Path(scratch, "samples.jsonl")
        write_json_lines(prompts, read_rows(arguments.data / "prompts_sentiment/negative.jsonl", 100))
        sampling = ["-n4", "--seed=0", *(f"--{name.replace('_', '-')}={value}" for name, value in NUCLEUS.items())]
        steer = [
            "--control",
            trained(arguments, "sst2", **WITHOUT_ADDITIONS),
            "--toward",
            "positive",
            "--device",
            arguments.device,
        ]
        measured(*tenor_command("generate", "--prompts", prompts, *steer, *sampling, "-o", samples))
        judge = ["--judge", SENTIMENT_JUDGE, "--label", "positive", "--device", "cpu"]
        commands = [tenor_command("evaluate", samples, *judge, "--json"), [sys.executable, arguments.script, samples]]
        turns = [[measured(*command) for command in commands] for _ in range(arguments.repeats)]
    rows = []
    sides = {"`tenor evaluate`": "label_rate", "The script": "positive"}
    for (name, share), runs in zip(sides.items(), zip(*turns, strict=True), strict=True):
        scores = json.loads(runs[0][2])
        rows.append(
            [name, f"{scores[share]:.3f}", f"{scores['perplexity']:.2f}", f"{median(r[0] for r in runs):.0f} s"]
        )
    print_table(["Scorer", "Share positive", "Perplexity", "Time"], rows)
