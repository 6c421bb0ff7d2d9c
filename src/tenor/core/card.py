"""The model card in a control's folder."""

import html
import re
import shlex

from tenor.core.console import printable
from tenor.core.hub import is_hub_id
from tenor.core.manifest import Checks, CorpusSummary, Description


def check_summary(checks: Checks) -> str:
    if checks.accuracy is None:
        return "Not checked: too few rows to hold any out."
    verdict = "tells the labels apart" if checks.passed else "was not shown to tell the labels apart"
    return f"The control {verdict}: {checks.accuracy:.0%} right on held-out rows, where chance is {checks.chance:.0%}."


def _markdown(value: object) -> str:
    text = html.escape(" ".join(printable(str(value)).split()), quote=False)
    return re.sub(r"([\\`*\[\]|])", r"\\\1", text)


def _corpus_notice(corpus: CorpusSummary) -> list[str]:
    return [
        "## It contains its corpus",
        "",
        f"The files hold {corpus}, word for word. That includes any training text and prompts that went into the "
        "corpus. Whoever has the control can read them, so share it only where you may share that text.",
        "",
    ]


def model_card(description: Description) -> str:
    model = description.base_model.name
    example = shlex.quote(printable(list(description.labels)[-1]))
    lines = [
        "---",
        "library_name: tenor",
        *([f"base_model: {model}"] if model and is_hub_id(model) else []),
        "tags: [tenor, steering]",
        "---",
        "",
        f"# A {_markdown(description.method)} control for {_markdown(model or 'an unnamed model')}",
        "",
        "It steers the model toward or away from a label, and does not change the model. With Tenor installed:",
        "",
        f'    tenor generate "Your prompt" --control THIS_FOLDER --toward {example}',
        "",
        "| Label | Rows read |",
        "| --- | --- |",
        *(f"| {_markdown(label)} | {rows:,} |" for label, rows in description.labels.items()),
        "",
        *(_corpus_notice(description.corpus) if description.corpus else []),
        "## Training",
        "",
        f"Tenor {description.tenor_version} trained it on {description.data.rows_trained:,} rows "
        f"({description.data.tokens_trained:,} tokens), with seed {description.seed}.",
        check_summary(description.checks),
        "",
        *(f"Warning: {_markdown(warning)}\n" for warning in description.checks.warnings),
        "| Option | Value |",
        "| --- | --- |",
        *(f"| {name} | {_markdown(value)} |" for name, value in description.options.items()),
        "",
        "## Limits",
        "",
        "Steering changes the odds of an attribute and guarantees nothing. A control inherits its data's biases.",
    ]
    return "\n".join(lines) + "\n"
