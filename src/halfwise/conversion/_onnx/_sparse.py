"""Making sparse tensors dense, since the other passes know no other kind."""

import math

import numpy as np
import onnx

from halfwise.conversion._onnx import _blobs

# A value and its index take 12 bytes, so this allows a model that is 99.5% zeros.
_MAX_RATIO = 64


def densify(model: onnx.ModelProto) -> None:
    graphs = list(_blobs.all_graphs(model))
    holders = [graph for graph in graphs if getattr(graph, "sparse_initializer", None)]
    constants = [
        attribute
        for graph in graphs
        for node in filter(_blobs.is_constant, graph.node)
        for attribute in node.attribute
        if attribute.HasField("sparse_tensor")
    ]
    initializers = [sparse for graph in holders for sparse in graph.sparse_initializer]
    _check_size([*initializers, *(attribute.sparse_tensor for attribute in constants)])
    for graph in holders:
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for attribute in constants:
        attribute.t.CopyFrom(_dense(attribute.sparse_tensor))
        attribute.name, attribute.type = "value", onnx.AttributeProto.TENSOR
        attribute.ClearField("sparse_tensor")


def _check_size(tensors: list[onnx.SparseTensorProto]) -> None:
    total = 0
    for sparse in tensors:
        if min(sparse.dims, default=0) < 0 or len(sparse.dims) > _blobs.MAX_RANK:
            raise ValueError(f"the sparse tensor {sparse.values.name!r} has an impossible shape.")
        width = onnx.helper.tensor_dtype_to_np_dtype(sparse.values.data_type).itemsize
        total += math.prod(sparse.dims) * width
    if total > _blobs.MAX_GROWTH_BYTES + _MAX_RATIO * sum(s.ByteSize() for s in tensors):
        raise ValueError(
            f"its sparse tensors would take {total:,} bytes when dense. The limit is {_MAX_RATIO} "
            f"times their size in the file, and {_blobs.MAX_GROWTH_BYTES >> 20} MiB more."
        )


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    if any(t.data_location for t in (sparse.values, sparse.indices)):
        raise ValueError("sparse tensors in external data are not supported.")
    values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    array = np.zeros(tuple(sparse.dims), values.dtype)
    if places.shape[:1] != values.shape or places.min(initial=0) < 0:
        raise ValueError(f"the indices of the sparse tensor {sparse.values.name!r} are wrong.")
    array.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, array.shape)] = values
    tensor = onnx.numpy_helper.from_array(array, sparse.values.name)
    tensor.metadata_props.extend(sparse.values.metadata_props)
    if sparse.values.doc_string:
        tensor.doc_string = sparse.values.doc_string
    return tensor
