"""Running the user's code many times, and leaving all that it touches as it was."""

import itertools
from typing import Any

from torch import Tensor

from halfwise._core import Snapshot
from halfwise.runtime import forward_of
from halfwise.testing._tensors import is_dense


class Surroundings(Snapshot):
    """The modules that a function calls and the tensors that it closes over, as they were."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._noted: dict[tuple[Any, ...], Tensor] = {}
        self._watchers: dict[Any, Any] = {}

    @property
    def has_tensors(self) -> bool:
        return any(tensor.dim() for tensor in self._noted.values())

    def note_tensor(self, tensor: Tensor) -> None:
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._noted and is_dense(tensor):
            self._noted[key] = tensor
            self.add_values(tensor)

    def hide_from_training(self, start: int = 0) -> None:
        """Until `restore`, optimizers do not see the passes of the modules from `start` on."""
        modules = itertools.islice(self.modules.values(), start, None)
        for forward in filter(None, map(forward_of, modules)):
            self._watchers.setdefault(forward.rules, forward.rules.watcher)
            forward.rules.watcher = None

    def __enter__(self) -> None:
        self.hide_from_training()

    def restore(self) -> None:
        for rules, watcher in self._watchers.items():
            rules.watcher = watcher
        super().restore()
