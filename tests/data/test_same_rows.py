"""The same rows give the same examples, whatever their format and shape."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenor.data.examples import Example, read_examples
from tests.data.formats import WRITERS, dataset

_PIECES = st.sampled_from([*"ab ,;|'\"\n\t\\é😀<&=", "_x000D_", "NA", "' '", "array(", "#N/A"])
_TEXTS = st.lists(_PIECES, max_size=6).map(lambda pieces: f"x{''.join(pieces)}x")
_REPLIES = _TEXTS | st.sampled_from(["NA", "None", "007", "1.50", "TRUE", "2024-01-02"])
# A prompt, which the first row lacks wherever the shape lets it, and a reply.
ROWS = st.lists(st.tuples(_TEXTS.map("q{}".format), _REPLIES), min_size=2, max_size=5)


def asked(prompt):
    return [{"role": "user", "content": prompt}]


def parts(*texts):
    return [{"type": kind, "text": text} for kind, text in zip(("text", "reasoning"), texts, strict=False)]


# Each makes a row, and gives the prompt that it is read with.
SHAPES = {
    "texts": lambda p, t, first: ({"text": t}, None) if first else ({"text": t, "prompt": p}, p),
    "alpaca": lambda p, t, first: (
        ({"instruction": p, "output": t}, p) if first else ({"instruction": "Do", "output": t, "input": p}, f"Do\n{p}")
    ),
    "openai": lambda p, t, _: ({"messages": [*asked(p), {"role": "assistant", "content": t}]}, asked(p)),
    "sharegpt": lambda p, t, _: (
        {"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": t}]},
        asked(p),
    ),
    "parts": lambda p, t, _: (
        {"messages": [{"role": "user", "content": parts(p)}, {"role": "assistant", "content": parts(t, "Hmm.")}]},
        asked(p),
    ),
    "completion": lambda p, t, _: ({"prompt": asked(p), "completion": [{"role": "assistant", "content": t}]}, asked(p)),
}


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=6, derandomize=True)
@given(ROWS)
def test_every_format_gives_the_same_examples(tmp_path_factory, shape, pairs):
    rows, expected, folder = [], {"cold": [], "warm": []}, tmp_path_factory.mktemp("rows")
    for number, (prompt, text) in enumerate(pairs):
        row, read_as = SHAPES[shape](prompt, text, number == 0)
        rows.append(row | {"label": (label := ("warm", "cold")[number % 2])})
        expected[label].append(Example(text, read_as))
    sources = {"dicts": rows, "DataFrame": pd.DataFrame(rows), "Dataset": dataset(rows)}
    sources |= {"Dataset as pandas": dataset(rows).to_pandas(), "stream": dataset(rows).to_iterable_dataset()}
    for name, write in WRITERS.items():
        write(sources.setdefault(name, folder / name), rows)
    for name, source in sources.items():
        assert read_examples(source).by_label == expected, name
