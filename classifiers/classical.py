"""The classical binary classifiers: fitted by scikit-learn, stored as plain arrays, and run without it."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwmon.classifiers import trees
from hwmon.errors import InputError, UsageError
from hwmon.jit import THREADS, kernel

ALGORITHMS = (
    "random-forest",
    "extra-trees",
    "adaboost",
    "gradient-boosting",
    "decision-tree",
    "naive-bayes",
    "logistic-regression",
)
_AVERAGED = ("random-forest", "extra-trees", "decision-tree")
_STANDARDISED = ("naive-bayes", "logistic-regression")

_COMMON = {"selected": "uint32", "fill": "float64", "offset": "float64", "log_odds": "bool"}
_TREES = {
    "roots": "uint32",
    "feature": "uint32",
    "threshold": "float32",
    "children": "uint32",
    "value": "float64",
}
_POLYNOMIAL = {"centre": "float64", "coefficients": "float64"}


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    """An algorithm ignores the settings that it has no use for. 0 stands for its own default."""

    trees: Annotated[int, msgspec.Meta(ge=1, le=100_000)] = 100
    depth: Annotated[int, msgspec.Meta(ge=0, le=10_000)] = 0
    min_leaf: Annotated[int, msgspec.Meta(ge=0, le=10**9)] = 0  # fewest examples in a leaf
    feature_share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0  # of the features, tried at each split
    learning_rate: Annotated[float, msgspec.Meta(ge=0, le=100)] = 0.0
    penalty: Annotated[float, msgspec.Meta(gt=0, le=1e12)] = 1.0  # logistic regression's L2 strength, 1/C
    balance: bool = False  # give both classes the same total weight
    select: Annotated[int, msgspec.Meta(ge=0)] = 0  # keep only this many features, the best by F-score


def fit(
    algorithm: str,
    features: ArrayLike,
    labels: ArrayLike,
    seed: int = 0,
    weights: ArrayLike | None = None,
    **settings: Any,
) -> dict[str, NDArray]:
    """Learn from rows of features; NaN stands for a missing value. `Settings` lists the settings."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.feature_selection import f_classif
    from sklearn.preprocessing import StandardScaler

    try:
        chosen = msgspec.convert(settings, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"bad setting: {error}") from error
    learner = estimator(algorithm, chosen, seed)
    rows, truth = _floats(features), np.asarray(labels, bool)
    if truth.all() or not truth.any():
        raise InputError(f"{algorithm} needs both benign and malicious examples", "Add the missing kind.")
    weight = None if weights is None else np.asarray(weights, float)
    if chosen.balance:
        weight = np.ones(len(truth)) if weight is None else weight
        weight = weight * weight.sum() / (2 * np.bincount(truth, weight)[truth.astype(int)])
    with warnings.catch_warnings():
        # Empty and constant columns are normal in tables, and get no weight.
        warnings.simplefilter("ignore", RuntimeWarning)
        warnings.filterwarnings("ignore", r"Features [\s\S]* are constant")
        warnings.simplefilter("ignore", ConvergenceWarning)
        medians = np.nanmedian(rows[:: 1 + len(rows) // 4096].astype(float), axis=0)
        fill = np.nan_to_num(medians).clip(-trees.LARGEST, trees.LARGEST)
        precision = np.float64 if algorithm in _STANDARDISED else np.float32
        rows = trees.copy_finite(rows, fill, np.empty(rows.shape, precision))
        selected = np.arange(rows.shape[1])
        if 0 < chosen.select < len(selected):
            scores = np.nan_to_num(f_classif(rows.astype(float), truth)[0])
            selected = np.sort(np.argsort(-scores, kind="stable")[: chosen.select])
            rows = rows[:, selected]
        if algorithm in _STANDARDISED:
            scaler = StandardScaler().fit(rows)
            offset, coefficients = _polynomial(learner.fit(scaler.transform(rows), truth, weight))
            coefficients /= scaler.scale_ ** np.arange(3)[:, None]
            arrays = {"centre": scaler.mean_, "coefficients": coefficients}
        else:
            try:
                learner.fit(rows, truth, sample_weight=weight)
            except ValueError as error:  # AdaBoost gives up when its first tree is no better than chance
                raise InputError(f"{algorithm} cannot learn from these examples: {error}") from error
            offset, ensemble = _ensemble(algorithm, learner)
            arrays = trees.pack(ensemble)
    return arrays | {
        "selected": selected.astype(np.uint32),
        "fill": fill,
        "offset": np.array([offset], float),
        "log_odds": np.array([algorithm not in _AVERAGED]),
    }


def estimator(algorithm: str, settings: Settings, seed: int = 0) -> Any:
    """The unfitted scikit-learn model."""
    from sklearn import ensemble, linear_model, naive_bayes, tree

    seed %= 2**32
    shape = {"max_depth": settings.depth or None, "min_samples_leaf": settings.min_leaf or 1}
    share = settings.feature_share
    match algorithm:
        case "random-forest" | "extra-trees":
            extra = algorithm == "extra-trees"
            forest = ensemble.ExtraTreesClassifier if extra else ensemble.RandomForestClassifier
            return forest(
                settings.trees, max_features=share or "sqrt", random_state=seed, n_jobs=THREADS, **shape
            )
        case "decision-tree":
            return tree.DecisionTreeClassifier(max_features=share or None, random_state=seed, **shape)
        case "adaboost":
            shape["max_depth"] = settings.depth or 2
            return ensemble.AdaBoostClassifier(
                tree.DecisionTreeClassifier(max_features=share or None, **shape),
                n_estimators=settings.trees,
                learning_rate=settings.learning_rate or 1.0,
                random_state=seed,
            )
        case "gradient-boosting":
            shape["min_samples_leaf"] = settings.min_leaf or 5  # scikit-learn's 20 cannot split small data
            return ensemble.HistGradientBoostingClassifier(
                max_iter=settings.trees,
                learning_rate=settings.learning_rate or 0.1,
                max_features=share or 1.0,
                early_stopping=False,  # it would split the data with no regard for duplicates
                random_state=seed,
                **shape,
            )
        case "naive-bayes":
            return naive_bayes.GaussianNB()
        case "logistic-regression":
            return linear_model.LogisticRegression(alpha=settings.penalty, max_iter=1000)
    raise UsageError(f"there is no algorithm '{algorithm}'", f"Choose from: {', '.join(ALGORITHMS)}.")


def _floats(features: ArrayLike) -> NDArray:
    rows = np.atleast_2d(features)
    return np.ascontiguousarray(rows, np.float32 if rows.dtype == np.float32 else np.float64)


@kernel
def _sum_terms(rows: NDArray, fill: NDArray, centre: NDArray, linear: NDArray, square: NDArray) -> NDArray:
    total = np.empty(len(rows))
    for row in range(len(rows)):
        sum_so_far = 0.0
        for column in range(len(fill)):
            x = trees.finite(rows[row, column], fill[column]) - centre[column]
            sum_so_far += x * (linear[column] + x * square[column])
        total[row] = sum_so_far
    return total


def _polynomial(learner: Any) -> tuple[float, NDArray]:
    """The log-odds as an offset, and each feature's coefficients of 1, x and x squared."""
    if hasattr(learner, "coef_"):
        return learner.intercept_[0], np.outer([0, 1, 0], learner.coef_[0])
    mean, variance = learner.theta_, np.maximum(learner.var_, 1e-12)  # 0 where every column is constant
    densities = np.array([-(np.log(variance) + mean**2 / variance) / 2, mean / variance, -0.5 / variance])
    return np.diff(np.log(learner.class_prior_))[0], densities[:, 1] - densities[:, 0]


def _ensemble(algorithm: str, learner: Any) -> tuple[float, list[trees.Tree]]:
    if algorithm == "gradient-boosting":
        # scikit-learn has no public view of these trees. A test compares with its predictions.
        return learner._baseline_prediction.item(), [_boosted(each.nodes) for (each,) in learner._predictors]
    members = [member.tree_ for member in getattr(learner, "estimators_", [learner])]
    ensemble = []
    for index, tree in enumerate(members):
        share = np.nan_to_num(tree.value[:, 0, 1])
        if algorithm == "adaboost":
            vote = np.where(
                tree.children_left > 0, 2 * share - 1, np.where(share > tree.value[:, 0, 0], 1, -1)
            )
            value = 2 * vote * learner.estimator_weights_[index] / learner.estimator_weights_.sum()
        else:
            value = share / len(members)
        ensemble.append((tree.feature, tree.threshold, tree.children_left, tree.children_right, value))
    return 0.0, ensemble


def _boosted(nodes: NDArray) -> trees.Tree:
    left, right, count, value = nodes["left"], nodes["right"], nodes["count"], nodes["value"].copy()
    for node in np.flatnonzero(left)[::-1]:
        below = [left[node], right[node]]
        value[node] = value[below] @ count[below] / count[node]
    return nodes["feature_idx"], nodes["num_threshold"], left, right, value


class Classifier:
    """Runs the arrays from `fit`, ignoring any others. `name` is the model's, for messages."""

    def __init__(self, arrays: Mapping[str, NDArray], name: str = "model") -> None:
        layout = _COMMON | (_TREES if "roots" in arrays else _POLYNOMIAL)
        # The kernels index without checks, and anyone can write a model file.
        if not (all(key in arrays and arrays[key].dtype == layout[key] for key in layout) and _sound(arrays)):
            raise InputError(f"{name}: its classifier is malformed", "Make a new one with `hwmon train`.")
        self._arrays = {key: np.array(arrays[key], order="C") for key in layout if key not in _TREES}
        self._trees = trees.Ensemble(*(arrays[key] for key in _TREES)) if "roots" in arrays else None
        self._fill = arrays["fill"][arrays["selected"]]
        self.width = len(arrays["fill"])

    def probability(self, features: ArrayLike) -> NDArray:
        """For each row, the probability that it is malicious."""
        return self.judge(features, explain=False)[0]

    def judge(self, features: ArrayLike, explain: bool = True) -> tuple[NDArray, NDArray]:
        """The probabilities and, to explain, how far each feature moves each row's score towards malicious.

        A row's sum of those, plus a constant of the model, is its probability (forests and the single tree)
        or its log-odds (the others).
        """
        rows = self._rows(features)
        total, credit = (self._trees.walk if self._trees else self._terms)(rows, self._fill, explain)
        total += self._arrays["offset"]
        if explain and len(self._fill) < self.width:
            selected, credit = credit, np.zeros((len(rows), self.width))
            credit[:, self._arrays["selected"]] = selected
        if self._arrays["log_odds"][0]:
            return 1 / (1 + np.exp(np.minimum(-total, 700))), credit
        return total.round(12).clip(0, 1), credit  # so that a tied vote is 0.5, whatever the order of the sum

    def _terms(self, rows: NDArray, fill: NDArray, explain: bool) -> tuple[NDArray, NDArray]:
        (constant, linear, square), centre = self._arrays["coefficients"], self._arrays["centre"]
        total = constant.sum() + _sum_terms(rows, fill, centre, linear, square)
        if not explain:
            return total, np.zeros((len(rows), 0))
        rows = trees.copy_finite(rows, fill, np.empty(rows.shape)) - centre
        return total, constant + rows * (linear + rows * square)

    def _rows(self, features: ArrayLike) -> NDArray:
        rows = _floats(features)
        if rows.ndim != 2 or rows.shape[1] != self.width:
            raise InputError(f"the model takes {self.width} features, not {rows.shape[-1]}")
        return rows.take(self._arrays["selected"], axis=1) if len(self._fill) < self.width else rows


def _sound(arrays: Mapping[str, NDArray]) -> bool:
    selected, fill, offset, log_odds = (arrays[key] for key in _COMMON)
    width = selected.size
    if not width or (selected.ndim, fill.ndim, offset.shape, log_odds.shape) != (1, 1, (1,), (1,)):
        return False
    if selected[-1] >= len(fill) or (selected[1:] <= selected[:-1]).any():
        return False
    if "roots" in arrays:
        numbers = [fill, offset]
        sound = trees.is_sound(width, *(arrays[key] for key in _TREES))
    else:
        numbers = [fill, offset, arrays["centre"], arrays["coefficients"]]
        sound = (arrays["centre"].shape, arrays["coefficients"].shape) == ((width,), (3, width))
    return sound and all(np.isfinite(array).all() for array in numbers)
