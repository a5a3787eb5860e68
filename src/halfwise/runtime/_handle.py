"""A reference from one of an object's attributes back to the object, which makes no cycle."""

import weakref
from typing import Any


class Handle:
    """Lets `del model` free the weights at once, without waiting for the garbage collector.

    The attribute may outlive its owner, as in `prepare(Net()).forward(x)`. It then gets an object
    of the same class with the same contents.
    """

    def __init__(self, owner: object, attribute: str) -> None:
        contents = vars(owner)
        self._kind, self._contents = type(owner), contents
        # The contents hold the attribute, which holds this. The callback breaks that ring.
        self.owner = weakref.ref(owner, lambda _: contents.pop(attribute, None))

    def get(self) -> Any:
        owner = self.owner()
        if owner is None:
            owner = object.__new__(self._kind)
            object.__setattr__(owner, "__dict__", self._contents)
        return owner
