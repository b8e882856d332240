"""Layers and distributions of the kinds that users write, for the zoo of actors."""

import torch
from torch import distributions as D
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchrl.modules import ProbabilisticActor, TanhNormal


class Call(nn.Module):
    """``function(*parts, x)``, as a layer that owns ``parts``."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(*self.parts, x)


def on_rows(layer, *shape):
    """``layer``, given each row of features as a tensor of ``shape``."""
    return Call(lambda f, x: f(x.reshape(-1, *shape)).reshape(*x.shape[:-1], -1), layer)


def checkpointed(layer, reentrant):
    return Call(lambda f, x: checkpoint(f, x, use_reentrant=reentrant), layer)


def hooked(layer, method, hook):
    getattr(layer, method)(hook)
    return layer


def tied(width):
    first, second = nn.Linear(width, width), nn.Linear(width, width)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


class Aliased(nn.Linear):
    """Reads its weight through a plain list."""

    def __init__(self, width):
        super().__init__(width, width)
        self.alias = [self.weight]

    def forward(self, x):
        return F.linear(x, self.alias[0], self.bias)


class Remembering(nn.Linear):
    """Keeps its last output, as code that logs activations does."""

    def forward(self, x):
        self.last = super().forward(x).detach()
        return super().forward(x)


class CustomNoisy(nn.Linear):
    """Adds stored noise in training mode, and none in evaluation mode."""

    def __init__(self, width):
        super().__init__(width, width)
        self.sigma = nn.Parameter(torch.ones(width))
        self.register_buffer("epsilon", torch.randn(width))

    def forward(self, x):
        return super().forward(x) + self.training * self.sigma * self.epsilon


class CustomDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


class CustomNormalizer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, x):
        if not self.training:
            return x - self.mean
        self.mean = self.mean.lerp(x.detach().mean(0), 0.5)
        return x - x.mean(0)


class Rotation(nn.Module):
    """Has complex weights, as state-space layers do."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, dtype=torch.complex128))

    def forward(self, x):
        return (self.weight * x).exp().imag.to(x.dtype)


class OnceCubed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x + x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * (1 + 3 * ctx.saved_tensors[0] ** 2)


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        slope = ctx.saved_tensors[0].detach().cos().numpy()
        return torch.from_numpy(grad.detach().numpy() * slope)


class Softened(D.Categorical):
    """Mixes in a uniform choice. Its log_prob does not broadcast over samples."""

    def mixed(self):
        return 0.5 * self.probs + 0.5 / self.probs.shape[-1]

    def sample(self, sample_shape=()):
        return D.Categorical(self.mixed()).sample(sample_shape)

    def log_prob(self, value):
        return self.mixed().gather(-1, value.unsqueeze(-1)).squeeze(-1).log()

    def entropy(self):
        return D.Categorical(self.mixed()).entropy()


class FromOne(D.Categorical):
    """Numbers its actions from 1."""

    def sample(self, sample_shape=()):
        return super().sample(sample_shape) + 1

    def log_prob(self, value):
        return super().log_prob(value - 1)


class Renamed(TanhNormal):
    """Overrides nothing that the step depends on."""

    @property
    def mode(self):
        return self.deterministic_sample


class Wider(TanhNormal):
    """Acts with twice the scale that it is given."""

    def twin(self):
        return TanhNormal(self.loc, 2 * self.scale)

    def sample(self, sample_shape=()):
        return self.twin().sample(sample_shape)

    def log_prob(self, value):
        return self.twin().log_prob(value)


class CustomTanh(D.Transform):
    domain, codomain = D.constraints.real, D.constraints.interval(-1, 1)
    bijective, sign = True, 1

    def _call(self, x):
        return x.tanh()

    def _inverse(self, y):
        return y.atanh()

    def log_abs_det_jacobian(self, x, y):
        return -2 * x.cosh().log()


class CustomSquashed(D.TransformedDistribution):
    """The squashed Gaussian that many SAC codebases define for themselves."""

    def __init__(self, loc, scale):
        super().__init__(D.Independent(D.Normal(loc, scale), 1), [CustomTanh(cache_size=1)])


def flipped(loc, scale):
    steps = [D.TanhTransform(), D.AffineTransform(0.0, torch.tensor([1.0, -2.0]))]
    return D.TransformedDistribution(D.Independent(D.Normal(loc, scale), 1), steps)


class FirstDimension(D.Distribution):
    """Takes the batch for the first dimension, and ignores the shape of a sample."""

    arg_constraints = {}  # noqa: RUF012

    def __init__(self, loc, scale):
        self.base_dist = D.Normal(loc, scale)
        super().__init__(loc.shape[:1], loc.shape[1:])

    def sample(self, sample_shape=()):
        return self.base_dist.sample()

    def log_prob(self, value):
        return self.base_dist.log_prob(value).sum(dim=1)


class CustomGetDist(ProbabilisticActor):
    def get_dist(self, tensordict):
        dist = super().get_dist(tensordict)
        return TanhNormal(dist.loc, dist.scale / 2)


def joint(kind):
    """``kind``, with its last dimension as one action."""
    return lambda **params: D.Independent(kind(**params), 1)
