"""Refusing a corpus that GRACE cannot use, before its repository is built."""

from collections.abc import Sequence

import psutil
import torch
from transformers import PreTrainedModel

from tenor.methods.common.discriminator import Discriminator
from tenor.methods.grace.equations import confident_labels
from tenor.methods.grace.options import GraceOptions
from tenor.methods.grace.shards import score_passages
from tenor.models.encoding import Encoded
from tenor.models.head import head_shape
from tenor.runtime.errors import TenorError
from tenor.runtime.progress import progress

# Beside its keys, an item holds its token, its labels' scores and its number in each index.
_BYTES_BESIDE_KEYS = 70
_PASSAGES_SAMPLED = 64
_ONE_LABEL_SHARE = 0.98


def check_enough_items(items: int, options: GraceOptions) -> None:
    if items < options.neighbours:
        raise TenorError(
            f"The corpus has {items:,} items (one a token), fewer than the {options.neighbours:,} neighbours that each "
            "step retrieves. Give more text with --corpus or `tenor corpus add`, or lower the option neighbours."
        )


def check_fits_memory(items: int, model: PreTrainedModel, options: GraceOptions) -> None:
    """An exact search reads every key at each step. An index holds only a code for each, and reads a few from disk."""
    hidden_size, is_exact = head_shape(model)[1], items <= options.exact_items
    bytes_an_item = _BYTES_BESIDE_KEYS + (8 * hidden_size if is_exact else hidden_size // 2)
    memory = psutil.virtual_memory().total
    if items > (limit := memory // bytes_an_item):
        remedy = "Lower exact_items, so that it is indexed" if is_exact else "Lower corpus_tokens, or --max-tokens"
        raise TenorError(
            f"A corpus of {items:,} tokens is too large: each takes {bytes_an_item:,} bytes of memory, so this "
            f"machine's {memory / 2**30:.1f} GiB hold at most {limit:,}. {remedy}."
        )


def check_has_contrast(
    corpus: Sequence[Encoded], discriminator: Discriminator, labels: Sequence[str], options: GraceOptions
) -> None:
    """GRACE steers by how one label's items differ from the others', so the corpus must have both."""
    # The corpus is in random order.
    sample = sorted(corpus[:_PASSAGES_SAMPLED], key=len)
    lengths = [len(passage.text) for passage in sample]
    with progress("Sampling the corpus's labels", sum(lengths)) as advance:
        by_passage = score_passages(sample, discriminator, advance).split(lengths)
    at_ends = torch.stack([attributes[-1] for attributes in by_passage])
    counts = confident_labels(at_ends, options.threshold).sum(0).tolist()
    if max(counts) >= len(sample) / 2 and max(counts) >= _ONE_LABEL_SHARE * sum(counts):
        raise TenorError(
            f"The corpus holds one label only: {max(counts)} of {len(sample)} sampled passages are clearly "
            f"{labels[counts.index(max(counts))]!r}, and {sum(counts) - max(counts)} are clearly another. GRACE steers "
            "by the contrast between labels. Add text of the others with --corpus, or set own_text=true."
        )
