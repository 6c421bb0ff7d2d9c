"""Train, save, load and generate on a tiny random model of every architecture, and write docs/models.md's table."""

import argparse
import logging
import re
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path

import transformers

from benchmarks.common import cached_rows
from benchmarks.survey.checks import Finding, survey
from benchmarks.survey.models import ARCHITECTURES

PAGE = Path(__file__).parents[2] / "docs/models.md"


def table(findings: dict[str, Finding]) -> str:
    names = defaultdict[str, list[str]](list)
    for name, finding in findings.items():
        limits = [finding.reason]
        if finding.verdict == "works" and not finding.shares_batch:
            limits.append("requests that arrive apart do not share a batch")
        names[f"{finding.verdict.capitalize()}: {', and '.join(filter(None, limits))}".removesuffix(": ")].append(name)
    order = sorted(names, key=lambda kind: (not kind.startswith("Works"), kind))
    rows = [f"| {kind} | {len(names[kind])} | {', '.join(f'`{name}`' for name in names[kind])} |" for kind in order]
    return "\n".join(
        [f"| In transformers {transformers.__version__} | Count | `model_type` |", "| --- | --- | --- |", *rows]
    )


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("architectures", nargs="*", help="only these, and leave the manual as it is")
    flags.add_argument("--cache", type=Path, default=Path.home() / ".cache/tenor-benchmarks", help="holds findings")
    arguments = flags.parse_args()
    logging.getLogger("tenor").setLevel("ERROR")
    transformers.logging.set_verbosity_error()
    (folder := arguments.cache / "survey" / transformers.__version__).mkdir(parents=True, exist_ok=True)
    found = {}
    for name in arguments.architectures or ARCHITECTURES:
        found[name] = Finding(**cached_rows(folder / name, lambda name=name: [asdict(survey(name))])[0])
        print(name, found[name].verdict, found[name].reason, flush=True)
    counts = Counter(finding.verdict for finding in found.values())
    print(", ".join(f"{verdict} {counts[verdict]}" for verdict in ("works", "refused", "wrong")))
    if not arguments.architectures:
        PAGE.write_text(
            re.sub(r"\| In transformers.*(\n\|.*)*", lambda _: table(found), PAGE.read_text("utf-8")), "utf-8"
        )
    raise SystemExit(counts["wrong"] > 0)
