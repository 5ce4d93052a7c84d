"""A prompt that is looked up, with the blocks of the ledger that it passes through."""

from kvconform.checks.model.ledger import Block, Ledger
from kvconform.driver.fingerprints import token_keys
from kvconform.driver.state import Prompt, Seq


class Query:
    def __init__(self, ledger: Ledger, prompt: Prompt, block: int) -> None:
        self.prompt = prompt
        self.keys = token_keys(prompt.tokens, prompt.media)
        self.parents = list(ledger.parents(prompt.scope, self.keys))
        """The parent of each block of the prompt, for as far as the ledger knows the prompt."""
        self._block = block

    def knows_parent_of(self, position: int) -> bool:
        return position // self._block < len(self.parents)

    def last_blocks(self, length: int) -> list[Block]:
        """The blocks of the ledger in which a hit of this length could end."""
        index = (length - 1) // self._block
        return self.parents[index].children_with_prefix(self.keys[index * self._block : length])

    def shares_prefix_with(self, seq: Seq, length: int) -> bool:
        return seq.keys[:length] == self.keys[:length]
