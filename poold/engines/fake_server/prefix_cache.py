"""A bounded prefix cache that counts as vLLM's does: in tokens, with only whole blocks able to hit."""

from collections import OrderedDict


class PrefixCache:
    def __init__(self, blocks: int, block_tokens: int) -> None:
        self.queries = 0
        self.hits = 0
        self._capacity = blocks
        self._block_tokens = block_tokens
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def look_up(self, model: str, tokens: list[str]) -> None:
        self.queries += len(tokens)
        if not self._capacity:
            return
        size, chain = self._block_tokens, [hash(model)]
        for end in range(size, len(tokens) + 1, size):
            chain.append(hash((chain[-1], *tokens[end - size : end])))
        # A prompt's tail is evicted before its head, so the blocks that are present always form a prefix.
        for block in reversed(chain[1:]):
            self.hits += size * (block in self._blocks)
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()
