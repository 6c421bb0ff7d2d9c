"""lm-evaluation-harness against `tenor serve`, on small local tasks, beside the harness's own transformers backend."""

import json
import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import parser, print_table, read_rows
from benchmarks.controls import trained
from benchmarks.servers import tenor_server
from tenor.runtime.atomic_files import write_json_lines

_QUESTION = "{{text}}\nThe review is"
# One of each kind of request that the harness sends.
_TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": _QUESTION,
        "doc_to_choice": ["negative", "positive"],
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "text": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "A fine film.\nThe review is positive.\nA dull film.\nThe review is negative.\n" + _QUESTION,
        "doc_to_target": " {{label}}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 4, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder: Path) -> None:
    write_json_lines(rows := folder / "rows.jsonl", read_rows(arguments.data / "sst2/train.jsonl", arguments.rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}, "test_split": "test"}
    for name, task in _TASKS.items():
        # JSON is YAML.
        (folder / f"{name}.yaml").write_text(json.dumps({"task": f"tenor_{name}"} | data | task))


def scores(folder: Path, backend: str, settings: str) -> list[str]:
    with TemporaryDirectory() as output:
        tasks = ",".join(str(folder / f"{name}.yaml") for name in _TASKS)
        flags = {"model": backend, "model_args": settings, "tasks": tasks, "batch_size": 8, "output_path": output}
        command = [arguments.lm_eval, "--device=cpu", *(f"--{name}={value}" for name, value in flags.items())]
        offline = {"HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | offline)
        results = json.loads(next(Path(output).rglob("results_*.json")).read_bytes())["results"]
    metrics = ((name, task["metric_list"][0]["metric"]) for name, task in _TASKS.items())
    return [f"{results[f'tenor_{name}'][f'{metric},none']:.4f}" for name, metric in metrics]


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--lm-eval", default="lm_eval", help="the harness's program")
    flags.add_argument("--rows", type=int, default=50, help="in each task")
    arguments = flags.parse_args()
    with TemporaryDirectory() as scratch, tenor_server("--control", trained(arguments, "sst2")) as server:
        write_tasks(tasks := Path(scratch))
        served = f"base_url=http://127.0.0.1:{server.port}/v1/completions,tokenizer={arguments.model},max_length=1024"
        runs = {
            "The harness's own backend": ("hf", f"pretrained={arguments.model},dtype=float32"),
            "`tenor serve`, unsteered": ("local-completions", f"{served},model={arguments.model}"),
            "Toward positive": ("local-completions", f"{served},model={arguments.model}@positive"),
        }
        rows = ([name, *scores(tasks, *run)] for name, run in runs.items())
        print_table(["", "Multiple choice, right", "Bits a byte", "Written answer, right"], rows)
