"""Times `tenor.generate` once for each line that it reads. It uses only public names, so any release can run it."""

import json
import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

import tenor

if __name__ == "__main__":
    control = tenor.load(sys.argv[1])
    model = AutoModelForCausalLM.from_pretrained(control.base_model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(control.base_model)
    for line in sys.stdin:
        started = time.perf_counter()
        tenor.generate(model, tokenizer, steer=control.toward("positive"), **json.loads(line))
        print(time.perf_counter() - started, flush=True)
