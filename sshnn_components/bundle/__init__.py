"""A bundle on disk: its configs, launching it, its run directory, and packing it."""
