"""The tables of `docs/results.md`: what each one trains, and its rows from work directories."""
