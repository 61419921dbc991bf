"""Goes once benchmarks/leaks.py no longer imports it."""
