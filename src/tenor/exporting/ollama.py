"""An Ollama Modelfile. Ollama does not run a model's Jinja chat template, so the file has it in Go's syntax."""

import json
import re
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.chat.format import ChatFormat
from tenor.control.binding import bind_steer, generation_config_for, template_arguments
from tenor.control.steer import Steer
from tenor.runtime.errors import TenorError

_NO_TEMPLATE = (
    "# The chat template could not be put in Ollama's syntax, so Ollama will guess one. Add a TEMPLATE here, or name\n"
    "# the model from Ollama's library in FROM. Then compare with tenor export --check."
)


def write_modelfile(
    folder: Path, weights: list[str], model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, steer: Steer
) -> None:
    sampling = generation_config_for(bind_steer(steer, model), model)
    chat_format = ChatFormat(tokenizer).with_arguments(template_arguments(steer, {}))
    template = go_template(chat_format) if chat_format.has_template else "{{ .Prompt }}"
    lines = [
        *weights,
        f'TEMPLATE """{template}"""' if template else _NO_TEMPLATE,
        # Ollama's own default is 1.1.
        f"PARAMETER repeat_penalty {sampling.repetition_penalty or 1:g}",
    ]
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8")


def go_template(chat_format: ChatFormat) -> str | None:
    """The chat template, if all that it does is put fixed text around each turn. Tools are left out."""
    try:
        _, (opening, after_reply, _) = _text_between(chat_format, "user", "assistant", "user")
        first, (last,) = _text_between(chat_format, "user")
        before_system, (after_system, _) = _text_between(chat_format, "system", "user")
        _, longer = _text_between(chat_format, "user", "assistant", "user", "assistant", "user")
    except (TenorError, ValueError):
        return None
    if longer != [opening, after_reply, opening, after_reply, last]:
        return None
    # The engine adds the start token itself, where the tokenizer does.
    tokenizer = chat_format.tokenizer
    start = tokenizer.bos_token if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else ""
    first, before_system = first.removeprefix(start), before_system.removeprefix(start)
    # Some templates open the turn to be written differently from one that is complete.
    after_request = _go(last)
    if opening != last:
        after_request = _if("eq (len (slice $.Messages $i)) 1", after_request, _go(opening))
    request, reply = "{{ .Content }}" + after_request, "{{ .Content }}" + _go(after_reply)
    turn = _if('eq .Role "user"', request, _if('eq .Role "assistant"', reply, ""))
    system = _go(before_system) + "{{ .System }}" + _go(after_system)
    return _if(".System", system, _go(first)) + "{{ range $i, $_ := .Messages }}" + turn + "{{ end }}"


def _if(condition: str, then: str, otherwise: str) -> str:
    return "{{ if " + condition + " }}" + then + "{{ else }}" + otherwise + "{{ end }}"


def _text_between(chat_format: ChatFormat, *roles: str) -> tuple[str, list[str]]:
    """What the template writes before the first message's content, and after each one's."""
    messages = [{"role": role, "content": f"TenorTurn{index}"} for index, role in enumerate(roles)]
    before, *after = re.split(r"TenorTurn\d", chat_format.open_reply(messages))
    return before, after


def _go(text: str) -> str:
    """As a string literal, in which nothing can end the template or the Modelfile's quotes."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
