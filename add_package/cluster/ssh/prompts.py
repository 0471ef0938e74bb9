"""How a command that logs in to hosts asks the user questions, and shows its progress."""


class Prompts:
    """Questions for the user. This base class answers none, for when nobody is there."""

    def secret(self, question: str) -> str | None:
        """Asks for a password or a passphrase. Returns None if nobody can be asked."""
        return None

    def confirm(self, question: str) -> bool:
        """Asks a question, and says whether the answer was yes."""
        return False


class ProgressListener(Prompts):
    """A user who also watches `up` or `doctor` at work."""

    def progress(self, host: str, text: str) -> None:
        """Shows what is now being done on a host."""
