"""Overlap and distance between masks; volumes and ejection fractions from them."""
