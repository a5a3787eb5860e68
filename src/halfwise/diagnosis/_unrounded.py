"""Keeping what recent forward results would be without rounding, to see which ops magnify it.

Each such chain starts afresh at a half product. So it holds a few roundings, which a fix can name,
and not the drift of a whole model.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwise.diagnosis import _measure
from halfwise.diagnosis._findings import FORWARD
from halfwise.diagnosis._ops import OpCall
from halfwise.diagnosis._records import fills_block
from halfwise.diagnosis._rerun import rerun
from halfwise.diagnosis._sites import Site
from halfwise.diagnosis._twins import Twins
from halfwise.policy import Trait

_MOST_KEPT, _MOST_ELEMENTS = 48, 1 << 26
_LARGEST = 1 << 24
_SMALL_PRODUCT = 1 << 20  # elements in its operands
_MOST_ROOTS = 4


class Chain(NamedTuple):
    """How a tensor came to differ from its unrounded values."""

    dtype: torch.dtype
    roots: tuple[Site, ...]  # where rounding began: were these float32, the rest would follow
    has_product: bool = False
    is_quadratic: bool = False  # it sums squares or products, as a variance's terms do
    is_output: bool = False  # it is a model's output, or a copy of one
    is_probability: bool = False
    difference: Site | None = None  # where it was made from a difference of quadratic terms


class Run(NamedTuple):
    """One call, run on its inputs' unrounded values."""

    results: list[Any]
    given: list[tuple[Tensor, Chain]]  # the inputs that had such values
    chain: Chain  # of its results
    drift: float | None  # the inputs' error, if the call is about to overwrite one


class Unrounded:
    def __init__(self) -> None:
        self.twins: Twins[Chain] = Twins()

    def run(self, call: OpCall, site: Site, rounds: bool, wider: list[Any] | None) -> Run | None:
        """Run a call that has yet to run. `wider` has its float32 results, if they are known."""
        if site.phase != FORWARD or site.is_loading or not _is_followed(call):
            return None
        given = [(t, chain) for t in call.inputs if (chain := self.twins.note(t))]
        for tensor, chain in given:
            self.twins.renew(tensor, chain)
        if rounds and call.op.is_product and not subtracts(call):
            is_small = sum(map(Tensor.numel, call.inputs)) <= _SMALL_PRODUCT
            given = [pair for pair in given if is_small and not pair[1].has_product]
        if given:
            chosen = {id(tensor) for tensor, _ in given}
            wider = rerun(
                call, torch.float32, lambda t: self.twins.values(t) if id(t) in chosen else t
            )
        elif rounds and wider is None:
            wider = rerun(call, torch.float32)
        if wider is None or not (given or rounds):
            return None
        is_overwritten = call.targets and call.op.name in Trait.CANCELS
        drift = self.drift(given) if is_overwritten else None
        return Run(wider, given, _chain(call, site, given, rounds), drift)

    def drift(self, given: list[tuple[Tensor, Chain]]) -> float:
        """Return the largest relative error that rounding has left in any of these."""
        return max((_measure.error(t, self.twins.values(t)) for t, _ in given), default=0.0)

    def keep(self, tensor: Tensor, values: Tensor | None, chain: Chain | None) -> None:
        if values is None or chain is None or tensor.numel() > _LARGEST or tensor.itemsize > 4:
            self.twins.drop(tensor)
        else:
            self.twins.keep(tensor, values, chain)
            self.twins.trim(_MOST_KEPT, _MOST_ELEMENTS)

    def adopt(self, tensor: Tensor, same: Tensor) -> None:
        """Give a tensor the unrounded values of another that holds the same numbers."""
        chain = self.twins.note(same)
        self.keep(tensor, chain and self.twins.values(same).reshape(tensor.shape), chain)

    def mark_output(self, tensor: Tensor) -> None:
        if (chain := self.twins.note(tensor)) and fills_block(tensor):
            self.twins.renew(tensor, chain._replace(is_output=True))


def subtracts(call: OpCall) -> bool:
    """Tell whether this is a product that is taken from its bias, as in `|e|² - 2 x·e`."""
    signs = call.named.get("alpha", 1), call.named.get("beta", 1)
    return call.op.name in Trait.BIAS_FIRST and min(signs) < 0


def _is_followed(call: OpCall) -> bool:
    """A step function turns any rounding into a large error, which is no fault of the next op."""
    name = call.op.name
    return not (name in Trait.ROUNDS or name in Trait.JUMPS or name in ("sign", "sgn", "heaviside"))


def _chain(call: OpCall, site: Site, given: list[tuple[Tensor, Chain]], rounds: bool) -> Chain:
    name, chains = call.op.name, [chain for _, chain in given]
    halves = [t for t in (*call.inputs, *call.targets) if t.itemsize == 2]
    dtype = chains[0].dtype if chains else halves[0].dtype if halves else call.named["dtype"]
    if call.op.is_product and rounds:
        return Chain(dtype, (site,), True, site.op != "linear" and "conv" not in name)
    roots = [root for chain in chains for root in chain.roots]
    is_fresh = not chains or any(all(t is not known for known, _ in given) for t in halves)
    if rounds and (is_fresh or site.is_written_cast):
        roots.append(site)
    multiplies = (
        name == "mul" and len(call.inputs) == 2 and call.inputs[0].ndim == call.inputs[1].ndim
    )
    is_linear = call.op.moves or name in Trait.ARITHMETIC or name in Trait.SUMS
    was_quadratic = bool(chains) and all(chain.is_quadratic for chain in chains)
    difference = next((chain.difference for chain in chains if chain.difference), None)
    is_kept = is_linear or name in Trait.CLAMPS or name in ("sqrt", "pow")
    return Chain(
        dtype,
        tuple(dict.fromkeys(roots))[-_MOST_ROOTS:],
        any(chain.has_product for chain in chains),
        multiplies or name == "pow" or call.op.is_product or (is_linear and was_quadratic),
        call.op.moves and any(chain.is_output for chain in chains),
        name in ("sigmoid", "tanh", "softmax")
        or (is_kept and name != "sub" and any(chain.is_probability for chain in chains)),
        site if name == "sub" and was_quadratic else difference if is_kept else None,
    )
