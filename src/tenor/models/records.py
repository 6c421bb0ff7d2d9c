"""What a control stores of its base model. Nothing here imports torch."""

from pydantic import BaseModel


class Fingerprint(BaseModel):
    """Enough of a model to refuse another shape or vocabulary, and to notice other weights."""

    shape: dict[str, str | int]
    vocabulary_sha256: str
    weight_samples: dict[str, list[float]]


class BaseModelRecord(BaseModel):
    name: str | None
    revision: str | None = None
    fingerprint: Fingerprint
