"""Speed, memory and utility, beside peers. Run each as `python -m benchmarks.NAME`."""
