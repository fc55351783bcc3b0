"""Benchmarks, the machine-code report and the tuner. Not installed with the package."""
