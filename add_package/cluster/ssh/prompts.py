"""The questions that logging in may have for the user."""


class Prompts:
    """This one is for when nobody is there to answer."""

    def secret(self, question: str) -> str | None:
        return None

    def confirm(self, question: str) -> bool | None:
        return None
