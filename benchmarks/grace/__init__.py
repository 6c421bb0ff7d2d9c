"""GRACE's benchmarks."""
