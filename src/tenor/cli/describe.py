"""`tenor inspect` and `tenor methods`."""

from typing import Annotated

from typer import Argument

from tenor.cli import flags
from tenor.cli.show import show_json, show_table
from tenor.control.storage import locate, read_manifest, verify


def inspect(
    control: Annotated[str, Argument(metavar="DIR", help="A control's folder or Hub id.")], as_json: flags.Json = False
) -> None:
    """Show what a control is, and how it did in training."""
    folder = locate(control)
    manifest = read_manifest(folder)
    verify(folder, manifest)
    if as_json:
        fields = manifest.model_dump(exclude={"base_model": {"fingerprint": {"weight_samples"}}})
        return show_json(fields)
    data = manifest.data
    return show_table(
        ["", ""],
        [
            ("Method", manifest.method),
            ("Base model", manifest.base_model.name or "unnamed"),
            ("Labels", ", ".join(label + f" ({rows:,} rows)" * bool(rows) for label, rows in manifest.labels.items())),
            ("Trained on", f"{data.rows_trained:,} rows, {data.tokens_trained:,} tokens, seed {manifest.seed}"),
            *([("Labelled by", data.labelled_by)] if data.labelled_by else []),
            *([("Described as", data.described_as)] if data.described_as else []),
            *([("Taught by", f"A {data.taught_by} control")] if data.taught_by else []),
            *([("Contains", f"Its corpus: {manifest.corpus}")] if manifest.corpus else []),
            ("Check", manifest.checks.summary(data.has_rows)),
            *(("Warning", warning) for warning in manifest.checks.warnings),
            ("Options", " ".join(f"{name}={_typed(value)}" for name, value in manifest.options.items())),
            ("Weights", f"{sum(file.size for file in manifest.files) / 1e6:,.1f} MB, format {manifest.format_version}"),
        ],
    )


def methods(name: Annotated[str | None, Argument(metavar="[NAME]", help="A method's name.")] = None) -> None:
    """List the methods, or one method's options."""
    from tenor.control.registry import find_method, method_names

    if name is None:
        return show_table(["Method", "What it does"], [(each, find_method(each).summary) for each in method_names()])
    method = find_method(name)
    late = method.options.names(at_generation=True)
    rows = [
        (option, _typed(field.default), "any time" if option in late else "training", field.description or "")
        for option, field in zip(method.options.names(), method.options.model_fields.values(), strict=True)
    ]
    print(f"{name}: {method.summary}\nSet an option with --set NAME=VALUE.\n")
    return show_table(["Option", "Default", "Set in", "Meaning"], rows)


def _typed(value: object) -> str:
    if isinstance(value, dict):
        return ",".join(f"{label}:{_typed(setting)}" for label, setting in value.items())
    if isinstance(value, float):
        return f"{value:.4g}"
    return "off" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
