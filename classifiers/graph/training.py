"""Trains the network, and calibrates it for each combination of sides."""

import warnings
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwmon.classifiers import neural
from hwmon.classifiers.graph.encoding import Encoded, Vocabulary, encode
from hwmon.classifiers.graph.inference import answer, node_states, pooled
from hwmon.classifiers.graph.settings import Settings
from hwmon.classifiers.splits import Split
from hwmon.collectors.graphs.graph import Program
from hwmon.errors import HostError

VIEWS = ("static", "dynamic", "both")
_MOST_NODES = 1 << 18  # in a step, unless one program has more
_AVERAGING = 0.98
_MOST_USUAL = 256  # benign programs that an explanation compares with
_FEWEST_STEPS = 8  # in an epoch, which goes through a small set several times
_HIDDEN_SIDE = 0.2  # how often each side is hidden, so that the other learns to stand alone
_HIDDEN_CALLS = 0.1  # the same for a run's calls, which take privilege to record


class Trained(NamedTuple):
    weights: dict[str, NDArray]
    scales: dict[str, tuple[float, float]]  # by view: slope and offset of the calibrated log-odds
    history: neural.History


def view_of(program: Encoded | Program) -> str:
    return VIEWS[bool(program.static) + 2 * bool(program.dynamic) - 1]


def views(program: Encoded) -> list[Encoded]:
    """As it is, then each side alone."""
    if view_of(program) != "both":
        return [program]
    apart = program._replace(pairs=program.pairs[:, :0])
    return [program, apart._replace(dynamic=None), apart._replace(static=None)]


def train(
    programs: Sequence[Program],
    labels: NDArray[np.bool_],
    split: Split,
    vocabularies: tuple[Vocabulary, Vocabulary],
    settings: Settings,
    progress: neural.Progress | None = None,
) -> Trained:
    torch = neural.require_torch()
    if not find_spec("torch_geometric"):
        fix = "Install hwmon's extra `deep` under Python 3.14, as the library does not run on 3.15 yet."
        raise HostError("training this network needs PyTorch Geometric, which is not installed", fix)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.script`")  # it scripts classes that we do not use
        from hwmon.classifiers.graph.network import Network

    device, (learned, held) = neural.choose_device(settings.device), split
    encoded = [encode(program, *vocabularies) for program in programs]
    quiet = {row: _without_calls(programs[row], encoded[row], vocabularies) for row in learned}
    sizes = np.array([sum(side.values.shape[0] for side in each[:2] if side) for each in encoded])
    # Equal weight for both classes makes the log-odds a likelihood ratio, which is what evidence is.
    balance = len(labels) / (2 * np.bincount(labels))[labels.astype(int)]
    truth, weight = (torch.tensor(each, dtype=torch.float32, device=device) for each in (labels, balance))

    def pieces(rows: NDArray) -> list[NDArray]:
        return np.split(rows, np.flatnonzero(np.diff(sizes[rows].cumsum() // _MOST_NODES)) + 1)

    def loss(rows: NDArray, shown: list[Encoded]) -> Any:
        return torch.nn.functional.binary_cross_entropy_with_logits(network(shown), truth[rows], weight[rows])

    def varied(row: int) -> Encoded:
        choices = views(quiet[row] if random.random() < _HIDDEN_CALLS else encoded[row])
        draw = 1 + int(random.random() / _HIDDEN_SIDE)
        return choices[draw if draw < len(choices) else 0]

    def batches() -> Iterator[tuple[NDArray, list[Encoded]]]:
        steps = 0
        while steps < _FEWEST_STEPS:
            for batch in neural.shuffled_batches(len(learned), settings.batch, random):
                for rows in pieces(learned[batch]):
                    steps += 1
                    yield rows, list(map(varied, rows))

    def validate() -> float:
        return sum(len(rows) * float(loss(rows, [encoded[row] for row in rows])) for rows in pieces(held))

    with neural.seeded(settings.seed) as random:
        network = Network(len(vocabularies[0].tokens), len(vocabularies[1].tokens), settings).to(device)
        schedule = neural.Schedule(
            settings.epochs, settings.patience, settings.learning_rate, settings.weight_decay, _AVERAGING
        )
        history = neural.train(network, batches, lambda batch: loss(*batch), validate, schedule, progress)
    weights = neural.weights(network)
    usual = [pooled(*node_states(weights, encoded[row])) for row in learned[~labels[learned]][:_MOST_USUAL]]
    weights["usual"] = np.array(usual, np.float32).mean(axis=0)
    logits: dict[str, list[tuple[float, bool]]] = {view: [] for view in VIEWS}
    for row in held:
        for shown in views(encoded[row]):
            logits[view_of(shown)].append((answer(weights, shown).logit, bool(labels[row])))
    scales = {
        view: _platt(*np.array(pairs).T) for view, pairs in logits.items() if len({y for _, y in pairs}) == 2
    }
    return Trained(weights, scales, history)


def _without_calls(program: Program, whole: Encoded, vocabularies: tuple[Vocabulary, Vocabulary]) -> Encoded:
    if not program.dynamic or not program.dynamic.having("function").any():
        return whole
    quiet = encode(Program(program.static, program.dynamic.with_calls(())), *vocabularies)
    return quiet._replace(static=whole.static)


def _platt(logits: NDArray, labels: NDArray) -> tuple[float, float]:
    """Platt's scaling, both classes weighed equally. His soft targets keep few examples from certainty."""
    from sklearn.linear_model import LogisticRegression

    count = np.bincount(labels.astype(int))[labels.astype(int)]
    target = np.where(labels, count + 1, 1) / (count + 2)
    fitted = LogisticRegression(alpha=1e-3).fit(
        np.tile(logits, 2)[:, None],
        np.repeat([1, 0], len(logits)),
        np.concatenate([target / count, (1 - target) / count]),
    )
    slope = fitted.coef_.item()
    return (slope, fitted.intercept_.item()) if slope > 0 else (0.0, 0.0)
