"""The models that evaluation uses unless told otherwise. Apart, so that `--help` can show them without torch."""

PERPLEXITY_MODEL = "openai-community/gpt2"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# Small enough to read thousands of rows in minutes on a CPU.
JUDGE_BASE_MODEL = EMBEDDING_MODEL
JUDGE_TOKEN_BUDGET = 250_000
JUDGE_LEARNING_RATE = 1e-4
PERPLEXITY_BUDGET = 1.25
# A sweep's strengths, and those for a caller who brings prompts, which cost more or less than the built-in ones.
STRENGTHS, WIDER_STRENGTHS = (0.5, 1.0, 1.5), (0.5, 0.75, 1.0, 1.25, 1.5)
