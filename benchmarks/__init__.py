"""The commands behind every figure in the docs. Run each as `python -m benchmarks.NAME --help`."""

import os

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
