"""Reading recorded episodes from an ``.npz`` or a Minari data set, and checking them."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from torchrl_wpo._errors import RunError, require_extra
from torchrl_wpo.envs.spaces import Action, ObservationField, Spaces

_OTHER_NAMES = {"terminations": "terminals", "truncations": "timeouts"}  # D4RL's


class Steps(NamedTuple):
    """Tensors with one row for each step. An observation is a list of the spaces' fields."""

    before: list[Tensor]
    actions: list[Tensor]
    after: list[Tensor]
    reward: Tensor
    done: Tensor
    terminated: Tensor


def _leaves(value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(part, f"{name}/{key}")
    else:
        yield name, np.asarray(value)


def _from_minari(source: str) -> dict[str, np.ndarray]:
    require_extra("minari", "minari", f"demonstrations={source}, which is no file,")
    import minari

    if (folder := Path(source)).is_dir():
        data = minari.MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)
    else:
        data = minari.load_dataset(source)
    columns = defaultdict(list)
    for episode in data.iterate_episodes():
        for name, array in _leaves(episode.observations, "observations"):
            columns[name].append(array[:-1])
            columns[f"next_{name}"].append(array[1:])
        for column in ("actions", "rewards", "terminations", "truncations"):
            for name, array in _leaves(getattr(episode, column), column):
                columns[name].append(array)
    return {name: np.concatenate(parts) for name, parts in columns.items()}


def _require(holds: Any, name: str, fault: str) -> None:
    if not (holds := holds.reshape(len(holds), -1).all(1)).all():
        raise ValueError(f"{name} {fault} in row {holds.tolist().index(False)}")


class _Columns:
    """Gives each array in the shape and the type that the task has."""

    def __init__(self, arrays: Mapping[str, np.ndarray], rows: int | None = None) -> None:
        self._arrays, self._rows = arrays, rows
        self._rows = rows or len(self.numbers("rewards", ()))

    def _name(self, *names: str) -> str:
        if not (found := [name for name in names if name in self._arrays]):
            raise ValueError(f"it has no {names[0]}, and only {', '.join(self._arrays)}")
        return found[0]

    def numbers(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        try:
            array = np.atleast_1d(self._arrays[self._name(name)])
        except ValueError as error:  # NumPy's, for an array that is pickled
            raise ValueError(f"{name} cannot be read: {error}") from None
        if array.dtype.kind not in "biuf" or not len(array):
            raise ValueError(f"{name} holds no numbers")
        wanted = [self._rows or len(array), *shape]
        if [n for n in array.shape if n != 1] != [n for n in wanted if n != 1]:
            raise ValueError(f"{name} has shape {list(array.shape)}, and needs {wanted}")
        _require(np.isfinite(array := array.reshape(wanted)), name, "is not finite")
        return array

    def _held(self, name: str, array: np.ndarray, dtype: str) -> Tensor:
        held = array.astype(dtype)
        fits = np.isfinite(held) if held.dtype.kind == "f" else held == array
        _require(fits, name, f"is no {dtype}")
        return torch.from_numpy(held)

    def flags(self, name: str) -> Tensor:
        name = self._name(name, _OTHER_NAMES[name])
        return self._held(name, self.numbers(name, ()), "bool")

    def _part(self, column: str, path: tuple[Any, ...], is_alone: bool) -> str:
        return self._name("/".join([column, *map(str, path)]), *[column] * is_alone)

    def _classes(self, name: str, array: np.ndarray, starts: Any, counts: Any) -> None:
        index = array.reshape(len(array), -1) - np.array(starts)
        is_class = (index >= 0) & (index < np.array(counts)) & (index % 1 == 0)
        _require(is_class, name, "is none of the task's choices")

    def observation(self, column: str, field: ObservationField, is_alone: bool) -> Tensor:
        name = self._part(column, field.path, is_alone)
        if field.discrete and not field.classes:
            return self._one_hot(name, field.shape, field.shape, field.dtype)
        array = self.numbers(name, field.shape)
        if field.classes:
            self._classes(name, array, field.start, field.classes)
        return self._held(name, array, field.dtype)

    def _one_hot(self, name: str, shape: tuple[int, ...], counts: Any, dtype: str) -> Tensor:
        """TorchRL's form of Gymnasium's choices, which a file may hold in either."""
        if math.prod(self._arrays[name].shape[1:]) == math.prod(shape):
            return self._held(name, self.numbers(name, shape), dtype)
        self._classes(name, index := self.numbers(name, (len(counts),)), 0, counts)
        parts = [x[:, None] == np.arange(n) for x, n in zip(index.T, counts, strict=True)]
        return self._held(name, np.concatenate(parts, 1).reshape(-1, *shape), dtype)

    def action(self, part: Action, is_alone: bool) -> Tensor:
        name = self._part("actions", part.path, is_alone)
        if part.one_hot:
            return self._one_hot(name, part.shape, part.counts, part.dtype)
        array = self.numbers(name, part.shape)
        if part.counts:
            self._classes(name, array, part.starts or part.start, part.counts)
        else:
            low, high = (
                np.array(side, float).reshape(part.shape) for side in (part.low, part.high)
            )
            slack = 1e-6 * np.abs(array)  # for a bound that was rounded to float32
            _require(~(array + slack < low) & ~(array - slack > high), name, "is out of bounds")
        return self._held(name, array, part.dtype)


def _stacked(before: Tensor, after: Tensor, done: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """Each step's latest observations. An episode's first one fills its stack."""
    if depth == 1:
        return before, after
    rows = torch.arange(len(done))
    firsts = (rows * done.roll(1)).cummax(0).values
    stack = before[(rows[:, None] + torch.arange(1 - depth, 1)).maximum(firsts[:, None])]
    return stack, torch.cat([stack[:, 1:], after[:, None]], 1)


def _steps(columns: _Columns, spaces: Spaces) -> Steps:
    is_alone = sum(not field.source for field in spaces.fields) == 1
    before, after = (
        [columns.observation(name, x, is_alone and not x.source) for x in spaces.fields]
        for name in ("observations", "next_observations")
    )
    terminated = columns.flags("terminations")
    done = terminated | columns.flags("truncations")
    for old, new in zip(before, after, strict=True):  # a recording may just stop
        done[:-1] |= (new[:-1] != old[1:]).reshape(len(done) - 1, old[0].numel()).any(1)
    done[-1] = True
    for index, field in enumerate(spaces.fields):
        before[index], after[index] = _stacked(before[index], after[index], done, field.stack)
    actions = [columns.action(part, not spaces.action.parts) for part in spaces.action.arrays]
    reward = torch.from_numpy(columns.numbers("rewards", ()).astype("float32"))
    return Steps(before, actions, after, reward, done, terminated)


def checked_actions(given: Any, rows: int, action: Action) -> list[Tensor]:
    """The arrays of that many actions, each in the task's own form."""
    columns = _Columns(dict(_leaves(given, "actions")), rows)
    try:
        return [columns.action(part, not action.parts) for part in action.arrays]
    except ValueError as error:
        raise RunError(f"The action does not fit the task: {error}.") from None


def read_demonstrations(source: str, spaces: Spaces) -> Steps:
    """The steps in a file, or in a Minari data set that has this id or this folder."""
    source = os.path.expanduser(source)
    try:
        if not (source.endswith(".npz") or Path(source).is_file()):
            return _steps(_Columns(_from_minari(source)), spaces)
        with open(source, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return _steps(_Columns(arrays), spaces)
    except (OSError, ValueError, BadZipFile) as error:
        raise RunError(f"demonstrations={source} cannot be used: {error}.") from error
