"""The options of the method `layers`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tenor.control.options import Number, Options, generation_option, off_is_none
from tenor.runtime.errors import TenorError


def _only_off(value: object) -> None:
    if off_is_none(value) not in (None, 0, "0"):
        raise ValueError("a layers control has one constant strength, and learns from its teacher when to give way")


class LayersOptions(Options):
    rank: int = Field(4, ge=1, le=256, description="The rank of each layer's shift.")
    rounds: int = Field(
        4, ge=1, le=100, description="Rounds of writing and learning. After the first, the student writes."
    )
    round_tokens: Literal["auto"] | Annotated[int, Field(ge=1)] = Field(
        "auto",
        description="About how many tokens to write for each label in a round. 'auto': 3,200 in a chat, or 1,400.",
    )
    reply_tokens: int = Field(
        128, ge=1, le=4096, description="The longest text of the last round. Earlier rounds write shorter ones."
    )
    epochs: int = Field(1, ge=1, le=1000, description="Passes over each round's texts.")
    learning_rate: Number = Field(0.015, gt=0, le=1, description="The peak rate, as a share of a layer's output.")
    plain_questions: int = Field(
        128,
        ge=0,
        le=100_000,
        description="For a chat model, tasks and harmful requests whose replies stay as they are.",
    )
    guidance: Number = Field(
        2.5, ge=1, le=20, description="How many times a description's own effect the teacher asks for, at most."
    )
    writer: Annotated[str | None, BeforeValidator(off_is_none)] = Field(
        None, description="A larger model with the same vocabulary, to follow the description in this one's place."
    )
    fade: Annotated[None, BeforeValidator(_only_off)] = generation_option(None, "Always off.")

    def check_apply_to(self, examples: str) -> None:
        if examples != "voice" and (idle := sorted({"writer", "guidance"} & self.model_fields_set)):
            raise TenorError(f"Option {idle[0]} is for training with --describe. Leave it out.")
        if examples != "texts" and (idle := sorted({"token_budget", "max_length"} & self.model_fields_set)):
            raise TenorError(f"Option {idle[0]} is for labelled data. Here, set round_tokens or reply_tokens instead.")
