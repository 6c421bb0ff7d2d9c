"""`tenor export`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import tenor
from tenor.cli import flags
from tenor.cli.early import base_name, check_model_flags, check_steer_flags
from tenor.exporting.formats import check_format
from tenor.runtime.atomic_files import check_folder_target
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import printable


def export(
    controls: Annotated[
        list[str], Option("--control", metavar="DIR", help="A layers control, or a linear one. Repeatable.")
    ],
    output: Annotated[Path | None, flags.output("DIR", "A new or empty folder.")] = None,
    toward: flags.Toward = None,
    away_from: flags.AwayFrom = None,
    format: Annotated[
        str,
        Option(metavar="F", help="checkpoint (a whole model), peft (vLLM), gguf (llama.cpp and Ollama) or mlx."),
    ] = "checkpoint",
    base_gguf: Annotated[
        str | None,
        Option(metavar="FILE", help="The model's GGUF file, or hf://OWNER/NAME/FILE. A copy gets the steer."),
    ] = None,
    model: flags.Model = None,
    settings: flags.OptionPairs = None,
    revision: flags.Revision = None,
    dtype: Annotated[
        str, Option(metavar="T", help="A checkpoint's: float32, bfloat16, float16, or auto for the base model's.")
    ] = "auto",
    check: Annotated[
        str | None, Option(metavar="URL", help="Write nothing, and say whether the engine there runs this steer.")
    ] = None,
    served_as: Annotated[
        str | None, Option(metavar="NAME", help="With --check, the model to ask for, if the engine has several.")
    ] = None,
    extra_body: Annotated[
        str | None, Option(metavar="JSON", help="With --check, more fields for each request, such as lora.")
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="TENOR_ENGINE_KEY", help="With --check, the engine's key.")
    ] = None,
) -> None:
    """Export a steer for another engine.

    It writes a checkpoint or an adapter that runs without Tenor. With --check, it tests an engine that runs one.
    """
    if check is None:
        if served_as or extra_body:
            raise TenorError("--served-as and --extra-body go with --check URL.")
        if output is None:
            raise TenorError("Name a folder for the export with -o, or an engine to check with --check.")
        check_format(format, base_gguf)
        check_folder_target(output, "export")
    elif base_gguf:
        raise TenorError("--check writes nothing, so it takes no --base-gguf.")
    fields, options = _parse_fields(extra_body), flags.parse_settings(settings)
    check_steer_flags(controls, toward, away_from, model)
    check_model_flags(model, dtype)

    from tenor.cli.steers import load_base, load_controls, parse_steer, trained_revision
    from tenor.exporting.card import served_name
    from tenor.exporting.engine_check import compare_engine
    from tenor.exporting.engine_client import EngineClient
    from tenor.exporting.weights import check_exportable
    from tenor.models.loading import load_tokenizer, load_without_weights, stored_dtype

    loaded = load_controls(controls, options)
    steer, name = parse_steer(loaded, toward, away_from), base_name(loaded, model)
    revision = revision or trained_revision(loaded, name)
    check_exportable(steer, "checkpoint" if check else format)
    if check is not None:
        engine = EngineClient(check, served_as, served_name(steer), api_key, fields)
        print(printable(f"Checking the model {engine.model}."))
        # On the CPU, since the engine may fill the GPU.
        print(comparison := compare_engine(engine, *load_base(loaded, name, "cpu", dtype, revision), steer))
        raise Exit(0 if comparison.is_steered_as_meant else 1)
    assert output is not None
    if base_gguf:
        # The file has the weights, and a model that runs quantised may not fit in memory whole.
        base = load_without_weights(name, revision), load_tokenizer(name, revision)
    else:
        base = load_base(loaded, name, "cpu", stored_dtype(name, revision) if dtype == "auto" else dtype, revision)
    tenor.export(*base, steer, output, format, base_gguf)
    print(printable(f"Saved {output}. Its README.md has the commands for each engine."))


def _parse_fields(typed: str | None) -> dict[str, Any]:
    try:
        fields = json.loads(typed or "{}")
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise TenorError("""--extra-body takes a JSON object, as in '{"lora": [{"id": 0, "scale": 0.8}]}'.""")
    return fields
