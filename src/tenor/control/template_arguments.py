"""Which arguments of a chat template a control may store. Its files may come from anyone."""

import inspect
import re

from transformers import PreTrainedTokenizerBase

from tenor.models.chat import TemplateArguments, check_template_arguments
from tenor.runtime.errors import TenorError, shortened

# transformers lets an argument such as `eos_token` take the place of the tokenizer's own.
_SPECIAL_TOKEN = re.compile(r"\w+_token|\w*special_tokens\w*")
_PARAMETERS = frozenset(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters)


def check_storable(arguments: TemplateArguments, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
    """A control may set a template's own switches, such as `enable_thinking`, and nothing that transformers sets."""
    own_tokens = tokenizer.special_tokens_map if tokenizer is not None and arguments else {}
    for name in check_template_arguments(arguments):
        if name in _PARAMETERS or name in own_tokens or _SPECIAL_TOKEN.fullmatch(name):
            raise TenorError(
                f"A control cannot store the template argument {shortened(name)!r}, which would change how the "
                "model's chats are written. Leave it out."
            )
