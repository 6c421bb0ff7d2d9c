"""Prompts and training texts as tokens, with or without a chat template."""

from transformers import PreTrainedModel

from tenor.chat.format import ChatFormat
from tenor.data.samples import Prompt, prompt_text
from tenor.models.encoding import MAX_CHARACTERS_A_TOKEN, Encoded, encode_text, plain_tokens, shared_length, start_token
from tenor.runtime.errors import TenorError

# Many templates refuse an assistant's turn that answers nothing.
_PLACEHOLDER_REQUEST = "Say something."
# More than any template writes before the first message.
_OPENING_CHARACTERS = 1 << 14


def is_chat(prompt: Prompt, chat: bool) -> bool:
    """Messages always go through the template. `chat` sends a string through it too."""
    return chat or not isinstance(prompt, str)


def encode_prompt(chat_format: ChatFormat, prompt: Prompt, chat: bool) -> list[int]:
    if isinstance(prompt, str) and not chat:
        return encode_text(chat_format.tokenizer, prompt)
    return chat_format.encode(chat_format.open_reply(prompt))


def end_tokens(model: PreTrainedModel, chat_format: ChatFormat, chat: bool) -> list[int]:
    """The tokens that end a text, and in a chat those that end a turn."""
    configured = model.generation_config.eos_token_id
    tokens = [*(configured if isinstance(configured, list) else [configured]), *(chat_format.turn_ends if chat else ())]
    return [token for token in dict.fromkeys(tokens) if token is not None]


def encode_example(chat_format: ChatFormat, text: str, prompt: Prompt | None, chat: bool, max_length: int) -> Encoded:
    """A chat model reads the text as the assistant's turn, end of turn included. Any other continues the prompt."""
    tokenizer, most_characters = chat_format.tokenizer, max_length * MAX_CHARACTERS_A_TOKEN
    text = text[:most_characters]
    if chat:
        prompt = prompt or _PLACEHOLDER_REQUEST
        opening, (before, after) = chat_format.open_reply(prompt), chat_format.around_reply(prompt)
        if not before:
            raise TenorError("The chat template does not write the assistant's text out. Train with chat=false.")
        # A text is learned where generation would put it, whatever else a complete turn has before its reply.
        gap = before.removeprefix(opening)
        reply = (gap if gap.isspace() else "") + chat_format.control_tokens.escape(text) + after
        if len(opening) > _OPENING_CHARACTERS + most_characters:
            opening = opening[:_OPENING_CHARACTERS] + opening[-most_characters:]
        context, tokens = chat_format.encode(opening), chat_format.encode(reply.rstrip())
        # The template's own opening, such as its system prompt, does not count as the prompt.
        fixed = shared_length(context, encode_prompt(chat_format, "?", chat=True)) if len(context) > max_length else 0
    else:
        lead = prompt_text(prompt)[-most_characters:] if prompt else ""
        context = [start_token(tokenizer), *plain_tokens(tokenizer, lead)]
        tokens = plain_tokens(tokenizer, f" {text}" if lead else text)
        fixed = 0
    kept = context[:fixed] + context[fixed:][-max_length:]
    return Encoded(kept, tokens[:max_length], len(kept) < len(context) or len(tokens) > max_length)
