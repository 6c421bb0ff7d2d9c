"""Every causal language model in the installed transformers, as a tiny random model."""
