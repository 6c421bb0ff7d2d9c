import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

from tests import tiny


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """Makes the folder of a tiny random classifier with these labels."""

    def make(*labels, **settings):
        config = BertConfig(
            vocab_size=tiny.VOCABULARY,
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=64,
            initializer_range=0.3,
            pad_token_id=tiny.END,
            id2label=dict(enumerate(labels)),
            **settings,
        )
        folder = tmp_path_factory.mktemp("classifier")
        with torch.random.fork_rng():
            torch.manual_seed(0)
            AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def digit_judge(classifier, tmp_path_factory):
    """A judge that was trained to tell digits from letters."""
    from tenor.core.files.examples import read_examples
    from tenor.evaluation.judge_training import train_judge

    folder = tmp_path_factory.mktemp("judges") / "digits"
    examples = read_examples(tiny.data(400)).by_label
    train_judge(
        examples, folder, model=classifier("a", "b", "c"), token_budget=50_000, learning_rate=1e-2, device="cpu"
    )
    return folder
