"""What the probe costs: `python -m benchmarks`. docs/performance.md has the method and figures."""
