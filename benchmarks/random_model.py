"""Saves a model of a well-known shape with random weights, to time Tenor on a machine that can download none."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GPT2Config, Lfm2Config, LlamaConfig

from tenor.models.loading import load_tokenizer

SHAPES = {
    "gpt2-medium": GPT2Config(n_embd=1024, n_layer=24, n_head=16, dtype=torch.float32),
    # A hybrid: ten convolutions and six layers of attention.
    "lfm2-350m": Lfm2Config(
        hidden_size=1024,
        intermediate_size=6656,
        num_hidden_layers=16,
        num_attention_heads=16,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
        dtype=torch.float32,
    ),
    "llama-3-8b": LlamaConfig(
        vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8, dtype=torch.bfloat16
    ),
}

if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("shape", choices=SHAPES)
    flags.add_argument("output", type=Path, help="the folder to give other benchmarks as --model")
    flags.add_argument("--tokenizer", default="openai-community/gpt2", help="a name or a folder")
    flags.add_argument("--device", default="cpu", help="where the weights are drawn")
    arguments = flags.parse_args()
    tokenizer, config = load_tokenizer(arguments.tokenizer), SHAPES[arguments.shape]
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    torch.manual_seed(0)
    with torch.device(arguments.device):
        AutoModelForCausalLM.from_config(config).save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)
