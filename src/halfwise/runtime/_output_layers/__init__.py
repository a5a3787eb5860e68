"""Finding a model's output layers: the products whose results it returns and does not multiply.

This reads the source of each `forward`, and runs nothing. A trial run could have side effects, and
learning from the first pass would make that pass differ from the others. Both sides of every branch
count, and a function that is not known passes on whatever it is given.
"""

import weakref

from torch import nn

from halfwise.runtime._output_layers._flow import Flow
from halfwise.runtime._output_layers._source import forward_function, parts_of
from halfwise.runtime._peft import output_path, unwrapped

# For each model, the paths of all its modules, and of its output layers.
_PATHS: weakref.WeakKeyDictionary[nn.Module, tuple[list[str], frozenset[str]]]
_PATHS = weakref.WeakKeyDictionary()


def output_paths(model: nn.Module) -> frozenset[str]:
    """Return the output layers' paths, which are kept while the model is. A lone layer has none."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if (known := _PATHS.get(model)) is None or known[0] != [*modules]:
        layers = output_layers(model) if len(modules) > 1 else set()
        last = {output_path(path) for path, module in modules.items() if module in layers}
        known = _PATHS[model] = [*modules], frozenset(p for p in modules if output_path(p) in last)
    return known[1]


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
