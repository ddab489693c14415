"""Export safetensors to ONNX: a DeBERTa-v3 sequence classifier, optionally quantised to int8, or a BERT encoder.

Values are numbered in creation order, so reordering calls changes the bytes of the graph. See `GRAPH_VERSION`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper
from safetensors import safe_open
from scipy.linalg import hadamard

type DenseWeights = tuple[NDArray[np.float32], NDArray[np.float32]]
"""A matrix of shape `(input_size, output_size)` and a bias of shape `(output_size,)`."""

type Constant = NDArray[Any] | np.generic | list[int]

WEIGHTS_FILE = "weights.bin"
# onnxruntime memory-maps an external tensor only if its offset is a multiple of this. Otherwise it copies it.
_ALIGNMENT_BYTES = 65536
_CONTRIB_DOMAIN = "com.microsoft"
_INPUT_IDS, _ATTENTION_MASK = "input_ids", "attention_mask"
_SLICE_END = np.iinfo(np.int64).max
_EMBEDDING_CHUNK_ROWS = 8192
_MAX_QUANTISED_VALUE = 127
_ZERO_POINT = np.uint8(128)
_HADAMARD_BLOCK_SIZE = 32
_SUPPORTED_ARCHITECTURE = {
    "model_type": "deberta-v2",
    "relative_attention": True,
    "share_att_key": True,
    "position_biased_input": False,
    "norm_rel_ebd": "layer_norm",
    "hidden_act": "gelu",
    "type_vocab_size": 0,
}


def is_supported_architecture(config: Mapping[str, Any]) -> bool:
    return (
        all(config.get(key) == value for key, value in _SUPPORTED_ARCHITECTURE.items())
        and all(attention_type in config.get("pos_att_type", ()) for attention_type in ("c2p", "p2c"))
        and config.get("position_buckets", 0) > 0
        and not config.get("conv_kernel_size")
        and config.get("embedding_size") in (None, config["hidden_size"])
    )


def export_graph(config: Mapping[str, Any], safetensors_path: Path, path: Path, *, should_quantise: bool) -> None:
    """Write the graph to `path`, and its weights to `WEIGHTS_FILE` in the same directory."""
    with path.with_name(WEIGHTS_FILE).open("wb") as weights_file:
        graph = _DebertaBuilder(weights_file, config, safetensors_path, should_quantise)
        graph.save_model(path, graph.add_classifier(), ["rows", "labels"])


def export_embedder_graph(config: Mapping[str, Any], safetensors_path: Path, path: Path) -> None:
    """Write the fp32 graph of a BERT encoder to `path`, and its weights to `WEIGHTS_FILE` in the same directory."""
    with path.with_name(WEIGHTS_FILE).open("wb") as weights_file:
        graph = _BertBuilder(weights_file, config, safetensors_path, should_quantise=False)
        graph.save_model(path, graph.add_encoder(), ["rows", "length", "dimension"])


class GraphBuilder:
    """Builds an ONNX graph, streaming weights to `weights_file` to limit memory use.

    Each `add_` method returns the name of its output. A node's input is such a name, or a constant.
    """

    def __init__(self, weights_file: BinaryIO) -> None:
        self._weights_file = weights_file
        self._nodes: list[NodeProto] = []
        self._tensors: list[TensorProto] = []
        self._names = (f"v{index}" for index in count())

    def add_node(self, op_type: str, *inputs: str | Constant, **attributes: Any) -> str:
        return self.add_multi_output_node(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, output_count: int, *inputs: str | Constant, **attributes: Any
    ) -> list[str]:
        input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output_names = [next(self._names) for _ in range(output_count)]
        self._nodes.append(helper.make_node(op_type, input_names, output_names, **attributes))
        return output_names

    def add_constant(self, value: Constant) -> str:
        self._tensors.append(numpy_helper.from_array(np.asarray(value), next(self._names)))
        return self._tensors[-1].name

    def add_weight(self, value: NDArray[Any]) -> str:
        return self.add_chunked_weight([value])

    def add_chunked_weight(self, chunks: Iterable[NDArray[Any]]) -> str:
        """Add the concatenation of `chunks` along axis 0 as an external tensor, with one chunk in memory."""
        file = self._weights_file
        file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
        offset, row_count = file.tell(), 0
        for chunk in chunks:
            file.write(chunk.tobytes())
            row_count += len(chunk)
        tensor = TensorProto(
            name=next(self._names),
            data_type=helper.np_dtype_to_tensor_dtype(chunk.dtype),
            dims=(row_count, *chunk.shape[1:]),
            data_location=TensorProto.EXTERNAL,
        )
        for key, value in {"location": WEIGHTS_FILE, "offset": offset, "length": file.tell() - offset}.items():
            tensor.external_data.add(key=key, value=str(value))
        self._tensors.append(tensor)
        return tensor.name

    def save_model(self, path: Path, output_name: str, output_shape: Sequence[str]) -> None:
        input_names = (_INPUT_IDS, _ATTENTION_MASK)
        inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["rows", "length"]) for name in input_names]
        output = helper.make_tensor_value_info(output_name, TensorProto.FLOAT, output_shape)
        graph = helper.make_graph(self._nodes, "entailment", inputs, [output], self._tensors)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_CONTRIB_DOMAIN, 1)]
        path.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())


class _EncoderBuilder(GraphBuilder):
    """Builds the layers that BERT and DeBERTa share, from the tensors in `safetensors_path`."""

    def __init__(
        self, weights_file: BinaryIO, config: Mapping[str, Any], safetensors_path: Path, should_quantise: bool
    ) -> None:
        super().__init__(weights_file)
        self._config, self._safetensors_path, self._should_quantise = config, safetensors_path, should_quantise

    def _add_embedding_table(self, name: str) -> str:
        with safe_open(self._safetensors_path, "np") as tensors:
            row_count = tensors.get_slice(name).get_shape()[0]
        return self.add_chunked_weight(
            self._read_tensor_rows(name, slice(start, min(start + _EMBEDDING_CHUNK_ROWS, row_count)))
            for start in range(0, row_count, _EMBEDDING_CHUNK_ROWS)
        )

    def _add_feed_forward(self, context: str, residual: str, name: str) -> str:
        """Add the part of layer `name` that follows its attention `context`."""
        hidden_states = self._add_residual_output(context, residual, f"{name}.attention.output")
        matrix, bias = self._read_dense_weights(f"{name}.intermediate.dense")
        activations = self.add_node("BiasGelu", self._add_matmul(hidden_states, matrix), bias, domain=_CONTRIB_DOMAIN)
        return self._add_residual_output(activations, hidden_states, f"{name}.output")

    def _add_dot_products(self, left_operand: str, right_operand: str) -> str:
        return self.add_node("FusedMatMul", left_operand, right_operand, transB=1, domain=_CONTRIB_DOMAIN)

    def _add_residual_output(self, inputs: str, residual: str, name: str) -> str:
        matrix, bias = self._read_dense_weights(f"{name}.dense")
        projection = self.add_node("Add", self._add_matmul(inputs, matrix), bias)
        return self._add_layer_norm(self.add_node("Add", projection, residual), f"{name}.LayerNorm")

    def _add_layer_norm(self, inputs: str, name: str) -> str:
        gain, bias = (self._read_tensor(f"{name}.{part}") for part in ("weight", "bias"))
        return self.add_node("LayerNormalization", inputs, gain, bias, epsilon=self._config["layer_norm_eps"])

    def _add_matmul(self, inputs: str, matrix: NDArray[np.float32]) -> str:
        if self._should_quantise:
            return _add_quantised_matmul(self, inputs, matrix)
        return self.add_node("MatMul", inputs, self.add_weight(matrix))

    def _read_dense_weights(self, name: str) -> DenseWeights:
        return self._read_tensor(f"{name}.weight").T, self._read_tensor(f"{name}.bias")

    def _read_tensor(self, name: str) -> NDArray[np.float32]:
        return self._read_tensor_rows(name, slice(None)).astype(np.float32)

    def _read_tensor_rows(self, name: str, rows: slice) -> NDArray[Any]:
        # The file is mapped for each read, so that its pages do not accumulate in resident memory.
        with safe_open(self._safetensors_path, "np") as tensors:
            return np.asarray(tensors.get_slice(name)[rows])


class _BertBuilder(_EncoderBuilder):
    """Builds BERT's layers. `hidden_states` has shape `(batch_size, length, hidden_size)`."""

    def add_encoder(self) -> str:
        """Add every layer, and return the embedding of each token."""
        token_embeddings = self.add_node(
            "Gather", self._add_embedding_table("embeddings.word_embeddings.weight"), _INPUT_IDS
        )
        position_embeddings = self._read_tensor("embeddings.position_embeddings.weight")
        position_embeddings += self._read_tensor("embeddings.token_type_embeddings.weight")[0]
        length = self.add_node("Shape", _INPUT_IDS, start=1, end=2)
        embeddings = self.add_node(
            "Add", token_embeddings, self.add_node("Slice", self.add_weight(position_embeddings), [0], length)
        )
        hidden_states = self._add_layer_norm(embeddings, "embeddings.LayerNorm")
        mask = self.add_node("Cast", _ATTENTION_MASK, to=TensorProto.INT32)
        for index in range(self._config["num_hidden_layers"]):
            name = f"encoder.layer.{index}"
            projections = (
                self._read_dense_weights(f"{name}.attention.self.{part}") for part in ("query", "key", "value")
            )
            matrix, bias = map(np.hstack, zip(*projections, strict=True))
            inputs = (hidden_states, self.add_weight(matrix), bias, mask)
            context = self.add_node(
                "Attention", *inputs, num_heads=self._config["num_attention_heads"], domain=_CONTRIB_DOMAIN
            )
            hidden_states = self._add_feed_forward(context, hidden_states, name)
        return hidden_states


class _DebertaBuilder(_EncoderBuilder):
    """Builds DeBERTa's layers. Between layers, `hidden_states` has shape `(batch_size * length, hidden_size)`."""

    def __init__(
        self, weights_file: BinaryIO, config: Mapping[str, Any], safetensors_path: Path, should_quantise: bool
    ) -> None:
        super().__init__(weights_file, config, safetensors_path, should_quantise)
        self._head_count: int = config["num_attention_heads"]
        self._head_size: int = config["hidden_size"] // self._head_count
        batch_size = self.add_node("Shape", _INPUT_IDS, start=0, end=1)
        self._length = self.add_node("Shape", _INPUT_IDS, start=1, end=2)
        self._batched_shape = self.add_node("Concat", [self._head_count], batch_size, self._length, [-1], axis=0)
        self._flat_shape = self.add_node("Concat", [self._head_count], batch_size, [-1], axis=0)
        self._ascending_buckets, self._descending_buckets = self._add_position_buckets()
        is_token = self.add_node("Cast", self.add_node("Unsqueeze", _ATTENTION_MASK, [1]), to=TensorProto.BOOL)
        self._padding_bias = self.add_node("Where", is_token, np.float32(0), np.float32(-1e30))
        self._relative_embeddings = self._compute_relative_embeddings()

    def add_classifier(self) -> str:
        """Add every layer, and return the logits, of shape `(batch_size, label_count)`."""
        hidden_states = self._add_embeddings()
        layer_count = self._config["num_hidden_layers"]
        for index in range(layer_count):
            name = f"deberta.encoder.layer.{index}"
            context = self._add_self_attention(hidden_states, f"{name}.attention.self")
            if index == layer_count - 1:
                # The classifier reads only [CLS], so the remainder of the last layer skips the other tokens.
                hidden_states, context = self._select_cls_tokens(hidden_states), self._select_cls_tokens(context)
            hidden_states = self._add_feed_forward(context, hidden_states, name)
        pooler_output = self._add_fp32_dense(hidden_states, "pooler.dense")
        return self._add_fp32_dense(self.add_node("Gelu", pooler_output, domain=_CONTRIB_DOMAIN), "classifier")

    def _add_embeddings(self) -> str:
        table = self._add_embedding_table("deberta.embeddings.word_embeddings.weight")
        embeddings = self.add_node("Gather", table, self.add_node("Reshape", _INPUT_IDS, [-1]))
        embeddings = self.add_node("Cast", embeddings, to=TensorProto.FLOAT)
        return self._add_layer_norm(embeddings, "deberta.embeddings.LayerNorm")

    def _add_self_attention(self, hidden_states: str, name: str) -> str:
        """Add disentangled attention: content-to-content, content-to-position and position-to-content scores."""
        scale = np.float32(1 / np.sqrt(3 * self._head_size))
        query, key, value = (self._read_dense_weights(f"{name}.{part}_proj") for part in ("query", "key", "value"))
        query = (query[0] * scale, query[1] * scale)
        queries, keys, values = self._add_projections(hidden_states, query, key, value)
        c2c_scores = self._add_dot_products(self._reshape_to_batch(queries), self._reshape_to_batch(keys))
        c2p_scores = self._add_position_scores(queries, key, self._descending_buckets)
        p2c_scores = self._add_position_scores(keys, query, self._ascending_buckets)
        p2c_scores = self.add_node("Transpose", p2c_scores, perm=[0, 1, 3, 2])
        scores = self.add_node("Add", c2c_scores, c2p_scores)
        scores = self.add_node("Add", scores, self.add_node("Add", p2c_scores, self._padding_bias))
        context = self.add_node("MatMul", self.add_node("Softmax", scores, axis=-1), self._reshape_to_batch(values))
        context = self.add_node("Transpose", context, perm=[1, 2, 0, 3])
        return self.add_node("Reshape", context, [-1, self._config["hidden_size"]])

    def _add_projections(self, hidden_states: str, *projections: DenseWeights) -> list[str]:
        """Fuse `projections` into one product. Each output has shape `(head_count, batch_size * length, head_size)`."""
        matrices, biases = zip(*projections, strict=True)
        outputs = self.add_node("Add", self._add_matmul(hidden_states, np.hstack(matrices)), np.hstack(biases))
        heads = self.add_node("Transpose", self.add_node("Reshape", outputs, [0, -1, self._head_size]), perm=[1, 0, 2])
        return self.add_multi_output_node("Split", len(projections), heads, axis=0)

    def _add_position_scores(self, vectors: str, projection: DenseWeights, buckets: str) -> str:
        """Add relative position scores of shape `(head_count, batch_size, length, length)`."""
        matrix, bias = projection
        table = (self._relative_embeddings @ matrix + bias).reshape(-1, self._head_count, self._head_size)
        embeddings = self.add_node("Gather", self.add_weight(table.transpose(1, 0, 2)), buckets, axis=1)
        scores = self.add_node("Reshape", self._add_dot_products(vectors, embeddings), self._flat_shape)
        # Reshaping to rows that are one element shorter skews them, so element (i, j) is the score of distance j - i.
        last_axis = self.add_constant([-1])
        skewed_scores = self._reshape_to_batch(self.add_node("Slice", scores, self._length, [_SLICE_END], last_axis))
        return self.add_node("Slice", skewed_scores, [0], self._length, last_axis)

    def _add_position_buckets(self) -> tuple[str, str]:
        """Add the buckets of the batch's `2 * length` distances: ascending from -length, descending from +length."""
        buckets = _compute_position_buckets(self._config)
        center = self.add_constant([len(buckets) // 2])
        start, end = self.add_node("Sub", center, self._length), self.add_node("Add", center, self._length)
        return self.add_node("Slice", buckets, start, end), self.add_node("Slice", buckets[::-1], start, end)

    def _compute_relative_embeddings(self) -> NDArray[np.float32]:
        """Return the layer-normalised relative position embeddings, of shape `(2 * bucket_count, hidden_size)`."""
        embeddings = self._read_tensor("deberta.encoder.rel_embeddings.weight")
        deviation = np.sqrt(embeddings.var(axis=1, keepdims=True) + self._config["layer_norm_eps"])
        gain, bias = (self._read_tensor(f"deberta.encoder.LayerNorm.{part}") for part in ("weight", "bias"))
        return np.asarray((embeddings - embeddings.mean(axis=1, keepdims=True)) / deviation * gain + bias, np.float32)

    def _reshape_to_batch(self, heads: str) -> str:
        return self.add_node("Reshape", heads, self._batched_shape)

    def _select_cls_tokens(self, hidden_states: str) -> str:
        return self.add_node("Slice", hidden_states, [0], [_SLICE_END], [0], self._length)

    def _add_fp32_dense(self, inputs: str, name: str) -> str:
        return self.add_node("Gemm", inputs, *map(self.add_weight, self._read_dense_weights(name)))


def _compute_position_buckets(config: Mapping[str, Any]) -> NDArray[np.int64]:
    """Return the relative embedding index of each distance from `-max_length` to `max_length`."""
    max_length, bucket_count = config["max_position_embeddings"], config["position_buckets"]
    max_distance = config["max_relative_positions"] if config.get("max_relative_positions", 0) > 0 else max_length
    # Each distance up to `linear_bucket_count` has a separate bucket. Larger distances are bucketed logarithmically.
    linear_bucket_count = bucket_count // 2
    distances = np.arange(-max_length, max_length + 1)
    log_ratios = np.log(np.maximum(np.abs(distances), linear_bucket_count) / linear_bucket_count)
    log_ratios /= np.log((max_distance - 1) / linear_bucket_count)
    log_buckets = np.sign(distances) * (np.ceil(log_ratios * (linear_bucket_count - 1)) + linear_bucket_count)
    buckets = np.where(np.abs(distances) <= linear_bucket_count, distances, log_buckets)
    return np.asarray(np.clip(buckets + bucket_count, 0, 2 * bucket_count - 1), np.int64)


def _add_quantised_matmul(graph: GraphBuilder, inputs: str, matrix: NDArray[np.float32]) -> str:
    """Add `inputs @ matrix` in int8. Each token has a separate scale, so no row depends on other rows of its batch."""
    inputs, matrix = _apply_hadamard_rotation(graph, inputs, matrix)
    magnitudes = graph.add_node("ReduceMax", graph.add_node("Abs", inputs), axes=[1])
    magnitudes = graph.add_node("Max", magnitudes, np.float32(1e-6))
    scale, zero_point = graph.add_constant(np.float32(1 / _MAX_QUANTISED_VALUE)), graph.add_constant(_ZERO_POINT)
    quantised_inputs = graph.add_node("QuantizeLinear", graph.add_node("Div", inputs, magnitudes), scale, zero_point)
    weights, weight_scales = quantise_weights(matrix)
    operands = (quantised_inputs, graph.add_weight(weights), scale, weight_scales, zero_point)
    return graph.add_node("Mul", graph.add_node("MatMulIntegerToFloat", *operands, domain=_CONTRIB_DOMAIN), magnitudes)


def quantise_weights(matrix: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Quantise each column of a matrix symmetrically to int8.

    A CPU without VNNI sums the products of rows 2k and 2k + 1 in a saturating int16. The scales bound each weight and
    each such pair's sum by 128, and 128 * 255 does not overflow int16.

    Args:
        matrix: Shape `(input_size, output_size)`.

    Returns:
        The int8 weights, of the same shape, and the scales, of shape `(output_size,)`.
    """
    magnitudes = np.maximum(np.abs(matrix).max(axis=0), np.abs(matrix[0::2] + matrix[1::2]).max(axis=0))
    scales = np.maximum(magnitudes, 1e-12) / _MAX_QUANTISED_VALUE
    return np.rint(matrix / scales).astype(np.int8), scales


def _apply_hadamard_rotation(
    graph: GraphBuilder, inputs: str, matrix: NDArray[np.float32]
) -> tuple[str, NDArray[np.float32]]:
    """Rotate both operands, preserving their product, so that outlier channels do not dominate the int8 range."""
    block_size = math.gcd(len(matrix), _HADAMARD_BLOCK_SIZE)
    rotation = np.asarray(hadamard(block_size) / math.sqrt(block_size), np.float32)
    blocks = graph.add_node("MatMul", graph.add_node("Reshape", inputs, [-1, block_size]), rotation)
    rotated_matrix = (rotation.T @ matrix.reshape(-1, block_size, matrix.shape[1])).reshape(matrix.shape)
    return graph.add_node("Reshape", blocks, [-1, len(matrix)]), rotated_matrix
