"""Loading a base model, and reaching into it without changing it."""
