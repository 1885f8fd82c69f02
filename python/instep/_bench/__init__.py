"""The benchmarks of `instep bench`. Each module's `measure()` runs on every rank."""
