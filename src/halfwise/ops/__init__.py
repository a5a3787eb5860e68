"""Runs an op under a rule, with float32 sums, and holds the kernels' derivatives.

Each family's file says what is special to its ops. Importing it registers that.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
