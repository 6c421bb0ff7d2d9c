"""The batched decoder, its sampler, and the adapter to `transformers`' own generation."""
