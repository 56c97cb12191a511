"""What every PyTorch network here shares: the import, the device, seeding, the training loop and weights.

Importing this module does not import PyTorch. Call `require_torch()` before importing a module that does.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwmon.errors import HostError, InputError, UsageError

Progress = Callable[[float], None]  # takes the share of the whole job that was just done


@dataclass(frozen=True)
class Schedule:
    epochs: int = 30  # at most
    patience: int = 5  # epochs without a better validation loss
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    averaging: float = 0.0  # decay per step of a moving average of the weights, which is then what is kept


@dataclass(frozen=True)
class History:
    epochs: int  # that ran
    best_epoch: int  # from 1: the one whose weights were kept
    losses: list[float]  # on the validation data, per epoch


def require_torch() -> Any:
    # OpenMP's threads otherwise spin for milliseconds, which on a busy host starves the one that works.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    try:
        import torch
    except ImportError as error:
        fix = "In hwmon's source folder, run: pip install '.[deep]'"
        raise HostError("training a network needs PyTorch, which is not installed", fix) from error
    return torch


def choose_device(name: str = "auto") -> Any:
    """`auto` is the first accelerator, or else the CPU."""
    torch = require_torch()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise UsageError(f"cannot train on device '{name}': {cause}", "Use --device cpu.") from error
    return device


@contextmanager
def seeded(seed: int) -> Iterator[np.random.Generator]:
    """Build and train a network inside this. The caller's own PyTorch random state survives it."""
    torch = require_torch()
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed % 2**63)
        yield np.random.default_rng(seed)


def shuffled_batches(count: int, size: int, random: np.random.Generator) -> list[NDArray[np.intp]]:
    """Row numbers in batches of nearly equal size, so that no last batch holds a lone row."""
    return np.array_split(random.permutation(count), math.ceil(count / size))


def train[Batch](
    network: Any,
    batches: Callable[[], Iterable[Batch]],
    loss: Callable[[Batch], Any],
    validate: Callable[[], float] | None,
    schedule: Schedule,
    progress: Progress | None = None,
) -> History:
    """Minimise `loss` with AdamW, calling `batches` once per epoch.

    `validate` gives the loss on held-out data, and runs in evaluation mode without gradients. The network is
    left in that mode, with the weights of the best epoch; or of the last, if there is no `validate`.
    """
    torch = require_torch()
    parameters = list(network.parameters())
    optimizer = torch.optim.AdamW(
        parameters, schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
    )
    average = [parameter.detach().clone() for parameter in parameters] if schedule.averaging else []
    losses: list[float] = []
    best, best_epoch, steps, epoch = {}, 0, 0, 0
    while epoch < schedule.epochs and epoch - best_epoch < max(schedule.patience, 1):
        epoch += 1
        network.train()
        for batch in batches():
            value = loss(batch)
            optimizer.zero_grad()
            value.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 5.0, foreach=True)
            optimizer.step()
            steps += 1
            with torch.no_grad():
                for mean, parameter in zip(average, parameters, strict=False):
                    mean.lerp_(parameter, max(1 - schedule.averaging, 4 / (steps + 3)))
        network.eval()
        with torch.no_grad(), _swapped(parameters, average):
            if validate:
                losses.append(float(validate()))
            if not validate or losses[-1] < min(losses[:-1], default=math.inf):
                best, best_epoch = weights(network), epoch
        if progress:
            progress(1 / schedule.epochs)
    if progress:
        progress(1 - epoch / schedule.epochs)
    if not best or not all(np.isfinite(array).all() for array in best.values()):
        raise UsageError("training diverged", "Lower the learning rate.")
    load_weights(network, best)
    return History(epoch, best_epoch, losses)


@contextmanager
def _swapped(parameters: list[Any], others: list[Any]) -> Iterator[None]:
    own = [parameter.clone() for parameter in parameters] if others else []
    for parameter, other in zip(parameters, others, strict=False):
        parameter.copy_(other)
    yield
    for parameter, value in zip(parameters, own, strict=False):
        parameter.copy_(value)


def weights(network: Any, prefix: str = "") -> dict[str, NDArray]:
    """Copies of a network's parameters and buffers, for `Model.arrays`."""
    return {prefix + name: value.cpu().numpy().copy() for name, value in network.state_dict().items()}


def load_weights(network: Any, arrays: Mapping[str, NDArray], prefix: str = "") -> None:
    torch = require_torch()
    try:
        network.load_state_dict({name: torch.tensor(arrays[prefix + name]) for name in network.state_dict()})
    except (KeyError, RuntimeError) as error:
        raise InputError("the model's weights do not fit its network", "Train a new model.") from error
