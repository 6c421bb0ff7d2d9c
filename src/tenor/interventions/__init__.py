"""The three points at which a method can steer a model, and the code that applies their shifts."""
