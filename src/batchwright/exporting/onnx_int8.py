"""Make an ONNX graph store its matrices and multiply in int8.

Each token's activations get a scale of their own. onnxruntime's dynamic quantization takes one over the whole batch, by
which a row's result would depend on its neighbours.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

_LARGEST_CODE = 127
# Processors without VNNI add two products in 16 bits, which weights of a full 8 bits can overflow.
_LARGEST_FACTOR = 63
_TINY = np.float32(1e-12)


def quantize(graph: ir.Graph) -> None:
    """Change its embedding tables, and the products that have a stored weight."""
    rewriter = _Int8Rewriter(graph)
    for node in list(graph):
        if node.op_type == "MatMul" and (weight := _matrix(node.inputs[1])):
            rewriter.replace_product(node, weight)
        elif node.op_type == "Gather" and not node.attributes.get_int("axis") and (table := _matrix(node.inputs[0])):
            rewriter.replace_lookup(node, table)
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]


def _matrix(value: ir.Value | None) -> ir.Value | None:
    stored = value.const_value if value is not None and value.is_initializer() else None
    return value if stored is not None and len(stored.shape) == 2 and stored.dtype == ir.DataType.FLOAT else None


class _Int8Rewriter:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._nodes: list[ir.Node] = []
        self._zero_point = self._stored("int8.zero_point", np.array(_LARGEST_CODE + 1, np.uint8))

    def replace_product(self, node: ir.Node, weight: ir.Value) -> None:
        activations = node.inputs[0]
        last_axis = self._stored("int8.last_axis", np.array([-1], np.int64))
        largest = self._add("ReduceMax", self._add("Abs", activations), last_axis)
        largest = self._add("Max", largest, self._stored("int8.tiny", np.array(_TINY)))
        step = self._stored("int8.step", np.array(1 / _LARGEST_CODE, np.float32))
        codes = self._add("QuantizeLinear", self._add("Div", activations, largest), step, self._zero_point)
        weight_codes, weight_scales = self._columns(weight, _LARGEST_FACTOR)
        sums = self._add(
            "Cast", self._add("MatMulInteger", codes, weight_codes, self._zero_point), to=ir.DataType.FLOAT
        )
        self._add("Mul", self._add("Mul", sums, self._add("Mul", step, weight_scales)), largest)
        self._put_in_place_of(node)

    def replace_lookup(self, node: ir.Node, table: ir.Value) -> None:
        codes, scales = self._columns(table, _LARGEST_CODE)
        self._add("DequantizeLinear", self._add("Gather", codes, node.inputs[1]), scales, axis=-1)
        self._put_in_place_of(node)

    def _columns(self, matrix: ir.Value, largest_code: int) -> tuple[ir.Value, ir.Value]:
        """Its codes, and a scale for each of its columns."""
        assert matrix.const_value is not None
        values = matrix.const_value.numpy()
        scales = np.maximum(np.abs(values).max(0) / largest_code, _TINY)
        name = f"{matrix.name}.to_{largest_code}"
        return self._stored(name, np.round(values / scales).astype(np.int8)), self._stored(f"{name}.scales", scales)

    def _stored(self, name: str, array: NDArray[Any]) -> ir.Value:
        """What several nodes read is stored once."""
        if name not in self._graph.initializers:
            self._graph.register_initializer(ir.val(name, const_value=ir.tensor(array, name=name)))
        return self._graph.initializers[name]

    def _add(self, operator: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        self._nodes.append(ir.node(operator, inputs, attributes))
        return self._nodes[-1].outputs[0]

    def _put_in_place_of(self, node: ir.Node) -> None:
        nodes = self._nodes
        self._nodes = []
        ir.convenience.replace_nodes_and_values(self._graph, node, [node], nodes, node.outputs, nodes[-1].outputs)
