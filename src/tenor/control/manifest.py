"""The contents of `tenor.json`. Nothing here imports torch."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveInt

from tenor.models.records import BaseModelRecord

FORMAT_VERSION = 1


class DataSummary(BaseModel):
    rows_skipped: int
    rows_trained: int
    rows_held_out: int
    tokens_trained: int
    texts_cut: int
    # The judge that gave the rows their labels, if they came without.
    labelled_by: str | None = None


class Checks(BaseModel):
    """The closing check on held-out rows. The figures are None where too few rows could be held out."""

    accuracy: float | None
    chance: float
    divergence: float | None
    passed: bool
    warnings: list[str]

    def summary(self) -> str:
        if self.accuracy is None:
            return "Not checked: too few rows to hold any out."
        verdict = "tells the labels apart" if self.passed else "was not shown to tell the labels apart"
        return f"The control {verdict}: {self.accuracy:.0%} right on held-out rows, where chance is {self.chance:.0%}."


class GenerationDefaults(BaseModel):
    """What a control brings to generation, unless the caller chooses otherwise."""

    # For each label, how many of the base model's likeliest tokens a steer toward it may choose among. None is all.
    guards: dict[str, PositiveInt | None]
    repetition_penalty: float = Field(gt=0, allow_inf_nan=False)


class CorpusSummary(BaseModel):
    """The unlabelled text that a control contains."""

    passages: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.passages:,} passages, {self.tokens:,} tokens"


class StoredFile(BaseModel):
    # The pattern keeps a manifest from pointing outside its folder.
    file: str = Field(pattern=r"^[\w-]+\.safetensors$")
    size: int
    sha256: str


class Description(BaseModel):
    """What training says of a control."""

    tenor_version: str
    method: str
    labels: dict[str, int] = Field(min_length=2)
    base_model: BaseModelRecord
    options: dict[str, Any]
    seed: int
    data: DataSummary
    checks: Checks
    corpus: CorpusSummary | None = None
    # Where this is missing, the method works it out from the options.
    generation: GenerationDefaults | None = None


class Manifest(Description):
    """A description, and what saving adds to it."""

    format_version: int
    weights: StoredFile
    # A part's name becomes part of a file's name when the control is saved again.
    parts: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], StoredFile] = {}

    @property
    def files(self) -> list[StoredFile]:
        return [self.weights, *self.parts.values()]
