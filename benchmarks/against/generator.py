"""Times `tenor.generate` once for each line that it reads. It uses only public names, so any release can run it."""

import json
import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

import tenor

if __name__ == "__main__":
    name, *controls = sys.argv[1:]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    steer = tenor.load(controls[0]).toward("positive") if controls else None
    for line in sys.stdin:
        started = time.perf_counter()
        tenor.generate(model, tokenizer, steer=steer, **json.loads(line))
        print(time.perf_counter() - started, flush=True)
