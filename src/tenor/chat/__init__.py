"""Conversations as a model reads them, and its replies as their parts. Nothing else looks inside a chat template."""
