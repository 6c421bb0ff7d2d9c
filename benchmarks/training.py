"""The time and peak memory of `tenor train` with every default, and of `tenor demo`. Run it idle."""

import argparse
from pathlib import Path

from benchmarks.common import CHAT_MODEL, measured, parser, print_table, tenor_command
from benchmarks.controls import control_folder, file_control_folder

if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--warm", type=Path, help="a chat model's labelled replies, for one more row")
    flags.add_argument("--chat-model", default=CHAT_MODEL, help="the model for those")
    arguments = flags.parse_args()
    # The controls go into the cache, which spares the other benchmarks the wait.
    data, folder = arguments.data / "sst2/train.jsonl", control_folder(arguments, "sst2", "chrt", {})
    commands = {"`tenor train` on SST-2": ("train", data, "--model", arguments.model, "-o", folder)}
    if arguments.warm:
        folder = file_control_folder(
            argparse.Namespace(cache=arguments.cache, model=arguments.chat_model), arguments.warm
        )
        commands["`tenor train` on chat replies"] = (
            "train",
            arguments.warm,
            "--model",
            arguments.chat_model,
            "-o",
            folder,
        )
    commands["`tenor demo`"] = "demo", "--model", arguments.model
    results = {name: measured(*tenor_command(*words, "--device", arguments.device)) for name, words in commands.items()}
    print_table(
        ["Command", "Time", "Peak memory"],
        ([name, f"{seconds:.0f} s", f"{memory:.1f} GiB"] for name, (seconds, memory, _) in results.items()),
    )
