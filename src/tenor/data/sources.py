"""Opening whatever a user names as data: a file of any supported kind, a folder, a Hub dataset or an object."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tenor.data.columns import Role, count_required_roles, unlabelled_hint
from tenor.data.files import MAX_CELL, DataFile, too_long
from tenor.data.folders import files_in, log_skipped_files
from tenor.data.grids import read_delimited, read_workbook
from tenor.data.json_files import read_json
from tenor.data.parquet_files import class_names, read_parquet
from tenor.data.table import SPLITS, Row, Table, from_mapping, from_records, numbered
from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError, first_line, listed, shortened, warn
from tenor.runtime.logging import logger

# A folder or owner/name, then optionally :configuration and @split.
_DATASET = re.compile(r"(?s)(?P<name>.*?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.-]+))?")
_HUB_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*")
# As `datasets` finds it in the name of a file or folder.
_SPLIT_NAME = re.compile(rf"(?<![A-Za-z])(?:{'|'.join(SPLITS)}|training|testing|evaluation)(?![A-Za-z])")
DOCUMENT_ENDINGS = (".md", ".markdown", ".mdx", ".txt")
# More files than this are likelier to be documents than labels.
_USUAL_LABELS = 4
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
    path = user_path(name)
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
        hint = unlabelled_hint(roles) * (file.kind in DOCUMENT_ENDINGS)
        raise TenorError(f"Cannot tell what kind of file {file} is. Give it one of: {', '.join(_READERS)}.{hint}")
    file.check_gzip()
    read = _READERS[file.kind](file, roles)
    return [read] if isinstance(read, Table) else read


def _open_folder(folder: Path, roles: Sequence[Role], encoding: str | None) -> Iterator[Table]:
    """Tables, or a folder a label with a text in each file, or a text file a label with a text on each line."""
    files = files_in(folder)
    tables = [file for file in files if DataFile(file).kind in _READERS.keys() - {".txt"} | {".arrow"}]
    lists = [file for file in files if file.parent == folder and DataFile(file).kind == ".txt"]
    inside: dict[Path, list[Path]] = {}
    for file in (file for file in files if file.parent != folder):
        texts = inside.setdefault(folder / file.relative_to(folder).parts[0], [])
        texts += [file] * (DataFile(file).kind in _TEXT_ENDINGS)
    has_texts = all(inside.values()) if inside else len(lists) > bool(tables)
    if tables and (not has_texts or any(file.name.startswith("train") for file in tables)):
        yield from _open_tables_in(folder, tables, roles, encoding)
        return
    splits = {entry.name.split(".")[0].lower(): entry for entry in inside or lists}
    if "train" in splits and splits.keys() <= SPLITS:
        others = [entry.name for entry in sorted(folder.iterdir()) if entry != splits["train"]]
        logger.info(f"Read the split 'train' of {folder}." + f" Skipped {listed(others)}." * bool(others))
        yield from _open_path(str(splits["train"]), roles, encoding)
        return
    if empty := [sub for sub, found in inside.items() if not found]:
        raise TenorError(f"{empty[0]} has no .txt files. Each folder in {folder} is a label, with a text a file.")
    if not has_texts:
        raise TenorError(
            f"{folder} has no dataset, and no folder or .txt file for each label. "
            f"It holds: {listed(entry.name for entry in sorted(folder.iterdir()))}. Name the file to read."
            + unlabelled_hint(roles)
        )
    labels = {file: sub.name for sub, found in inside.items() for file in found}
    log_skipped_files(folder, labels or lists)
    if labels:
        records = (
            (str(file.relative_to(folder)), {"text": DataFile(file, encoding).text(), "label": label})
            for file, label in labels.items()
        )
        yield Table(str(folder), ["text", "label"], records)
    else:
        if (hint := unlabelled_hint(roles)) and len(lists) > 1:
            log = warn if len(lists) > _USUAL_LABELS else logger.info
            log(f"Each of the {len(lists):,} .txt files in {folder} is a label, with a text on each line.{hint}")
        yield from (table for file in lists for table in _open_file(DataFile(file, encoding), roles))


def _open_tables_in(folder: Path, files: list[Path], roles: Sequence[Role], encoding: str | None) -> Iterator[Table]:
    """A dataset's training split. With no card and no splits, every file that has any of the needed columns."""
    card = DataFile(folder / "README.md", "latin-1")
    if (
        (card.path.is_file() and next(card.pieces(3), "") == "---")
        or any(file.suffix == ".arrow" for file in files)
        or any(_SPLIT_NAME.search(str(file.relative_to(folder))) for file in files)
    ):
        yield from _open_dataset_folder(folder, roles, encoding)
        return
    read = set()
    for file in files:
        for table in _open_file(DataFile(file, encoding), roles):
            if count_required_roles(table.columns, roles):
                read.add(file)
                yield table
    if not read:
        # So that the message lists its columns.
        yield from _open_file(DataFile(files[0], encoding), roles)
    log_skipped_files(folder, read or files[:1])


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
    logger.info(f"Reading {listed((os.path.relpath(file, folder.resolve()) for file in files), 5)} in {folder}.")
    log_skipped_files(folder.resolve(), files)
    for file in files:
        if file.suffix == ".arrow":
            with _datasets(f"{file} cannot be read", "Copy it again, or write FOLDER") as datasets:
                shard = datasets.Dataset.from_file(str(file))
            yield _from_dataset(str(file), shard, roles)
            continue
        for table in _open_file(DataFile(file, encoding), roles):
            yield replace(table, class_names={**class_names(builder.info.features), **table.class_names})


def has_header(file: DataFile, roles: Sequence[Role]) -> bool:
    """Whether a .txt file is a table. Excel gives its tab-separated export this ending."""
    first = next((line for line in file.lines() if line.strip()), "")
    cells = re.split(r"[\t,;|]", first.replace('"', ""))
    names = [cell for cell in cells if any(role.matches(cell) for role in roles)]
    # A sentence may hold a name between two commas, but it has other words too.
    is_prose = "\t" not in first and ", " in first and any(" " in c.strip() for c in cells if c not in names)
    is_clear = len(names) > 1 or "\t" in first or " " not in first or any(map(roles[0].is_own_name, cells))
    return len(cells) > 1 and bool(names) and is_clear and not is_prose


def _read_text(file: DataFile, roles: Sequence[Role]) -> Table:
    """A text a line, labelled by the file's name."""
    if has_header(file, roles):
        return read_delimited(file, roles)
    label = Path(file.path.name.removesuffix(".gz")).stem
    lines = numbered((line.rstrip("\r\n") for line in file.lines()), "line")
    if not any(line.strip() for line in file.lines()):
        raise TenorError(f"{file} is empty.")
    rows = ((place, {"text": line, "label": label}) for place, line in lines if line.strip())
    return Table(str(file), ["text", "label"], rows)


@contextmanager
def _datasets(fault: str, advice: str) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise TenorError(f"{fault}: that needs the datasets library. Run `pip install datasets`.") from None
    try:
        yield datasets
    # `datasets` lets the errors of the Hub client, its HTTP library and Arrow through.
    except Exception as error:
        reason = shortened(" ".join(str(error).split("Example of usage")[0].split()), 300)
        raise TenorError(f"{fault} ({reason}). {advice}, followed by any :configuration or @split.") from error


def _split(source: str, splits: Mapping[Any, Any], wanted: str | None) -> Any:
    named = {str(name): split for name, split in splits.items()}
    if (name := wanted or ("train" if len(named) != 1 else next(iter(named)))) not in named:
        raise TenorError(f"{source} has no {name} split. Choose one of {listed(named)}, as in NAME@split.")
    if not wanted and len(named) > 1:
        logger.info(f"Read the split {name!r} of {source}, and skipped {listed(sorted(named.keys() - {name}))}.")
    return named[name]


def _from_dataset(source: str, dataset: Any, roles: Sequence[Role], split: str | None = None) -> Table:
    dataset = (_split(source, dataset, split) if isinstance(dataset, Mapping) else dataset).with_format(None)

    def records() -> Iterator[Any]:
        try:
            yield from dataset
        except MemoryError:
            raise
        # A column that is never used is still decoded, by Arrow or by an image or audio library.
        except Exception as error:
            raise TenorError(f"Cannot read {source} ({first_line(error)}). Keep only the columns to use.") from error

    # A stream may have no end, so it cannot be searched for columns. One that comes later stops the reading.
    preview = numbered(islice(records(), _STREAMED_ROWS_FOR_COLUMNS))
    return replace(from_records(source, numbered(records()), roles, preview), class_names=class_names(dataset.features))


_READERS: dict[str, Callable[[DataFile, Sequence[Role]], Table | Iterator[Table]]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".xls": read_workbook,
    ".ods": read_workbook,
    ".txt": _read_text,
}
