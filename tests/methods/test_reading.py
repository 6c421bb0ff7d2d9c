import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tenor.methods.common.reading import read_each, read_texts
from tenor.models.backbone import Backbone
from tenor.models.encoding import Encoded
from tests import tiny

OPENING = list(range(40, 70))
TEXTS = [Encoded(OPENING + [n] * n, [9, 8, n, 7][: n + 1]) for n in range(4)]


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, *tiny.ODD_ARCHITECTURES])
def test_texts_that_share_an_opening_give_the_states_and_gradients_that_each_gives_alone(architecture):
    backbone = Backbone(tiny.model(architecture))
    embedding = backbone.model.get_input_embeddings().weight.requires_grad_()
    together, tokens = read_texts(backbone, TEXTS)
    alone = torch.cat([read_texts(backbone, [text])[0] for text in TEXTS])
    assert tokens.tolist() == [token for text in TEXTS for token in text.text]
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(states[:, 0].sum(), embedding)[0] for states in (together, alone)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_shared_opening_is_read_once():
    model, read = tiny.model(), []
    backbone = Backbone(model)
    backbone.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    read_texts(backbone, TEXTS)
    assert sum(read) < 2 * max(map(len, TEXTS))


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([2, 20, 70]), st.integers(1, 40)), min_size=1, max_size=12)
)
def test_texts_read_in_the_cheapest_batches_give_what_each_does_alone(shapes):
    model = tiny.model("llama")
    texts = [Encoded([token] * size + [row], [row + 1] * length) for row, (token, size, length) in enumerate(shapes)]
    for text, together in zip(texts, read_each(model, texts), strict=True):
        torch.testing.assert_close(together, read_each(model, [text])[0], atol=1e-4, rtol=1e-4)
