"""The key to a study: which system made each item. Raters never see it."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from tenor.runtime.errors import TenorError

KEY_FILE = "key.json"


class Item(BaseModel):
    system: str
    prompt: int


class Key(BaseModel):
    systems: list[str]
    questions: dict[str, str]
    scale: tuple[int, int]
    items: dict[str, Item]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / KEY_FILE).read_bytes())
        except (OSError, ValidationError):
            raise TenorError(
                f"{folder / KEY_FILE} is missing or damaged. Name the folder that `tenor rate sheets` wrote."
            ) from None
