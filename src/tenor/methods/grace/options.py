"""GRACE's options."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tenor.control.options import (
    CorpusOptions,
    GuardSetting,
    Number,
    check_samples_field,
    generation_option,
    guard_field,
    off_is_none,
)
from tenor.methods.common.calibration import Calibrated, calibrated_field
from tenor.methods.common.discriminator import DiscriminatorOptions
from tenor.runtime.errors import TenorError

Ablation = Literal["retrieval", "attribute", "semantic", "debias", "representation", "revision"]

# In nats. At the other methods' divergence, text is a little more often of the label, and much less fluent.
DIVERGENCE = 0.4
# The options that only the paper's rule reads.
_PAPERS_OPTIONS = ("stored_tokens", "lambda_start", "lambda_end", "steps", "after_steps", "revision_rate")
# The paper's rule is trained and run as the paper does it. Its λ falls by itself, so it has no fade.
_PAPERS_DEFAULTS = {
    "token_budget": 96_000,
    "corpus_tokens": 120_000,
    "discriminator_layers": 1.0,
    "revisions": 1,
    "check_samples": 24,
    "guard": None,
    "fade": None,
}


class GraceOptions(DiscriminatorOptions, CorpusOptions):
    rule: Literal["states", "probabilities"] = Field(
        "states",
        description="Shift the hidden state by the neighbours' states, or add their probabilities (the paper).",
    )
    token_budget: int = Field(40_000, ge=1, description="Most labelled tokens to train on, shared by the labels.")
    corpus_tokens: int = Field(32_000, ge=1, description="Most tokens of the corpus to use. The rest is left out.")
    exact_items: int = Field(
        50_000,
        ge=1000,
        description="Up to this many items are kept in float32 and searched exactly. More are quantised and indexed.",
    )
    alpha: Calibrated = calibrated_field("The weight of the neighbours' shift of the hidden state", DIVERGENCE)
    neighbours: int = generation_option(1000, "K: the items that semantic retrieval finds.", ge=1, le=100_000)
    threshold: Number = generation_option(
        0.9, "p: the cosine to a label that an item's attributes must pass.", ge=0, lt=1
    )
    revisions: int = generation_option(0, "Most new searches and draws for a rejected token. 0 is off.", ge=0, le=100)
    probes: int = generation_option(192, "Lists that a search of an indexed repository reads. More miss less.", ge=1)
    without: Annotated[Ablation | None, BeforeValidator(off_is_none)] = generation_option(
        None, "Experimental. Leave one part out: retrieval, attribute, semantic, debias, representation or revision."
    )
    guard: GuardSetting = guard_field(200)
    check_samples: int = check_samples_field(16)

    stored_tokens: int = Field(128, ge=1, le=4096, description="Likeliest next tokens that each item stores.")
    lambda_start: Number = generation_option(0.8, "λ₀: retrieval's weight at the first token.", ge=0, le=1)
    lambda_end: Number = generation_option(0.4, "λ_min: its weight at step I.", ge=0, le=1)
    steps: int = generation_option(20, "I: the tokens over which λ falls.", ge=1)
    after_steps: Literal["stop", "hold", "revise"] = generation_option(
        "stop", "After I tokens: stop retrieving, hold λ_min, or only revise, at λ₀, as the authors' code does."
    )
    revision_rate: Number = generation_option(1e-5, "How far a revision's step moves each tuned weight.", gt=0, le=1)

    values_before_added: ClassVar[Mapping[str, Any]] = {
        **CorpusOptions.values_before_added,
        "rule": "probabilities",
        "discriminator_layers": 1.0,
    }

    @model_validator(mode="before")
    @classmethod
    def _with_defaults_of_rule(cls, given: dict[str, Any]) -> dict[str, Any]:
        implied = "probabilities" if any(name in given for name in _PAPERS_OPTIONS) else "states"
        if given.get("rule", implied) == "probabilities":
            return _PAPERS_DEFAULTS | given | {"rule": "probabilities"}
        return given

    @model_validator(mode="after")
    def _check_options_fit_rule(self) -> Self:
        unused, other = (_PAPERS_OPTIONS, "probabilities") if self.rule == "states" else (("alpha",), "states")
        for name in unused:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise TenorError(
                    f"Option {name} has no effect with rule={self.rule}. Train with rule={other} to use it."
                )
        return self

    @property
    def revisions_made(self) -> int:
        return 0 if self.without in ("revision", "retrieval") else self.revisions

    @property
    def tokens_an_item_stores(self) -> int:
        return self.stored_tokens if self.rule == "probabilities" else 0
