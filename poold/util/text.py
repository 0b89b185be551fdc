"""Text that has come from outside."""


def encodable(text: str) -> str:
    """JSON and file names can hold lone surrogates, which UTF-8 and SQLite refuse. Each becomes a question mark."""
    return text.encode(errors="replace").decode()
