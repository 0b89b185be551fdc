"""Takes a model's thoughts out of its text, for an engine that has no parser for them."""

_OPEN, _CLOSE = "<think>", "</think>"


class Thoughts:
    """Only a reply that begins with the tag has thoughts. The white space around the tags is dropped."""

    def __init__(self) -> None:
        self._awaited: str | None = _OPEN
        self._held = ""
        """Text that may turn out to be a part of the awaited tag."""
        self._is_after_tag = False

    def split(self, piece: str) -> tuple[str, str]:
        """The thoughts and the answer that this piece adds."""
        text, self._held = self._held + piece, ""
        if self._is_after_tag:
            text = text.lstrip()
            self._is_after_tag = not text
        if self._awaited == _OPEN:
            return self._at_start(text)
        return self._in_thoughts(text) if self._awaited else ("", text)

    def rest(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self._awaited == _CLOSE else ("", held)

    def _at_start(self, text: str) -> tuple[str, str]:
        if (start := text.lstrip()).startswith(_OPEN):
            self._awaited, self._is_after_tag = _CLOSE, True
            return self.split(start.removeprefix(_OPEN))
        if _OPEN.startswith(start):
            self._held = text
            return "", ""
        self._awaited = None
        return "", text

    def _in_thoughts(self, text: str) -> tuple[str, str]:
        thought, tag, answer = text.partition(_CLOSE)
        if tag:
            self._awaited, self._is_after_tag = None, True
            return thought, self.split(answer)[1]
        thought, bracket, rest = text.rpartition("<")
        if not (bracket and _CLOSE.startswith(bracket + rest)):
            return text, ""
        self._held = bracket + rest
        return thought, ""
