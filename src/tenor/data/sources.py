"""Opening whatever a user names as data: a file of any supported kind, a folder, a Hub dataset or an object."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tenor.data.columns import Role, plain_name
from tenor.data.grids import read_delimited, read_workbook
from tenor.data.table import DataFile, Table, from_mapping, from_records, numbered
from tenor.runtime.errors import TenorError, first_line, listed, shortened
from tenor.runtime.logging import logger

# owner/name, then optionally :configuration and @split.
_DATASET = re.compile(r"(?P<name>(?:\w[\w.-]*/)?\w[\w.-]*)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.-]+))?")
_NOT_DATA = {"readme", "license", "licence"}
_JSON, _JSON_GAP = json.JSONDecoder(strict=False), re.compile(r"[\s\ufeff]*")


def open_tables(data: Any, roles: Sequence[Role], encoding: str | None = None) -> Iterator[Table]:
    """One table for each source in `data`. `roles` are the columns that matter, the text's first."""
    if isinstance(data, str | os.PathLike):
        yield from _open_path(os.fspath(data), roles, encoding)
    elif hasattr(data, "features") or hasattr(data, "column_names"):
        yield _from_dataset("the dataset", data, roles)
    elif hasattr(data, "itertuples"):
        cells = data.astype(object).where(data.notna(), None)
        columns = [str(name) for name in data.columns]
        rows = (dict(zip(columns, row, strict=True)) for row in cells.itertuples(index=False, name=None))
        yield Table("the DataFrame", columns, numbered(rows))
    elif isinstance(data, Mapping):
        yield from_mapping("the data", data, roles, is_file=False)
    elif isinstance(data, Iterable) and not isinstance(data, bytes):
        items = list(data)
        if items and all(isinstance(item, str | os.PathLike) for item in items):
            for item in items:
                yield from open_tables(item, roles, encoding)
        else:
            yield from_records("the data", numbered(items), roles)
    else:
        raise TenorError(
            f"Cannot read data from {type(data).__name__}. Give a path or several, a Dataset, a DataFrame, "
            'or {"label": [texts]}.'
        )


def is_named_like_data(path: Path) -> bool:
    return DataFile(path).kind in _READERS


def _open_path(name: str, roles: Sequence[Role], encoding: str | None) -> Iterator[Table]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown ~name)
    file = DataFile(path, encoding)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        yield from _open_folder(path, roles, encoding)
    elif os.path.exists(path):  # noqa: PTH110
        if file.kind not in _READERS:
            raise TenorError(f"Cannot tell what kind of file {path} is. Give it one of: {', '.join(_READERS)}.")
        yield _READERS[file.kind](file, roles)
    elif (named := _DATASET.fullmatch(name)) and file.kind not in _READERS:
        yield _from_dataset(name, _download_dataset(named), roles)
    else:
        hint = ' In Python, give texts themselves as {"text": [texts]}, or {"label": [texts]}.' * (name.count(" ") > 1)
        raise TenorError(f"There is no file or folder {shortened(name, 200)}. Check the path.{hint}")


def _visible(paths: Iterable[Path]) -> list[Path]:
    return sorted(p for p in paths if not p.name.startswith((".", "__", "~$")) and p.stem.lower() not in _NOT_DATA)


def _open_folder(folder: Path, roles: Sequence[Role], encoding: str | None) -> Iterator[Table]:
    """A folder a label with a text in each file, or else a text file a label with a text on each line."""
    entries = _visible(folder.iterdir())
    texts = [entry for entry in entries if entry.is_file() and entry.suffix.lower() == ".txt"]
    if subfolders := [entry for entry in entries if entry.is_dir()]:
        files = {sub: [file for file in _visible(sub.iterdir()) if file.is_file()] for sub in subfolders}
        wanted = {sub: [f for f in found if f.suffix.lower() in ("", ".txt", ".md")] for sub, found in files.items()}
        if empty := [sub for sub, found in wanted.items() if not found]:
            raise TenorError(f"{empty[0]} has no .txt files. Each folder in {folder} is a label, with a text a file.")
        unread = len(entries) - len(subfolders) + sum(len(files[sub]) - len(wanted[sub]) for sub in subfolders)
        records = (
            (f"{sub.name}/{file.name}", {"text": "".join(DataFile(file, encoding).lines()), "label": sub.name})
            for sub, found in wanted.items()
            for file in found
        )
        yield Table(str(folder), ["text", "label"], records)
    elif texts:
        unread = len(entries) - len(texts)
        yield from (_read_text(DataFile(file, encoding), roles) for file in texts)
    else:
        raise TenorError(
            f"{folder} has no folder or .txt file for each label. It holds: {listed(e.name for e in entries)}. "
            "To read a table, name its file."
        )
    if unread:
        logger.info(f"Passed over {unread:,} other files in {folder}.")


def _read_text(file: DataFile, roles: Sequence[Role]) -> Table:
    """A text a line, labelled by the file's name. Excel gives its tab-separated export this ending too."""
    first = next((line for line in file.lines() if line.strip()), "")
    cells = re.split(r"[\t,;|]", first.replace('"', ""))
    named = sum(any(map(role.matches, cells)) for role in roles)
    if len(cells) > 1 and (named >= 2 or (named and ("\t" in first or roles[0].name in map(plain_name, cells)))):
        return read_delimited(file, roles)
    label = Path(file.path.name.removesuffix(".gz")).stem
    lines = numbered((line.rstrip("\r\n") for line in file.lines()), "line")
    return from_records(str(file), ((at, {"text": line, "label": label}) for at, line in lines if line.strip()), roles)


def _read_json(file: DataFile, roles: Sequence[Role]) -> Table:
    """JSON or JSON Lines, whichever it is: the two endings are often swapped."""
    lines = ((n, text) for n, line in enumerate(file.lines(), start=1) if (text := line.strip("\ufeff \t\r\n,")))
    opening = list(islice(lines, 2))
    if len(opening) == 2 and opening[0][1].startswith(("{", '"')) and opening[0][1].endswith(("}", '"')):
        records = ((f"line {n}", each) for n, text in chain(opening, lines) for each in _json_values(file, text, n))
        return from_records(str(file), records, roles)
    values = list(_json_values(file, "".join(file.lines()), 1))
    if len(values) == 1 and isinstance(values[0], dict):
        return from_mapping(str(file), values[0], roles)
    return from_records(
        str(file), numbered(values[0] if len(values) == 1 and isinstance(values[0], list) else values), roles
    )


def _json_values(file: DataFile, text: str, first_line_number: int) -> Iterator[Any]:
    position = 0
    while (gap := _JSON_GAP.match(text, position)) and gap.end() < len(text):
        try:
            value, position = _JSON.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            line, reason = first_line_number + error.lineno - 1, f"{error.msg}, at column {error.colno}"
            raise TenorError(f"{file}, line {line}: not valid JSON ({reason}). Mend or remove it.") from None
        # Python also refuses a number of thousands of digits, and lists nested a thousand deep.
        except (ValueError, RecursionError):
            raise TenorError(f"{file}, line {first_line_number}: a value is too long or deep. Remove it.") from None
        yield value


def _read_parquet(file: DataFile, roles: Sequence[Role]) -> Table:
    import pyarrow.parquet

    def schema_then_rows() -> Iterator[Any]:
        try:
            with pyarrow.parquet.ParquetFile(file.path) as opened:
                yield opened.schema_arrow
                yield from chain.from_iterable(batch.to_pylist() for batch in opened.iter_batches(1024))
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise TenorError(f"{file} cannot be read as Parquet ({first_line(error)}). Copy it again.") from error

    schema = next(rows := schema_then_rows())
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = {key: kind["names"] for key, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    return Table(str(file), schema.names, numbered(rows), names)


def _download_dataset(named: re.Match[str]) -> Any:
    try:
        from datasets import load_dataset
    except ImportError:
        raise TenorError(
            f"There is no file or folder {named[0]}. If it is a Hub dataset, run `pip install datasets` first."
        ) from None
    try:
        return load_dataset(named["name"], named["config"], split=named["split"])
    # `datasets` lets the errors of the Hub client, its HTTP library and Arrow through.
    except Exception as error:
        raise TenorError(
            f"There is no file or folder {named[0]}, and the Hub gave no dataset by that name ({first_line(error)}). "
            "Check the path, or write owner/name, owner/name:configuration or owner/name@split."
        ) from error


def _from_dataset(source: str, dataset: Any, roles: Sequence[Role]) -> Table:
    if isinstance(dataset, Mapping):
        if "train" not in dataset and len(dataset) != 1:
            raise TenorError(f"{source} has no train split. Choose one of {listed(dataset)}, as in owner/name@split.")
        dataset = dataset["train"] if "train" in dataset else next(iter(dataset.values()))
    names = {key: kind.names for key, kind in (dataset.features or {}).items() if hasattr(kind, "names")}
    return replace(from_records(source, numbered(dataset.with_format(None)), roles), class_names=names)


_READERS = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".xls": read_workbook,
    ".ods": read_workbook,
    ".txt": _read_text,
}
