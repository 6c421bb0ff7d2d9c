"""Measuring control and fluency: judges, metrics, prompt sets, sweeps and reports."""
