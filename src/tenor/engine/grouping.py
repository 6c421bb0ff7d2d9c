"""Dividing a request's sequences into groups that can step together and that fit the budget."""

from collections.abc import Iterable, Iterator
from functools import cache, partial

from transformers import PreTrainedModel

from tenor.engine.memory import Budget, Footprint
from tenor.engine.model_runner import rope_switch, takes_padding
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scheduler import can_share_batch
from tenor.engine.sequence import Sequence


def split_into_groups(
    model: PreTrainedModel, sequences: Iterable[Sequence], params: SamplingParams, budget: Budget, shows_logits: bool
) -> Iterator[tuple[list[Sequence], Footprint]]:
    """Each group's sequences, with the memory that one of them takes."""
    footprint_of = cache(partial(Footprint.of, model, params=params, shows_logits=shows_logits))
    switch = rope_switch(model)
    alike: dict[tuple, list[Sequence]] = {}
    for sequence in sequences:
        steer = sequence.steer
        penalty = params.repetition_penalty or steer.repetition_penalty
        key = footprint_of(steer), steer.guard, penalty, steer.logits_interventions, steer.follows_schedules
        alike.setdefault(key, []).append(sequence)

    for (footprint, *_), members in alike.items():
        can_pad = all(map(takes_padding, [model, *members[0].steer.helpers]))
        members.sort(key=lambda sequence: len(sequence.prompt_tokens))
        group = [members[0]]
        for sequence in members[1:]:
            shortest, longest = len(group[0].prompt_tokens), len(sequence.prompt_tokens)
            # Past LongRoPE's switch, the longest row would change the frequencies of the others too.
            is_padding_safe = can_pad and not (switch and longest + params.max_new_tokens > switch)
            is_similar = can_share_batch(shortest, longest, model.device) if is_padding_safe else shortest == longest
            memory = footprint.total(len(group) + 1, longest, params.max_new_tokens)
            if not is_similar or len(group) == budget.decode_tokens or memory > budget.memory:
                yield group, footprint
                group = []
            group.append(sequence)
        yield group, footprint
