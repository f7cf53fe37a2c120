"""Benchmarks: the extension beside what a user would write without it. See CONTRIBUTING.md."""
