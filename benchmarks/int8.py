"""Whether torchao's int8 would make `tenor.generate` faster on a CPU. It needs `pip install torchao`. Run it idle."""

from copy import deepcopy
from functools import partial
from typing import Any

from torch import nn
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_
from transformers.pytorch_utils import Conv1D

import tenor
from benchmarks.common import NUCLEUS, median_seconds, parser, print_table, read_rows
from benchmarks.protocols import generator


def quantised(model: Any, config: Any) -> Any:
    """All but the head, which may be the embedding too. torchao needs GPT-2's layers to be `nn.Linear`."""
    model = deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            layer = nn.Linear(*module.weight.shape)
            layer.weight.data, layer.bias = module.weight.T.contiguous(), module.bias
            model.set_submodule(name, layer)
    quantize_(model.base_model, config)
    return model


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--repeats", type=int, default=5, help="timed runs of each side")
    arguments = flags.parse_args()
    base, tokenizer = generator(arguments.model, "cpu")
    models = {
        "float32": base,
        "int8 weights": quantised(base, Int8WeightOnlyConfig()),
        "int8 weights and activations": quantised(base, Int8DynamicActivationInt8WeightConfig()),
    }
    prompts = [row["prompt"] for row in read_rows(arguments.data / "prompts_sentiment/negative.jsonl", 8)]
    works = {
        "200 samples": {"prompts": prompts, "n": 25},
        "One sample": {"prompts": prompts[0], "max_new_tokens": 80, "min_new_tokens": 80},
    }
    seconds = {}
    for work, settings in works.items():
        sides = {
            name: partial(tenor.generate, own, tokenizer, guard=200, **NUCLEUS | settings)
            for name, own in models.items()
        }
        median_seconds(sides, 1)
        seconds[work] = median_seconds(sides, arguments.repeats)
    print_table(
        ["Base model, guard 200", *works],
        ([name, *(f"{own[name]:.2f} s" for own in seconds.values())] for name in models),
    )
