"""The trained network in numpy, with each node's part in its answer."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from hwmon.classifiers.graph.encoding import Dynamic, Encoded, Static
from hwmon.classifiers.graph.settings import HEADS

CONVOLUTIONS, ATTENTIONS = 3, 2
_EPSILON, _SLOPE = 1e-5, 0.2  # the defaults of BatchNorm1d and GATConv

Weights = Mapping[str, NDArray]


class Answer(NamedTuple):
    logit: float
    static: NDArray  # how far each node raises it
    dynamic: NDArray


def answer(weights: Weights, program: Encoded) -> Answer:
    code, run = node_states(weights, program)
    hidden = np.maximum(weights["fusion.weight"] @ pooled(code, run).ravel() + weights["fusion.bias"], 0)
    (output,), (bias,), usual = weights["output.weight"], weights["output.bias"], weights["usual"]
    slopes = (output * (hidden > 0) @ weights["fusion.weight"]).reshape(usual.shape)
    return Answer(float(output @ hidden + bias), *map(_parts, (code, run), slopes, usual, strict=True))


def node_states(weights: Weights, program: Encoded) -> tuple[NDArray, NDArray]:
    code = run = np.zeros((0, len(weights["join.weight"])), np.float32)
    if program.static:
        code = _static(weights, program.static)
    if program.dynamic:
        run = _dynamic(weights, program.dynamic, code, program.pairs)
    return code, run


def pooled(*sides: NDArray) -> NDArray:
    """For each side, the peak and the mean of each channel over its nodes."""
    return np.array(
        [
            [nodes.max(axis=0), nodes.mean(axis=0)] if len(nodes) else np.zeros((2, nodes.shape[1]))
            for nodes in sides
        ]
    )


def _parts(nodes: NDArray, slopes: NDArray, usual: NDArray) -> NDArray:
    """The head is linear around its input. A node answers for its excess over the usual benign program."""
    if not len(nodes):
        return np.zeros(0)
    excess = np.maximum(nodes.max(axis=0) - usual[0], 0)
    peaks = np.bincount(nodes.argmax(axis=0), slopes[0] * excess, len(nodes))
    return peaks + (nodes - usual[1]) @ slopes[1] / len(nodes)


def _static(weights: Weights, graph: Static) -> NDArray:
    nodes = graph.values @ weights["static_tokens"]
    for layer in range(CONVOLUTIONS):
        mean, variance, scale, shift = (
            weights[f"norms.{layer}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")
        )
        scale = scale / np.sqrt(variance + _EPSILON)
        gathered = graph.adjacency @ (nodes @ (weights[f"convolutions.{layer}.lin.weight"].T * scale))
        gathered += shift - mean * scale
        nodes += np.maximum(gathered, 0, out=gathered)
    return nodes / CONVOLUTIONS


def _dynamic(weights: Weights, graph: Dynamic, code: NDArray, pairs: NDArray) -> NDArray:
    nodes = graph.values @ weights["dynamic_tokens"]
    nodes[pairs[1]] += code[pairs[0]] @ weights["join.weight"].T
    for layer in range(ATTENTIONS):
        nodes = np.maximum(_attend(weights, f"attentions.{layer}.", graph, nodes), 0)
    return nodes


def _attend(weights: Weights, prefix: str, graph: Dynamic, nodes: NDArray) -> NDArray:
    (sources, targets), size = graph.edges, len(nodes)
    sent = (nodes @ weights[prefix + "lin.weight"].T).reshape(size, HEADS, -1)
    by_trait = weights[prefix + "lin_edge.weight"].reshape(HEADS, sent.shape[2], -1)
    scores = (
        (sent * weights[prefix + "att_src"]).sum(axis=2)[sources]
        + (sent * weights[prefix + "att_dst"]).sum(axis=2)[targets]
        + graph.traits @ np.einsum("hct,hc->th", by_trait, weights[prefix + "att_edge"][0])
    )
    scores = np.maximum(scores, _SLOPE * scores)
    peaks = np.full((size, HEADS), -np.inf, scores.dtype)
    np.maximum.at(peaks, targets, scores)
    shares = np.exp(scores - peaks[targets])
    into = csr_array(
        (np.ones(len(targets), np.float32), (targets, np.arange(len(targets)))), (size, len(targets))
    )
    shares /= (into @ shares)[targets]
    gathered = into @ (shares[:, :, None] * sent[sources]).reshape(len(sources), nodes.shape[1])
    return gathered + nodes @ weights[prefix + "res.weight"].T + weights[prefix + "bias"]
