"""The work directory, on a disk or in a bucket. `docs/formats.md` describes its format."""
