"""Names LoRA adapters in block hashes, which other processes see.

A LoRA id is a number that one engine has given to an adapter. Another engine on the same store may
have given it to another adapter, so the id itself never reaches a block's hash.
"""

from collections.abc import Callable
from hashlib import sha256

from kvref.errors import InvalidRequestError, InvalidSetupError
from kvref.keys import ReuseScope, SharedScope, key_part

LoraName = Callable[[int], int | str | None]
"""Maps a LoRA id to a name that its adapter has in every process, or to `None` if it has none."""


class LoraNames:
    """Turns LoRA ids into adapter names, and checks that an id keeps its name."""

    def __init__(self, name_of: LoraName | None, owner: str) -> None:
        """`owner` is a string that is unique to this engine and its present weights."""
        if name_of is not None and not callable(name_of):
            raise InvalidSetupError(f"lora_name must be a function of a LoRA id, not {name_of!r}")
        self._name_of = name_of
        self._owner = owner
        self._known: dict[int, int | str | None] = {}

    def for_new_weights(self) -> "LoraNames":
        """Return a fresh set of names, as after an update an id may stand for another adapter."""
        # The new owner is derived from the old one, so that all ranks arrive at the same.
        new_owner = sha256(self._owner.encode()).hexdigest()
        return LoraNames(self._name_of, new_owner)

    def shared_scope(self, scope: ReuseScope) -> SharedScope:
        """Return the scope with its LoRA id replaced by the adapter's name.

        An adapter without a name gets one that no other engine uses, so its KV is not shared.
        """
        if scope.lora_id is None:
            return SharedScope(None, scope.salt)
        name = self._name(scope.lora_id)
        if name is None:
            name = f"LoRA {scope.lora_id} of {self._owner}"
        return SharedScope(name, scope.salt)

    def _name(self, lora_id: int) -> int | str | None:
        """Ask the engine for the adapter's name. The first answer is kept, and must not change."""
        if self._name_of is None:
            return None
        name = key_part(f"the name of LoRA {lora_id}", self._name_of(lora_id))
        known = self._known.setdefault(lora_id, name)
        if name != known:
            raise InvalidRequestError(
                f"LoRA {lora_id} was {known!r} and is now {name!r}. "
                "Call update_weights first, as the cache still has the old adapter's KV."
            )
        return name
