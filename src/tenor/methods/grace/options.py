"""GRACE's options."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tenor.control.options import CorpusOptions, FadeSetting, Number, fade_field, generation_option, off_is_none
from tenor.methods.common.discriminator import DiscriminatorOptions

Ablation = Literal["retrieval", "attribute", "semantic", "debias", "representation", "revision"]


class GraceOptions(DiscriminatorOptions, CorpusOptions):
    token_budget: int = Field(96_000, ge=1, description="Most labelled tokens to train on, shared by the labels.")
    stored_tokens: int = Field(128, ge=1, le=4096, description="Likeliest next tokens that each item stores.")
    exact_items: int = Field(
        50_000,
        ge=1000,
        description="Up to this many items are kept in float32 and searched exactly. More are quantised and indexed.",
    )
    neighbours: int = generation_option(1000, "K: the items that semantic retrieval finds.", ge=1, le=100_000)
    threshold: Number = generation_option(
        0.9, "p: the cosine to a label that an item's attributes must pass.", ge=0, lt=1
    )
    lambda_start: Number = generation_option(0.8, "λ₀: retrieval's weight at the first token.", ge=0, le=1)
    lambda_end: Number = generation_option(0.4, "λ_min: its weight at step I.", ge=0, le=1)
    steps: int = generation_option(20, "I: the tokens over which λ falls.", ge=1)
    after_steps: Literal["stop", "hold"] = generation_option("stop", "After I tokens, stop retrieving, or hold λ_min.")
    revisions: int = generation_option(1, "Most gradient steps and new draws for a token. 0 is off.", ge=0, le=100)
    revision_rate: Number = generation_option(1e-5, "How far a revision's step moves each tuned weight.", gt=0, le=1)
    probes: int = generation_option(192, "Lists that a search of an indexed repository reads. More miss less.", ge=1)
    without: Annotated[Ablation | None, BeforeValidator(off_is_none)] = generation_option(
        None, "Experimental. Leave one part out: retrieval, attribute, semantic, debias, representation or revision."
    )
    # Its λ falls by itself.
    fade: FadeSetting = fade_field(None)

    @property
    def revisions_made(self) -> int:
        return 0 if self.without in ("revision", "retrieval") else self.revisions
