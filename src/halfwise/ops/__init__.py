"""Runs an op under a rule, with float32 sums, and holds the kernels' derivatives.

Each family's file says what is special to its ops. Importing it registers that.
"""

from halfwise.ops import (  # noqa: F401
    _arithmetic,
    _attention,
    _bags,
    _constants,
    _elementwise,
    _gather,
    _indexing,
    _losses,
    _lstm,
    _norms,
    _pooling,
    _product_rules,
    _products,
    _quantisers,
    _recurrent,
    _reductions,
    _softmax,
    _stock_bugs,
    _unfused,
)
