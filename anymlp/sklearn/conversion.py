"""Lets skl2onnx convert MLPClassifier and MLPRegressor, on their own or inside other estimators."""

import copy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..toolkit import as_onnx
from .classifier import MLPClassifier
from .regressor import MLPRegressor


def register_with_skl2onnx() -> None:
    """Register the converters now if skl2onnx is loaded, and otherwise as soon as it is.

    skl2onnx has no entry points, and takes a second to import. Its protocol for unregistered estimators
    (`onnx_converter` and so on) gives them no options or ZipMap, and its ensembles do not use it.
    """
    if sys.modules.get("skl2onnx"):
        _register()
    else:
        sys.meta_path.insert(0, _RegisterAfterImport())


class _RegisterAfterImport:
    """An import hook that registers the converters once skl2onnx has loaded. It ignores other modules."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "skl2onnx":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and (loader := spec.loader):

            def exec_module(module: ModuleType) -> None:
                loader.exec_module(module)
                _register()

            spec.loader = copy.copy(loader)  # one loader may serve many modules
            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _register() -> None:
    from skl2onnx import update_registered_converter as register

    register(MLPRegressor, "AnymlpMLPRegressor", _regressor_shapes, _convert_regressor)
    flag: list[Any] = [True, False]
    options = {"zipmap": [*flag, "columns"], "output_class_labels": flag, "nocl": flag}
    options["raw_scores"] = flag  # CalibratedClassifierCV needs it, since it was fitted to the logits
    register(MLPClassifier, "AnymlpMLPClassifier", _classifier_shapes, _convert_classifier, options=options)


def _regressor_shapes(operator: Any) -> None:
    from skl2onnx.common.shape_calculator import calculate_linear_regressor_output_shapes

    calculate_linear_regressor_output_shapes(operator)
    _set_columns(operator)


def _classifier_shapes(operator: Any) -> None:
    from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes

    check_is_fitted(operator.raw_operator)
    calculate_linear_classifier_output_shapes(operator)
    if operator.raw_operator._is_multilabel:
        _set_columns(operator)


def _set_columns(operator: Any) -> None:
    """Give the first result a column for each of the network's outputs, as `predict` does."""
    rows, columns = operator.inputs[0].get_first_dimension(), operator.raw_operator.network_.sizes[-1]
    operator.outputs[0].type.shape = [rows, columns]


class _NodeAdder:
    """Adds an estimator's nodes to skl2onnx's graph, under names that are unique there."""

    def __init__(self, scope: Any, operator: Any, container: Any) -> None:
        from skl2onnx.common.data_types import DoubleTensorType

        self._scope, self._container, (self._x,) = scope, container, operator.inputs
        self._estimator = operator.raw_operator
        # As for scikit-learn's networks, the input's type decides, and not that of the training.
        self.dtype = "float64" if isinstance(self._x.type, DoubleTensorType) else "float32"

    def op(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or self._scope.get_unique_variable_name(kind.lower())
        name = self._scope.get_unique_operator_name(kind)
        self._container.add_node(kind, list(inputs), [output], name=name, **attributes)
        return output

    def cast(self, x: str, dtype: str, output: str | None = None) -> str:
        from onnx.helper import np_dtype_to_tensor_dtype

        return self.op("Cast", x, output=output, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def constant(self, array: Any) -> str:
        from onnx.numpy_helper import from_array

        name, tensor = self._scope.get_unique_variable_name("constant"), from_array(array)
        content = [text.encode() for text in array] if array.dtype == object else tensor
        self._container.add_initializer(name, tensor.data_type, array.shape, content)
        return name

    def predictions(self, output: str | None = None, *, raw: bool = False) -> str:
        """Add the nodes of the network's predictions, or with `raw` of its logits. Returns their name."""
        from onnx.helper import get_attribute_value
        from onnx.numpy_helper import to_array
        from skl2onnx.common.data_types import Int64TensorType

        # Whole numbers such as Unix times may need more digits than float has.
        input_dtype = None if isinstance(self._x.type, Int64TensorType) else self.dtype
        network, opset = self._estimator.network_, self._container.target_opset_onnx
        try:
            model = as_onnx(network, self.dtype, input_dtype, opset, logits=raw)
        except ValueError as error:
            kind = type(self._estimator).__name__
            raise ValueError(f"this {kind} cannot be exported to ONNX: {error}") from error
        names = {tensor.name: self.constant(to_array(tensor)) for tensor in model.graph.initializer}
        names["X"] = self.op("Cast", self._x.full_name, to=model.graph.input[0].type.tensor_type.elem_type)
        for node in model.graph.node:
            attributes = {each.name: get_attribute_value(each) for each in node.attribute}
            names[node.output[0]] = self.op(node.op_type, *(names[x] for x in node.input), **attributes)
        return self.cast(names["y"], self.dtype, output)


def _convert_regressor(scope: Any, operator: Any, container: Any) -> None:
    _NodeAdder(scope, operator, container).predictions(operator.outputs[0].full_name)


def _convert_classifier(scope: Any, operator: Any, container: Any) -> None:
    estimator, nodes = operator.raw_operator, _NodeAdder(scope, operator, container)
    label, probabilities = (variable.full_name for variable in operator.outputs)
    options = container.get_options(estimator, {"raw_scores": False, "nocl": False})
    raw, classes = options["raw_scores"], estimator.classes_
    found = nodes.predictions(raw=raw)
    tie = np.array(0 if raw else 0.5, nodes.dtype)  # a logistic unit's value at the decision boundary
    if estimator.n_outputs_ == 1:  # the one output stands for the second class
        first = nodes.op("Sub", nodes.constant(np.array(2 * tie, nodes.dtype)), found)
        found = nodes.op("Concat", *[first, found][: len(classes)], axis=1)
    nodes.op("Identity", found, output=probabilities)
    if estimator._is_multilabel:
        nodes.cast(nodes.op("Greater", found, nodes.constant(tie)), "int64", label)
    else:
        classes = np.arange(len(classes)) if options["nocl"] else classes
        labels = classes.astype(object if isinstance(classes[0], str) else np.int64)
        chosen = nodes.op("ArgMax", found, axis=1, keepdims=0)
        nodes.op("Gather", nodes.constant(labels), chosen, output=label)
