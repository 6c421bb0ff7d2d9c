"""The time and peak memory of `tenor train` on SST-2 with every default, and of `tenor demo`. Run it idle."""

import argparse
import sys

from benchmarks.common import measured, parser, print_table, tenor_command


def train_and_keep_the_guiders(arguments: argparse.Namespace) -> None:
    """`tenor train` itself. Its control and states go into the cache, which spares the other benchmarks the wait."""
    from benchmarks.controls import control_folder, shared_guiders
    from tenor.cli import main

    data, folder = arguments.data / "sst2/train.jsonl", control_folder(arguments, "sst2", "chrt", {})
    with shared_guiders(arguments, "sst2", reuse=False):
        main(["train", str(data), "--model", arguments.model, "--device", arguments.device, "-o", str(folder)])


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = flags.parse_args()
    if arguments.child:
        train_and_keep_the_guiders(arguments)
    commands = {
        "`tenor train`": [sys.executable, "-m", "benchmarks.training", *sys.argv[1:], "--child"],
        "`tenor demo`": tenor_command("demo", "--model", arguments.model, "--device", arguments.device),
    }
    results = {name: measured(*command) for name, command in commands.items()}
    print_table(
        ["Command", "Time", "Peak memory"], ([k, f"{s:.0f} s", f"{m:.1f} GiB"] for k, (s, m, _) in results.items())
    )
