"""The protocol between a steering method and the rest of Tenor. Experimental: it may change in any release."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.core.model.encoding import Encoded
from tenor.core.options import Options

OptionsT = TypeVar("OptionsT", bound=Options)


class HiddenSeam(ABC):
    """A stateless shift of the vector that enters the output head."""

    @abstractmethod
    def shift(self, hidden: Tensor, label: int) -> Tensor:
        """The shift [..., width] toward one label at strength 1, for float32 `hidden` [..., width]."""


class ScoresState(ABC):
    """What a scores method remembers about the rows of one batch."""

    @abstractmethod
    def shift(self, log_probs: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
        """A finite shift [rows, vocabulary] of the next token's `log_probs` [rows, vocabulary].

        `tokens` and `mask` [rows, length] hold each row so far, padded on the left. They grow between calls.
        """

    @abstractmethod
    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order. A row may be named more than once."""


class ScoresSeam(ABC):
    """A shift of the next token's log-probabilities."""

    # The models whose caches a batch must find room for, beside the base model's.
    helpers: Sequence[PreTrainedModel] = ()

    @abstractmethod
    def start(self, strengths: Tensor) -> ScoresState:
        """Begin a batch whose rows are steered toward each label by `strengths` [rows, labels], none negative."""


Seam = HiddenSeam | ScoresSeam


@dataclass(frozen=True)
class TrainingJob(Generic[OptionsT]):
    """All that a method learns from. Torch's generator is seeded before `train` is called."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    texts: dict[str, list[Encoded]]
    corpus: list[str]
    options: OptionsT


@dataclass(frozen=True)
class Trained(Generic[OptionsT]):
    """All that a control stores of a method: its tensors, and its options with every 'auto' settled."""

    weights: dict[str, Tensor]
    options: OptionsT


class Method(ABC, Generic[OptionsT]):
    """A way of steering. Register a subclass under the `tenor.methods` entry point."""

    summary: str
    options: type[OptionsT]
    takes_corpus = False
    max_strength = 100.0
    # Generation options under which no token is ruled out, so that the closing check can score any text.
    untruncated: ClassVar[Mapping[str, Any]] = {}

    @abstractmethod
    def train(self, job: TrainingJob[OptionsT]) -> Trained[OptionsT]:
        """Learn a control, leaving `job.model` as it is."""

    @abstractmethod
    def bind(self, trained: Trained[OptionsT], labels: int, model: PreTrainedModel) -> Seam:
        """Make the seam through which the control steers `model`."""
