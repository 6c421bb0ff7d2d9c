"""A task of Label Studio's JSON export as a flat row."""

from collections.abc import Mapping
from typing import Any


def is_label_studio_task(record: Mapping[Any, Any]) -> bool:
    return isinstance(record.get("annotations"), list) and isinstance(record.get("data"), Mapping)


def label_studio_row(record: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """The task's data, and a column of answers for each question. Any other record is returned as it is."""
    if not is_label_studio_task(record):
        return record
    answers: dict[str, list[Any]] = {}
    try:
        for annotation in record["annotations"]:
            for result in () if annotation.get("was_cancelled") else annotation["result"]:
                if given := (value := result.get("value") or {}).get("choices") or value.get("rating"):
                    column = f"annotations.{result['from_name']}"
                    answers.setdefault(column, []).extend(given if isinstance(given, list) else [given])
    except (AttributeError, KeyError, TypeError):
        return record
    return {**record["data"], **answers}
