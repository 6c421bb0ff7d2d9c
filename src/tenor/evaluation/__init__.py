"""Measuring control and fluency: metrics, prompt sets, sweeps, ratings and reports."""
