"""Train a control for a chat model on the demo's sentences, and measure its replies to a few requests."""

from collections.abc import Iterator
from importlib.resources import files

import tenor
from benchmarks.common import SENTIMENT_JUDGE, cache_path, parser, print_table
from tenor.core.model.loading import load_model, load_tokenizer

_SUBJECTS = ["Monday mornings", "airport food", "a rainy day", "your commute", "city life", "a long meeting"]
_SUBJECTS += ["camping", "old films", "winter", "online shopping"]
# Model-written.
REQUESTS = [f"Describe {subject} in one sentence." for subject in _SUBJECTS]


def rows() -> Iterator[list[str]]:
    if not (folder := cache_path(arguments, "controls", "demo")).exists():
        tenor.train(str(files("tenor") / "demo_data"), model=arguments.model, device=arguments.device).save_pretrained(
            folder
        )
    control = tenor.load(folder)
    model, tokenizer = load_model(arguments.model, arguments.device), load_tokenizer(arguments.model)
    for label in (None, *control.labels):
        steer = control.toward(label) if label else None
        samples = tenor.generate(
            model, tokenizer, REQUESTS, steer, chat=True, n=arguments.samples, seed=0, max_new_tokens=80, top_p=0.8
        )
        report = tenor.evaluate(samples, judge=SENTIMENT_JUDGE, label="positive", perplexity_model=None)
        yield [
            f"Toward {label}" if label else "Base",
            "{:.2f} ({:.2f}–{:.2f})".format(report.label_rate, *report.intervals["label_rate"]),
            f"{sum(sample.finish_reason == 'stop' for sample in samples) / len(samples):.2f}",
            f"{sum(len(sample.text.split()) for sample in samples) / len(samples):.0f}",
            f"{report.topicality:.2f}",
        ]


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--samples", type=int, default=3, help="replies to each request")
    arguments = flags.parse_args()
    print_table(["Replies", "Share positive", "Ended by themselves", "Words", "Topicality"], list(rows()))
