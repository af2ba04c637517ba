"""Side-by-side measurements. `make bench` runs them, and docs/performance.md has the results."""
