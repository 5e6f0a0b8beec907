"""Readers for the named benchmarks, in the formats in which they are published."""
