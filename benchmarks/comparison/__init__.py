"""Every method side by side (docs/results.md)."""
