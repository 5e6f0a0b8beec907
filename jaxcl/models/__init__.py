"""The networks. Nothing outside this package imports Flax."""
