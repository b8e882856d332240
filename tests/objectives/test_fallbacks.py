"""A slower method takes over only where a layer lacks a rule, and says so once."""

import warnings

import pytest
import torch
import zoo
from pipelines import family_actor, total, transitions
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MLP
from zoo_parts import Call

from torchrl_wpo import NPGLoss, WPOLoss


def warnings_of(loss, batch):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            total(loss(batch)).backward()
    return [str(warning.message) for warning in caught if "falls back" in str(warning.message)]


def critic_with(layer):
    front = TensorDictModule(MLP(5, 4, num_cells=[]), ["observation", "action"], ["hidden"])
    value = nn.Sequential(layer, nn.Linear(4, 1))
    return TensorDictSequential(front, TensorDictModule(value, ["hidden"], ["state_action_value"]))


@pytest.mark.parametrize(
    ("name", "methods"),
    [
        ("perceptron", []),
        ("numpy_hook", ["plain autograd"]),
        ("embedding_bag", ["central differences"]),
        ("once_differentiable", ["central differences"]),
    ],
)
def test_a_fallback_for_the_actor_is_named_once(name, methods):
    case = zoo.build(name)
    told = warnings_of(NPGLoss(case.actor), case.rollout())
    assert len(told) == len(methods)
    assert all(method in message for method, message in zip(methods, told, strict=True))


def test_a_fallback_for_the_critics_is_named_once():
    critic = critic_with(Call(lambda x: x if x.sum() > -1e9 else -x))
    (told,) = warnings_of(
        WPOLoss(family_actor("tanh"), critic, num_qvalue_nets=3, delay_qvalue=False), transitions(4)
    )
    assert "a loop" in told
    assert "control flow" in told


def faulty_second_derivative(error):
    class Inner(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            raise error("a slip of the pen")

    class Outer(Inner):
        @staticmethod
        def backward(ctx, grad):
            return Inner.apply(grad)

    return Call(Outer.apply)


@pytest.mark.parametrize("error", [NameError, RuntimeError, ValueError])
def test_a_bug_in_a_second_derivative_is_raised(error):
    case = zoo.layer(faulty_second_derivative(error))
    with pytest.raises(error, match="a slip of the pen"):
        NPGLoss(case.actor)(case.rollout(torch.float32))


@pytest.mark.parametrize("error", [NameError, RuntimeError, KeyError])
def test_an_error_that_a_critic_raises_only_once_is_not_swallowed(error):
    errors = [error("a slip of the pen")]

    def layer(x):
        if errors:
            raise errors.pop()
        return x

    loss = WPOLoss(family_actor("tanh"), critic_with(Call(layer)), delay_qvalue=False)
    with pytest.raises(error, match="a slip of the pen"):
        loss(transitions(4))
