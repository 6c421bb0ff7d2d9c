"""On an accelerator, the host waits wherever it reads a tensor's values, or needs them to know a shape."""

import pytest
from torch.overrides import TorchFunctionMode

import tenor
from tests import tiny

_WAITS = {"item", "tolist", "nonzero", "cpu", "tensor", "new_tensor", "__bool__", "__int__", "__float__", "__index__"}


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen += [function.__name__] * (function.__name__ in _WAITS)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_guarded_step_waits_only_to_read_its_tokens(architecture, tokenizer):
    model, control = tiny.trained("chrt", architecture)

    def waits(length):
        settings = {"max_new_tokens": length, "min_new_tokens": length, "top_p": 0.8, "repetition_penalty": 1.2}
        with Waits() as mode:
            tenor.generate(model, tokenizer, "ab", control.toward("digits"), n=3, guard=50, **settings)
        return mode.seen

    waits(2)
    short, long = waits(4), waits(14)
    assert len(long) - len(short) == long.count("tolist") - short.count("tolist") == 10
