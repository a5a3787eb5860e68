"""Finding a model's output layers: the products whose results it returns and does not multiply.

This reads the source of each `forward`, and runs nothing. A trial run could have side effects, and
learning from the first pass would make that pass differ from the others. Both sides of every branch
count, and a function that is not known passes on whatever it is given.
"""

from torch import nn

from halfwise.runtime._output_layers._flow import Flow
from halfwise.runtime._output_layers._source import forward_function, parts_of
from halfwise.runtime._peft import unwrapped


def output_layers(model: nn.Module) -> set[nn.Module]:
    """Return the modules whose own code has a product that gives one of the model's results."""
    flow, model = Flow(), unwrapped(model)
    try:
        has_forward = forward_function(model) is not nn.Module.forward
        returned = flow.call(model).products if has_forward else frozenset()
    except Exception:  # A model that is too odd to read still trains, with its outputs rounded.
        return set()
    if not returned:  # It only holds models, as a `ModuleDict` does.
        return {layer for part in model.children() for layer in output_layers(part)}
    # A head may also feed other layers, as a VAE's mean does. Any deeper, that is a hidden state.
    near = {*map(unwrapped, model.children())}
    inner = [layer for part in near if not parts_of(part) for layer in part.children()]
    near |= {layer for layer in map(unwrapped, inner) if isinstance(layer, nn.Linear)}
    heads = {product for product in returned - flow.streams if product.module in near}
    found = {product.module for product in (returned - flow.multiplied) | heads}
    # In a loop over indices, any layer seems to feed any other.
    homes = {product.module for product in returned}
    return found or {[module for module in model.modules() if module in homes][-1]}
