"""The work directory, on a disk or in a bucket. `docs/results.md` describes its format."""
