"""From an environment's raw observations to what a network reads.

Training, evaluation and the export all go through this module.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.spaces import Mask, ObservationField, Spaces
from torchrl_wpo.geometry.shapes import where_rows
from torchrl_wpo.modules import Normalizer

T = TypeVar("T")
_FAR = 10  # standard deviations
_IMAGES_AT_ONCE = 64  # their moments are taken in float64, which is eight times their bytes


class _FieldReader(nn.Module):
    """One field's features. Its buffers follow from the spaces, so checkpoints hold none."""

    origin: Tensor | None
    unit: Tensor | None
    element: Tensor | None
    number: Tensor | None

    def __init__(self, field: ObservationField) -> None:
        super().__init__()
        self._ndim, self._dtype = len(field.shape), getattr(torch, field.dtype)
        self._stacked = field.stack > 1
        ranges = [range(a, a + n) for a, n in zip(field.start, field.classes, strict=True)]
        constants = {
            "origin": (field.origin, self._dtype),
            "unit": (field.unit, torch.float64),
            # For each position of the one-hots, the element that it tests and the value it seeks.
            "element": ([i for i, values in enumerate(ranges) for _ in values], torch.int64),
            "number": ([value for values in ranges for value in values], torch.int64),
        }
        for name, (values, dtype) in constants.items():
            constant = torch.tensor(values, dtype=dtype) if values else None
            self.register_buffer(name, constant, persistent=False)

    def forward(self, value: Tensor) -> Tensor:
        value = value.unsqueeze(-1).flatten(value.ndim - self._ndim).to(self._dtype)
        if self.element is not None and self.number is not None:
            value = value.index_select(-1, self.element).eq(self.number)
        if self.origin is not None:
            value = value - self.origin
        if self.unit is not None:
            value = value / self.unit
        return (value.flatten(-2) if self._stacked else value).float()


class _MaskReader(nn.Module):
    """The flag of each class of each choice, from the ``spans`` of a flat observation's columns."""

    columns: Tensor
    forbidding: Tensor

    def __init__(self, mask: Mask, spans: Sequence[slice]) -> None:
        super().__init__()
        columns = torch.cat([torch.arange(span.start, span.stop) for span in spans])
        self.register_buffer("columns", columns[list(mask.elements)], persistent=False)
        self.register_buffer("forbidding", torch.tensor(mask.forbidding).float(), persistent=False)

    def forward(self, flat: Tensor) -> Tensor:
        return flat.index_select(-1, self.columns) != self.forbidding


def _rounding_errors(field: ObservationField) -> list[float]:
    """The field's features, when its origin is given after a rounding to float32."""
    if not field.origin or field.dtype != "float64":
        return [0.0] * field.size
    origin = torch.tensor(field.origin, dtype=torch.float64)
    unit = torch.tensor(field.unit or 1, dtype=torch.float64)
    return ((origin.float() - origin) / unit).nan_to_num(0, 0, 0).tolist() * field.stack


def image_dtype(field: ObservationField) -> torch.dtype:
    return torch.uint8 if field.dtype in ("uint8", "bool") else torch.float32


def _channels_first(value: Tensor, field: ObservationField) -> Tensor:
    batch = value.shape[: value.ndim - len(field.stacked_shape)]
    value = value.movedim(-1, -3) if field.image == "last" else value
    return value.reshape(*batch, *field.image_shape).to(image_dtype(field))


class ObservationReader(nn.Module):
    """Joins an observation's arrays, other than images, into one float32 vector.

    Indices become one-hots.

    Args:
        spaces: the run's spaces.
        critic: read the critic's arrays, and not the actor's.

    Attributes:
        spaces: what it was built from.
        fields: the arrays that it reads, in the order that ``forward`` takes them.
        keys: their keys in a batch.
        image_fields: the images among them, by their keys.
        size: the length of the vector.
        discrete: whether every array is discrete.
        rounded_origin: the vector of the first observation after a rounding to float32, if that
            can change it.
    """

    rounded_origin: Tensor | None

    def __init__(self, spaces: Spaces, critic: bool = False) -> None:
        super().__init__()
        roles = (field.critic if critic else field.actor for field in spaces.fields)
        self.spaces, self._own = spaces, [index for index, read in enumerate(roles) if read]
        self.fields, self.keys = self.select(spaces.fields), self.select(spaces.keys)
        keyed = zip(self.keys, self.fields, strict=True)
        self.image_fields = {key: field for key, field in keyed if field.image}
        self._vectors = [index for index, field in enumerate(self.fields) if not field.image]
        self._columns: dict[ObservationField, slice] = {}
        self.size = 0
        for field in (self.fields[index] for index in self._vectors):
            self._columns[field] = slice(self.size, self.size + field.size)
            self.size += field.size
        self._mask: _MaskReader | None = None
        if spaces.mask is not None and not critic:
            spans = [self._columns[field] for field in spaces.mask_fields]
            self._mask = _MaskReader(spaces.mask, spans)
        self.discrete = all(field.discrete or field.source for field in self.fields)
        self.readers = nn.ModuleList(map(_FieldReader, self._columns))
        tables = {key: _FieldReader(x) for key, x in self.image_fields.items() if x.origin}
        self._tables = nn.ModuleDict(tables)
        rounded = torch.tensor([x for field in self._columns for x in _rounding_errors(field)])
        self.register_buffer("rounded_origin", rounded if rounded.any() else None, persistent=False)

    def select(self, values: Sequence[T]) -> list[T]:
        """Those of ``values``, which has one for each field of the spaces, that it reads."""
        return [values[index] for index in self._own]

    def forward(self, *observations: Tensor) -> Tensor:
        pairs = zip(self.readers, self._vectors, strict=True)
        parts = [read(observations[index]) for read, index in pairs]
        if not parts:
            return self.images(*observations)[0][..., 0, 0, :0].float()
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def images(self, *observations: Tensor) -> list[Tensor]:
        """Each image as ``[..., channels, height, width]``. Bytes stay bytes."""
        images = []
        for value, field, key in zip(observations, self.fields, self.keys, strict=True):
            if key in self._tables:
                value = self._tables[key](value).reshape(value.shape)
            if field.image:
                images.append(_channels_first(value, field))
        return images

    def replaced(self, flat: Tensor, field: ObservationField, value: Tensor) -> Tensor:
        """``flat``, changed in place to hold that raw value of the field, if it holds the field."""
        for read, (own, columns) in zip(self.readers, self._columns.items(), strict=True):
            if own.path == field.path:
                flat[..., columns] = read(value)
        return flat

    def by_name(self, flat: Tensor, *images: Tensor) -> dict[str, Tensor]:
        """The features of each array, under the user's name for it."""
        values = {field.name: flat[..., columns] for field, columns in self._columns.items()}
        return values | {
            x.name: image for x, image in zip(self.image_fields.values(), images, strict=True)
        }

    def mask(self, flat: Tensor) -> Tensor | None:
        """Which choices a flat observation allows, if the environment says."""
        return None if self._mask is None else self._mask(flat)

    def requirements(self, flat: Tensor) -> Iterator[tuple[Tensor, str]]:
        """Flags that must all hold for a policy to act, each with the message for when not."""
        for field, columns in self._columns.items():
            if ones := len(field.classes) * field.stack:  # in its one-hots
                message = f"The observation {field.name!r} holds an index outside its space."
                yield flat[..., columns].sum(-1) >= ones, message
        if (mask := self.mask(flat)) is not None:
            allowed = [part.any(-1) for part in mask.split(self.spaces.action.counts, -1)]
            message = "The action mask forbids every choice, and the episode has not ended."
            yield torch.stack(allowed), message

    def check(self, flat: Tensor) -> None:
        for holds, message in self.requirements(flat):
            if not holds.all():
                raise RunError(message)


def pushed(
    fields: Sequence[ObservationField],
    stacks: Sequence[Tensor] | None,
    arrays: Sequence[Tensor],
    starts: Tensor | None = None,
) -> list[Tensor]:
    """The stacks after one more observation. Every tensor has one row for each environment.

    Where there are no ``stacks`` yet, or an episode ``starts``, the observation fills the stack.
    TorchRL's ``CatFrames`` would need an environment around the user's, and ``predict`` has none.
    """
    result = []
    for index, (field, array) in enumerate(zip(fields, arrays, strict=True)):
        if field.stack == 1:
            result.append(array)
            continue
        stack = filled = array.unsqueeze(1).repeat_interleave(field.stack, 1)
        if stacks is not None:
            stack = torch.cat([stacks[index][:, 1:], filled[:, :1]], 1)
            if starts is not None:
                stack = where_rows(starts, filled, stack)
        result.append(stack)
    return result


class View(nn.Module):
    """Reads a vector and any images, and standardises them by their running moments.

    Args:
        observations: chooses the arrays, and flattens those that are not images.
        normalize: whether to standardise. Bytes of an image are scaled to ``[0, 1]`` in any case.
        key: the vector's key among a learner's rows.

    Attributes:
        keys: the keys of the vector and of each image, among those rows.
    """

    def __init__(
        self, observations: ObservationReader, normalize: bool, key: str = "observation"
    ) -> None:
        super().__init__()
        self.observations = observations
        self.keys = [key, *observations.image_fields]
        floor = observations.spaces.variance_floor
        self.normalizer: nn.Module = nn.Identity()
        if normalize and observations.size and not observations.discrete:
            self.normalizer = Normalizer(observations.size, epsilon=floor)
        self.image_normalizers = nn.ModuleList(
            Normalizer(x.size if x.per_element else x.image_shape[0], epsilon=floor)
            if normalize
            else nn.Identity()
            for x in observations.image_fields.values()
        )

    def read(self, arrays: Sequence[Tensor]) -> dict[str, Tensor]:
        """The vector and the images, not yet standardised, from every array of the spaces."""
        arrays = self.observations.select(arrays)
        values = [self.observations(*arrays), *self.observations.images(*arrays)]
        return dict(zip(self.keys, values, strict=True))

    def pick(self, rows: Mapping[str, Tensor]) -> list[Tensor]:
        return [rows[key] for key in self.keys]

    def by_name(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.observations.by_name(*self.pick(rows))

    def standardize(self, flat: Tensor, images: Sequence[Tensor] = ()) -> list[Tensor]:
        pairs = zip(self.image_normalizers, images, strict=True)
        return [self.normalizer(flat), *(_standard(normalizer, x) for normalizer, x in pairs)]

    def unrounded(self, flat: Tensor) -> Tensor:
        """``flat``, with the mean in place of each feature that float32 has thrown far off.

        A float64 feature may vary by far less than that rounding, which would then swamp it.
        """
        rounded, normalizer = self.observations.rounded_origin, self.normalizer
        if rounded is None or not isinstance(normalizer, Normalizer):
            return flat
        mean = normalizer.mean.float()
        is_far = (rounded != 0) & ((rounded - mean).abs() > _FAR * normalizer.scale)
        return torch.where(is_far & (flat == rounded), mean, flat)

    def standardized(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        flat, *images = self.pick(rows)
        return dict(zip(self.keys, self.standardize(flat, images), strict=True))

    def observe(self, rows: Mapping[str, Tensor]) -> None:
        """Add what :meth:`read` gave to the running moments."""
        flat, *images = self.pick(rows)
        if isinstance(self.normalizer, Normalizer):
            self.normalizer.update(flat)
        for normalizer, image in zip(self.image_normalizers, images, strict=True):
            if isinstance(normalizer, Normalizer):
                for part in image.reshape(-1, *image.shape[-3:]).split(_IMAGES_AT_ONCE):
                    pixels = _pixels(part).reshape(-1, len(normalizer.mean))
                    normalizer.update(pixels, outliers=not part.is_floating_point())


def _standard(normalizer: nn.Module, image: Tensor) -> Tensor:
    """The normaliser has moments for each of the image's channels, or for each element."""
    pixels = image.movedim(-3, -1)
    if not isinstance(normalizer, Normalizer):
        scores = _pixels(image)
    elif len(normalizer.mean) > pixels.shape[-1]:
        scores = normalizer(_pixels(image).flatten(-3))
    elif image.is_floating_point():
        scores = normalizer(pixels)
    else:  # looking a byte up takes far less time than standardising it
        table = normalizer(torch.arange(256, device=image.device).unsqueeze(-1) / 255)
        scores = table.gather(0, pixels.flatten(0, -2).long())
    return scores.reshape_as(pixels).movedim(-1, -3)


def _pixels(image: Tensor) -> Tensor:
    """``[..., height, width, channels]`` in float32."""
    return (image if image.is_floating_point() else image / 255).movedim(-3, -1)


def as_held(array: Tensor, field: ObservationField) -> Tensor:
    return array.to(getattr(torch, field.dtype), copy=True)  # an export keeps the cast of a copy


def requirements(
    array: Tensor, held: Tensor, field: ObservationField
) -> Iterator[tuple[Tensor, str]]:
    """Flags that must all hold of an array and its :func:`as_held`, each with its message."""
    given = held if held.is_floating_point() else array.to(torch.float64, copy=True)
    yield given.isfinite(), f"The observation {field.name!r} is not finite."
    if not held.is_floating_point():
        yield held.double() == given, str(field.changed())
