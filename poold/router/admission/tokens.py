"""Guesses a prompt's tokens from the bytes of its body, since the router has no tokenizer."""

_BYTES_PER_TOKEN = 4
_MEDIA_TOKENS = 1000
_SHORTEST_MEDIA = 1000
# Text beyond this fits no context, and is not searched.
_MOST_TEXT = 4_000_000
_MOST_MEDIA = 1000
_WINDOW = 16 * 1024
# What comes before base64: in a data URL, and in Anthropic's sources and OpenAI's audio and files.
_IN_A_URL, _IN_A_MEMBER = b";base64,", b'data":'
_MARKERS = (_IN_A_URL, _IN_A_MEMBER + b'"', _IN_A_MEMBER + b' "')


def guess_tokens(data: bytes) -> int:
    """The size of an image, a sound or a document says little about its tokens, so each counts the same."""
    if len(data) < _WINDOW and data.find(_IN_A_URL) < 0 and data.find(_IN_A_MEMBER) < 0:
        return len(data) // _BYTES_PER_TOKEN
    at = skipped = media = 0
    for _ in range(_MOST_MEDIA + _MOST_TEXT // _WINDOW):
        if at >= len(data) or at - skipped >= _MOST_TEXT:
            break
        # Windows overlap by more than a marker's length.
        found = [start + len(mark) for mark in _MARKERS if (start := data.find(mark, at, at + _WINDOW + 10)) >= 0]
        if not found:
            at += _WINDOW
            continue
        start = min(found)
        at = max(data.find(b'"', start), start)
        if at - start >= _SHORTEST_MEDIA and b" " not in data[start : start + _SHORTEST_MEDIA]:
            skipped, media = skipped + at - start, media + 1
    return min(len(data) - skipped, _MOST_TEXT) // _BYTES_PER_TOKEN + media * _MEDIA_TOKENS
