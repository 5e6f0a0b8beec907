"""The work directory, on a disk or in a bucket. `docs/api.md` describes its format."""
