"""Files and caches for large values."""
