"""Networks on disk, in the format that docs/files.md describes."""
