"""`tenor inspect`, `tenor methods` and `tenor presets`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tenor.cli import flags
from tenor.cli.inspect_data import show_data, show_examples
from tenor.cli.show import show_json, show_table
from tenor.control.storage import MANIFEST, locate, read_manifest, verify
from tenor.data.examples import read_examples
from tenor.data.sources import is_named_like_data
from tenor.data.voice_examples import read_scrubbed_examples
from tenor.presets import find_preset, preset_files, read_preset
from tenor.runtime.atomic_files import user_path


def inspect(
    source: Annotated[str, Argument(metavar="DIR|FILE", help="A control's folder or Hub id, or a file of data.")],
    examples: Annotated[bool, Option("--examples", help="Read FILE as examples of a voice, as training does.")] = False,
    as_json: flags.Json = False,
    text_column: flags.TextColumn = None,
    label_column: flags.LabelColumn = None,
    prompt_column: flags.PromptColumn = None,
    encoding: flags.Encoding = None,
    revision: Annotated[
        str | None, Option(metavar="REV", help="A branch, tag or commit of a control on the Hub.")
    ] = None,
) -> None:
    """Show what a control is, or how a file of data is read."""
    if examples:
        rows = read_scrubbed_examples(source, 0, encoding, text_column=text_column, prompt_column=prompt_column)
        return show_examples(rows, as_json)
    if _is_data(user_path(source)):
        return show_data(read_examples(source, text_column, label_column, prompt_column, encoding), as_json)
    folder = locate(source, revision)
    manifest = read_manifest(folder)
    verify(folder, manifest)
    if as_json:
        return show_json(manifest.model_dump(exclude={"base_model": {"fingerprint": {"weight_samples"}}}))
    data = manifest.data
    return show_table(
        ["", ""],
        [
            ("Method", manifest.method),
            ("Base model", manifest.base_model.name or "unnamed"),
            *([("Revision", manifest.base_model.revision)] if manifest.base_model.revision else []),
            *(("Template", f"{name}={_typed(value)}") for name, value in manifest.chat_template_kwargs.items()),
            ("Labels", ", ".join(label + f" ({rows:,} rows)" * bool(rows) for label, rows in manifest.labels.items())),
            ("Trained on", f"{data.rows_trained:,} rows, {data.tokens_trained:,} tokens, seed {manifest.seed}"),
            *([("Labelled by", data.labelled_by)] if data.labelled_by else []),
            *([("Described as", data.described_as)] if data.described_as else []),
            *([("Taught by", f"A {data.taught_by} control")] if data.taught_by else []),
            *([("Contains", f"Its corpus: {manifest.corpus}")] if manifest.corpus else []),
            ("Check", "Passed, allowing for chance in so few samples." if manifest.checks.passed else "Failed."),
            ("Counts", manifest.checks.summary(data.has_rows)),
            *(("Warning", warning) for warning in manifest.checks.warnings),
            ("Options", " ".join(f"{name}={_typed(value)}" for name, value in manifest.options.items())),
            ("Weights", f"{sum(file.size for file in manifest.files) / 1e6:,.1f} MB, format {manifest.format_version}"),
        ],
    )


def _is_data(path: Path) -> bool:
    if path.is_dir():
        # Weights with no manifest are a broken control, or a model.
        is_control = (path / MANIFEST).exists() or any(path.glob("*.safetensors"))
        return not is_control and any(item.is_dir() or is_named_like_data(item) for item in path.iterdir())
    return path.name != MANIFEST and (path.exists() or is_named_like_data(path))


def methods(name: Annotated[str | None, Argument(metavar="NAME", help="A method's name.")] = None) -> None:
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


def presets(name: Annotated[str | None, Argument(metavar="NAME", help="A preset's name.")] = None) -> None:
    """List the presets, or print one's file to copy and change."""
    if name is not None:
        read_preset(path := find_preset(name))
        return print(path.read_text("utf-8-sig"), end="")
    rows = [(each, read_preset(path).summary) for each, path in preset_files().items()]
    return show_table(["Preset", "What it does"], rows)


def _typed(value: object) -> str:
    if isinstance(value, dict):
        return ",".join(f"{label}:{_typed(setting)}" for label, setting in value.items())
    if isinstance(value, float):
        return f"{value:.4g}"
    return "off" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
