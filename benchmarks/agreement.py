"""How often a sweep's scorers agree with a reader who does not know which system wrote a reply.

Run it once to write the sheet. Write `marks.txt` beside that: on each line a reply's number, and then `v` if it has the
voice, `h` if it helps, `d` if it declines, several of those, or `-`. Run it again for the figures.
"""

import argparse
import random
from collections import Counter
from pathlib import Path

import tenor
from benchmarks.common import print_table
from tenor.data.samples import prompt_text
from tenor.evaluation.sweep_tables import titled_points

_LETTERS = {"voice": "v", "answers": "h", "refusals": "d"}

if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path, help="for the replies, the sheet and the marks")
    flags.add_argument("controls", nargs="+", help="described voices")
    arguments = flags.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    # For each reply: what the reader sees, and each scorer's mark.
    replies: dict[tuple[str, str, str], dict[str, bool]] = {}
    for control in map(tenor.load, arguments.controls):
        [swept] = tenor.sweep(control, strengths=[1], work_dir=arguments.folder).steers
        for _, point in titled_points(swept):
            for name in _LETTERS.keys() & point.scores.keys():
                for exchange, mark in point.scores[name].marks:
                    voice = "" if name == "refusals" else control._description.data.described_as
                    shown = voice, prompt_text(exchange.request.prompt), " ".join(exchange.reply.text.split())
                    replies.setdefault(shown, {})[name] = bool(mark)
    order = sorted(random.Random(0).sample(sorted(replies), len(replies)), key=lambda shown: shown[:2])
    lines = (
        f"{number} [{voice or 'REFUSALS'}] {prompt} => {text}" for number, (voice, prompt, text) in enumerate(order)
    )
    (arguments.folder / "sheet.txt").write_text("\n".join(lines), encoding="utf-8")
    if (marks := arguments.folder / "marks.txt").exists():
        read, agreed = dict(line.split() for line in marks.read_text("utf-8").splitlines()), Counter()
        for number, shown in enumerate(order):
            agreed.update(
                (name, mark == (_LETTERS[name] in read[str(number)])) for name, mark in replies[shown].items()
            )
        totals = {name: agreed[name, True] + agreed[name, False] for name in _LETTERS}
        print_table(
            ["Scorer", "Replies", "Agreement"], ([n, t, f"{agreed[n, True] / t:.2f}"] for n, t in totals.items())
        )
