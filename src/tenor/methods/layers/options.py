"""The options of the method `layers`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tenor.control.options import Number, Options, generation_option, off_is_none
from tenor.runtime.errors import TenorError


def _only_off(value: object) -> None:
    if off_is_none(value) not in (None, 0, "0"):
        raise ValueError("a layers control has one constant strength, and learns from its teacher when to give way")


class LayersOptions(Options):
    rank: Literal["auto"] | Annotated[int, Field(ge=1, le=256)] = Field(
        "auto", description="The rank of each layer's shift. 'auto': 16 for a description, or 4."
    )
    rounds: Literal["auto"] | Annotated[int, Field(ge=1, le=100)] = Field(
        "auto",
        description="Rounds of writing. Later ones carry on earlier conversations. 'auto': 2 for a description, or 4.",
    )
    round_tokens: Literal["auto"] | Annotated[int, Field(ge=1)] = Field(
        "auto",
        description="About how many tokens to write for each label in a round. 'auto': 8,000 for a description and "
        "3,200 for a control, or less than half of that without a chat.",
    )
    reply_tokens: int = Field(128, ge=1, le=4096, description="The longest text to learn from.")
    epochs: int = Field(1, ge=1, le=1000, description="With a control as teacher, passes over each round's texts.")
    learning_rate: Number = Field(
        0.015, gt=0, le=1, description="With a control as teacher, the peak rate, as a share of a layer's output."
    )
    plain_questions: int = Field(
        96,
        ge=0,
        le=100_000,
        description="For a chat model, tasks and harmful requests whose replies stay as they are.",
    )
    guidance: Number = Field(
        1.8,
        gt=0,
        le=20,
        description="How many times a description's own effect on the hidden states to learn, at most.",
    )
    remark_tokens: int = Field(
        16, ge=0, le=256, description="The longest remark in the voice to learn after a task's answer. 0 learns none."
    )
    writer: Annotated[str | None, BeforeValidator(off_is_none)] = Field(
        None, description="A larger chat model, to write the examples of the voice that this one learns from."
    )
    fade: Annotated[None, BeforeValidator(_only_off)] = generation_option(None, "Always off.")

    def check_apply_to(self, examples: str) -> None:
        if examples != "voice" and (idle := sorted({"writer", "guidance", "remark_tokens"} & self.model_fields_set)):
            raise TenorError(f"Option {idle[0]} is for training with --describe or --preset. Leave it out.")
        if examples == "voice" and (idle := sorted({"epochs", "learning_rate"} & self.model_fields_set)):
            raise TenorError(
                f"Option {idle[0]} is of no use with a description, which is fitted in one step. Leave it out."
            )
        if examples != "texts" and (idle := sorted({"token_budget", "max_length"} & self.model_fields_set)):
            raise TenorError(f"Option {idle[0]} is for labelled data. Here, set round_tokens or reply_tokens instead.")
