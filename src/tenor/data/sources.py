"""Opening whatever a user names as data: a file of any supported kind, a folder, a Hub dataset or an object."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tenor.data.columns import Role
from tenor.data.files import MAX_CELL, DataFile, too_long
from tenor.data.grids import read_delimited, read_workbook
from tenor.data.json_files import read_json
from tenor.data.table import SPLITS, Row, Table, from_mapping, from_records, numbered
from tenor.runtime.errors import TenorError, first_line, listed, shortened
from tenor.runtime.logging import logger

# A folder or owner/name, then optionally :configuration and @split.
_DATASET = re.compile(r"(?s)(?P<name>.*?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.-]+))?")
_HUB_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*")
_NOT_DATA = {"readme", "license", "licence"}
_TEXT_ENDINGS = ("", ".txt", ".md")
_STREAMED_ROWS_FOR_COLUMNS = 1000


def open_tables(data: Any, roles: Sequence[Role], encoding: str | None = None) -> Iterator[Table]:
    """One table for each source in `data`. `roles` are the columns that matter, the text's first."""
    try:
        for table in _tables(data, roles, encoding):
            yield replace(table, rows=_within_limit(table))
    except MemoryError:
        name = data if isinstance(data, str | os.PathLike) else "The data"
        raise TenorError(f"{name} does not fit in memory. Use part of it, or save it as JSON Lines.") from None


def _within_limit(table: Table) -> Iterator[Row]:
    for place, row in table.rows:
        if any(isinstance(cell, str) and len(cell) > MAX_CELL for cell in row.values()):
            raise too_long(f"{table.source}, {place}")
        yield place, row


def _tables(data: Any, roles: Sequence[Role], encoding: str | None) -> Iterator[Table]:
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
                yield from _tables(item, roles, encoding)
        else:
            yield from_records("the data", numbered(items), roles)
    else:
        raise TenorError(
            f"Cannot read data from {type(data).__name__}. Give a path or several, a Dataset, a DataFrame, "
            'or {"label": [texts]}.'
        )


def is_named_like_data(path: Path) -> bool:
    """Whether it has a data file's ending, or is a dataset's folder followed by :configuration or @split."""
    return DataFile(path).kind in _READERS or (not os.path.exists(path) and os.path.isdir(_parts(str(path))[0]))  # noqa: PTH110, PTH112


def _parts(name: str) -> tuple[Any, ...]:
    return found.groups() if (found := _DATASET.fullmatch(name)) else (name, None, None)


def _open_path(name: str, roles: Sequence[Role], encoding: str | None) -> Iterator[Table]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown ~name)
    file, (dataset, config, split) = DataFile(path, encoding), _parts(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        yield from _open_folder(path, roles, encoding)
    elif os.path.exists(path):  # noqa: PTH110
        yield from _open_file(file, roles)
    elif os.path.isdir(dataset):  # noqa: PTH112
        yield from _open_dataset_folder(Path(dataset), roles, encoding, config, split)
    elif _HUB_ID.fullmatch(dataset) and file.kind not in _READERS:
        fault = f"There is no file or folder {name}, and the Hub gave no dataset by that name"
        with _datasets(fault, "Check the path, or write owner/name") as datasets:
            loaded = datasets.load_dataset(dataset, config, split=split)
        yield _from_dataset(name, loaded, roles)
    else:
        hint = ' In Python, give texts themselves as {"text": [texts]}, or {"label": [texts]}.' * (name.count(" ") > 1)
        raise TenorError(f"There is no file or folder {shortened(name, 200)}. Check the path.{hint}")


def _open_file(file: DataFile, roles: Sequence[Role]) -> Iterable[Table]:
    if file.kind not in _READERS:
        raise TenorError(f"Cannot tell what kind of file {file} is. Give it one of: {', '.join(_READERS)}.")
    file.check_gzip()
    read = _READERS[file.kind](file, roles)
    return [read] if isinstance(read, Table) else read


def _visible(folder: Path, pattern: str = "*") -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(part.startswith((".", "__", "~$")) for part in path.relative_to(folder).parts)

    return sorted(path for path in folder.glob(pattern) if not is_hidden(path) and path.stem.lower() not in _NOT_DATA)


def _open_folder(folder: Path, roles: Sequence[Role], encoding: str | None) -> Iterator[Table]:
    """A dataset, or a folder a label with a text in each file, or a text file a label with a text on each line."""
    entries = _visible(folder)
    inside = {sub: [file for file in _visible(sub, "**/*") if file.is_file()] for sub in entries if sub.is_dir()}
    files = [*(entry for entry in entries if entry not in inside), *chain.from_iterable(inside.values())]
    tables = [file for file in files if DataFile(file).kind in _READERS.keys() - {".txt"} | {".arrow"}]
    wanted = {sub: [file for file in found if file.suffix.lower() in _TEXT_ENDINGS] for sub, found in inside.items()}
    texts = [entry for entry in entries if entry not in inside and DataFile(entry).kind == ".txt"]
    has_texts = all(wanted.values()) if inside else bool(texts)
    if tables and (not has_texts or any(file.name.startswith("train") for file in tables)):
        yield from _open_dataset_folder(folder, roles, encoding)
        return
    splits = {entry.name.split(".")[0].lower(): entry for entry in inside or texts}
    if "train" in splits and splits.keys() <= SPLITS:
        logger.info(f"Read the split 'train' of {folder}, and no other.")
        yield from _open_path(str(splits["train"]), roles, encoding)
        return
    if empty := [sub for sub, found in wanted.items() if not found]:
        raise TenorError(f"{empty[0]} has no .txt files. Each folder in {folder} is a label, with a text a file.")
    if not has_texts:
        raise TenorError(
            f"{folder} has no dataset, and no folder or .txt file for each label. "
            f"It holds: {listed(entry.name for entry in entries)}. Name the file to read."
        )
    if inside:
        records = (
            (str(file.relative_to(folder)), {"text": DataFile(file, encoding).text(), "label": sub.name})
            for sub, found in wanted.items()
            for file in found
        )
        yield Table(str(folder), ["text", "label"], records)
    else:
        yield from (table for file in texts for table in _open_file(DataFile(file, encoding), roles))
    if unread := len(files) - (sum(map(len, wanted.values())) or len(texts)):
        logger.info(f"Passed over {unread:,} other files in {folder}.")


def _open_dataset_folder(
    folder: Path, roles: Sequence[Role], encoding: str | None, config: str | None = None, split: str | None = None
) -> Iterator[Table]:
    """A folder from `save_to_disk`, or a copy of a Hub dataset."""
    is_saved = (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()
    with _datasets(f"{folder} cannot be read as a dataset", "Name a file in it, or write FOLDER") as datasets:
        if is_saved:
            saved = datasets.load_from_disk(str(folder))
            if config or (split and not isinstance(saved, Mapping)):
                raise ValueError(f"it has no {config or split!r}")
        else:
            builder = datasets.load_dataset_builder(str(folder.resolve()), config)
    if is_saved:
        yield _from_dataset(str(folder), saved, roles, split)
        return
    # `datasets` only finds the files. Its own CSV reader would take the texts "NA" and "None" for empty cells.
    files = [Path(name) for name in _split(str(folder), builder.config.data_files, split)]
    logger.info(f"Reading {listed((os.path.relpath(file, folder) for file in files), 5)} in {folder}.")
    for file in files:
        if file.suffix == ".arrow":
            with _datasets(f"{file} cannot be read", "Copy it again, or write FOLDER") as datasets:
                shard = datasets.Dataset.from_file(str(file))
            yield _from_dataset(str(file), shard, roles)
            continue
        for table in _open_file(DataFile(file, encoding), roles):
            yield replace(table, class_names={**_class_names(builder.info.features), **table.class_names})


def _read_text(file: DataFile, roles: Sequence[Role]) -> Table:
    """A text a line, labelled by the file's name. Excel gives its tab-separated export this ending too."""
    first = next((line for line in file.lines() if line.strip()), "")
    cells = re.split(r"[\t,;|]", first.replace('"', ""))
    names = [cell for cell in cells if any(role.matches(cell) for role in roles)]
    # A sentence may hold a name between two commas, but it has other words too.
    is_prose = "\t" not in first and ", " in first and any(" " in c.strip() for c in cells if c not in names)
    is_clear = len(names) > 1 or "\t" in first or " " not in first or any(map(roles[0].is_own_name, cells))
    if len(cells) > 1 and names and is_clear and not is_prose:
        return read_delimited(file, roles)
    label = Path(file.path.name.removesuffix(".gz")).stem
    lines = numbered((line.rstrip("\r\n") for line in file.lines()), "line")
    if not first:
        raise TenorError(f"{file} is empty.")
    rows = ((place, {"text": line, "label": label}) for place, line in lines if line.strip())
    return Table(str(file), ["text", "label"], rows)


def _read_parquet(file: DataFile, roles: Sequence[Role]) -> Table:
    import pyarrow.parquet

    def schema_then_rows() -> Iterator[Any]:
        try:
            with pyarrow.parquet.ParquetFile(file.path) as opened:
                groups = map(opened.metadata.row_group, range(opened.num_row_groups))
                file.check_unpacked_size(sum(group.total_byte_size for group in groups))
                yield opened.schema_arrow
                # A repeated value is stored once, so the true size shows only in the reading, a few rows at a time.
                size = 0
                for batch in opened.iter_batches(16, use_threads=False):
                    file.check_unpacked_size(size := size + batch.nbytes)
                    yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise TenorError(f"{file} cannot be read as Parquet ({first_line(error)}). Copy it again.") from error

    schema = next(rows := schema_then_rows())
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return Table(str(file), schema.names, numbered(rows), _class_names(features))


@contextmanager
def _datasets(fault: str, mend: str) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise TenorError(f"{fault}: that needs the datasets library. Run `pip install datasets`.") from None
    try:
        yield datasets
    # `datasets` lets the errors of the Hub client, its HTTP library and Arrow through.
    except Exception as error:
        reason = shortened(" ".join(str(error).split("Example of usage")[0].split()), 300)
        raise TenorError(f"{fault} ({reason}). {mend}, followed by any :configuration or @split.") from error


def _split(source: str, splits: Mapping[Any, Any], wanted: str | None) -> Any:
    named = {str(name): split for name, split in splits.items()}
    if (name := wanted or ("train" if len(named) != 1 else next(iter(named)))) not in named:
        raise TenorError(f"{source} has no {name} split. Choose one of {listed(named)}, as in NAME@split.")
    return named[name]


def _class_names(features: Mapping[str, Any] | None) -> dict[str, list[str]]:
    """From the features of `datasets`, or from their JSON. A column may hold a class, or a list of them."""
    found = {}
    for column, kind in (features or {}).items():
        for _ in range(2):
            fields = kind[0] if isinstance(kind, list) and kind else kind
            fields = fields if isinstance(fields, dict) else getattr(fields, "__dict__", {})
            if isinstance(fields.get("names"), list):
                found[column] = fields["names"]
            kind = fields.get("feature")
    return found


def _from_dataset(source: str, dataset: Any, roles: Sequence[Role], split: str | None = None) -> Table:
    dataset = (_split(source, dataset, split) if isinstance(dataset, Mapping) else dataset).with_format(None)
    # A stream may have no end, so it cannot be searched for columns. One that comes later stops the reading.
    preview = numbered(islice(dataset, _STREAMED_ROWS_FOR_COLUMNS))
    return replace(from_records(source, numbered(dataset), roles, preview), class_names=_class_names(dataset.features))


_READERS: dict[str, Callable[[DataFile, Sequence[Role]], Table | Iterator[Table]]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": _read_parquet,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".xls": read_workbook,
    ".ods": read_workbook,
    ".txt": _read_text,
}
