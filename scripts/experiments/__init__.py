"""The experiments behind docs/results.md: `plan` lists them, `__main__` runs them, and `publish` tabulates them."""
