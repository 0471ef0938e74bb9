"""Puts a number of bytes into words."""


def readable_size(count: int) -> str:
    """Returns a number of bytes in kB, MB or GB."""
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e5 or not count else f"{count / 1e3:.1f} kB"
