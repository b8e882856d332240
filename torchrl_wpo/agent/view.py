"""What one network sees of an observation."""

from collections.abc import Mapping, Sequence

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.modules import Normalizer

_IMAGES_AT_ONCE = 64  # their moments are taken in float64, which is eight times their bytes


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
            Normalizer(field.image_shape[0], epsilon=floor) if normalize else nn.Identity()
            for field in observations.image_fields.values()
        )

    def read(self, batch: TensorDictBase) -> dict[str, Tensor]:
        """The vector and the images of a collected batch, not yet standardised."""
        arrays = self.observations.arrays(batch)
        values = [self.observations(*arrays), *self.observations.images(*arrays)]
        return dict(zip(self.keys, values, strict=True))

    def pick(self, rows: Mapping[str, Tensor]) -> list[Tensor]:
        return [rows[key] for key in self.keys]

    def standardize(self, flat: Tensor, images: Sequence[Tensor] = ()) -> list[Tensor]:
        pairs = zip(self.image_normalizers, images, strict=True)
        standard = [normalize(_pixels(image)).movedim(-1, -3) for normalize, image in pairs]
        return [self.normalizer(flat), *standard]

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
                    normalizer.update(_pixels(part))


def _pixels(image: Tensor) -> Tensor:
    """``[..., height, width, channels]`` in float32."""
    return (image if image.is_floating_point() else image / 255).movedim(-3, -1)
