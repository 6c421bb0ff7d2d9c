"""Access to a base model that never changes it."""
