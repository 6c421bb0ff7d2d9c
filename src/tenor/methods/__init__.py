"""The steering methods, and the parts that they share."""
