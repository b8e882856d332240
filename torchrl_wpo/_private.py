"""Every private member of another library that the package reads, writes or calls.

``tests/test_private.py`` tests each function here, and checks that no other module reaches such a
member. It also lists the private methods that our subclasses override.
"""

import argparse
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules.distributions.utils import has_analytic_entropy

# TorchRL's losses


def weighting(loss: Any, batch: TensorDictBase) -> tuple[Tensor | None, bool]:
    """Return any priority weights that the loss uses, and whether it meets those or a mask."""
    priority = loss._maybe_get_priority_weight(batch)
    has_mask = any(batch.get(key, None) is not None for key in loss._loss_mask_keys())
    return priority, has_mask or priority is not None


def reduce_loss(
    loss: Any, values: Tensor, batch: TensorDictBase, reduction: str | None, weights: Tensor | None
) -> Tensor:
    """Reduce ``values`` under the batch's masks and ``weights``, as TorchRL's losses do."""
    return loss._reduce_loss(values, batch, reduction=reduction, weights=weights)


def clear_weak_references(loss: Any, *tensordicts: TensorDictBase) -> None:
    """Clear those of ``tensordicts`` and of ``SACLoss``'s weights, which a graph cannot return."""
    names = ("actor_network_params", "qvalue_network_params")
    loss._clear_weakrefs(*tensordicts, *names, *(f"target_{name}" for name in names))


def detached_qvalue_params(loss: Any) -> TensorDictBase:
    """Return ``SACLoss``'s cached view of its critics' weights, with no gradient."""
    return loss._cached_detached_qvalue_params


def reset_target_entropy(loss: Any, target: str | float) -> None:
    """Make ``SACLoss`` work out its target entropy again, from ``target``."""
    del loss._target_entropy
    loss._target_entropy = target


def await_updater(loss: Any) -> None:
    """Note that the critics need no targets, until a target updater is made for the loss.

    TorchRL then gives no warning that an updater is missing.
    """
    loss._has_update_associated["qvalue_network"] = "not needed"


def awaits_updater(loss: Any) -> bool:
    return loss._has_update_associated["qvalue_network"] == "not needed"


def has_critic_loss(loss: Any) -> bool:
    """Return whether ``PPOLoss`` trains a critic."""
    return loss._has_critic


def enable_critic_loss(loss: Any) -> None:
    loss._has_critic = True


def scale_advantage(loss: Any, advantage: Tensor, batch: TensorDictBase, *, update: bool) -> Tensor:
    """Apply ``PPOLoss``'s ``advantage_norm``."""
    return loss._scale_advantage(advantage, batch, update=update)


def with_unchecked_entropy(loss: Any) -> Any:
    """Return a context in which ``PPOLoss`` does not ask the host whether an entropy is finite."""
    checked = loss._get_entropy

    def entropy(dist: Any, adv_shape: torch.Size) -> Any:
        parts = dist.dists.values() if hasattr(dist, "dists") else [dist]
        if all(map(has_analytic_entropy, parts)):
            return sum(x.entropy().reshape(*adv_shape, -1).sum(-1, keepdim=True) for x in parts)
        return checked(dist, adv_shape)

    return mock.patch.dict(vars(loss), _get_entropy=entropy)


# TorchRL's environments and collectors

STEP = "_step"
"""The method of an ``EnvBase`` that returns a step's ``"next"``, before anything is reset."""


def has_native_autoreset(env: Any) -> bool:
    return vars(env).get("_torchrl_native_autoreset", False)


def time_limit_of(wrapper: Any) -> int:
    """Return the steps of Gymnasium's ``TimeLimit``, which has no spec if its task has none."""
    return wrapper._max_episode_steps


def forget_collector(env: Any) -> None:
    """Drop the environment's weak reference to its collector, which cannot be pickled."""
    env._collector = None


def queues_to_workers(scheme: Any) -> list[Any]:
    """Return the queues through which a ``SharedMemWeightSyncScheme`` reaches its workers."""
    return [*scheme._weight_init_queues.values(), *scheme._instruction_queues.values()]


def awaits_a_worker(scheme: Any) -> bool:
    """Return whether a worker has yet to say that it has taken the scheme's latest weights."""
    return any(scheme._ack_queues[worker].empty() for worker in scheme._pending_acks)


def continue_from(collector: Any, state: TensorDictBase) -> None:
    """Start the next step at ``state``. ``reset`` would zero tensors that a simulator may hold."""
    collector._carrier.update(state)


@contextmanager
def after_each_step(env: Any, visit: Callable[[TensorDictBase], None]) -> Iterator[None]:
    """Within it, ``step_and_maybe_reset`` gives ``visit`` each step before it resets anything."""
    theirs = env._post_step_mdp_hooks

    def hook(step: TensorDictBase, state: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        if theirs is not None:
            step, state = theirs(step, state)
        visit(step)
        return step, state

    with mock.patch.object(env, "_post_step_mdp_hooks", hook):
        yield


@contextmanager
def without_resets(env: Any) -> Iterator[None]:
    """Within it, a reset leaves the environment alone, and shows what its latest step showed.

    The exception is a reset of all copies after a step that did not end them all.
    """
    step, reset = env._step, env._reset
    latest: list[TensorDictBase] = []

    def remember(state: TensorDictBase) -> TensorDictBase:
        latest[:] = [step(state).clone()]
        return latest[0].clone()  # TorchRL writes NaN into it, and it may be the simulator's memory

    def show(request: TensorDictBase | None, **options: Any) -> TensorDictBase:
        which = None if request is None else request.get("_reset", None)
        if which is not None and which.all() and not latest[0].get("done").all():
            return reset(request, **options)
        return latest[0].select(*env.observation_keys, strict=False)

    with mock.patch.multiple(env, _step=remember, _reset=show):
        yield


def with_wrapper(env: Any, wrap: Callable[[Any], Any]) -> Any:
    """Put a wrapper around the environment that a ``GymWrapper`` holds, and return it."""
    env._env = wrap(env._env)
    return env._env


def wrapped_by(env: Any) -> Any:
    """Return the other library's environment that a wrapper of TorchRL's holds."""
    return env._env


def playground_state(env: Any) -> Any:
    """Return the JAX state of a ``MujocoPlaygroundWrapper``'s copies. A reset first sets it."""
    return env._current_state


def set_playground_state(env: Any, state: Any) -> None:
    env._current_state = state


def jax_time_limit(env: Any) -> int | None:
    """Return the steps that Brax's ``EpisodeWrapper`` or a Playground task's config allows."""
    config = getattr(env._env, "_config", None)
    return getattr(env._env, "episode_length", None) or getattr(config, "episode_length", None)


def keep_compiled(env: Any) -> None:
    """Stop a ``BraxWrapper`` from clearing JAX's caches, and so compiling, every 20 steps."""
    if not env.requires_grad:
        env._cache_clear_frequency = False


def copies_of(env: Any) -> list[Any]:
    """Return the environments of a ``SerialEnv`` that has been started."""
    return env._envs


def forget_last_step(transform: Any) -> None:
    """Make a ``VecGymEnvTransform`` forget which copies its latest step ended."""
    transform._memo.clear()


# TorchRL's distributions


def choices_and_mask(distribution: Any) -> tuple[Tensor | None, Tensor | None]:
    """Return the actions that a ``MaskedCategorical``'s logits stand for, and which are allowed.

    The first is ``None`` unless it was given indices, and the second if it forbids nothing.
    """
    if not hasattr(distribution, "_sparse_mask"):
        return None, None
    given, padding = distribution._mask, distribution._padding_value
    if not distribution._sparse_mask:
        return None, given
    return given, None if padding is None else given != padding


# torch


def is_batched(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is inside ``vmap``."""
    return torch._C._functorch.is_batchedtensor(tensor)


def is_wrapped(tensor: Tensor) -> bool:
    """Return whether ``tensor`` was made inside ``torch.func.grad`` or ``torch.func.vjp``."""
    return torch._C._functorch.is_gradtrackingtensor(tensor)


def is_in_transform() -> bool:
    """Return whether a transform of ``torch.func`` is running, where plain autograd is refused."""
    return torch._C._are_functorch_transforms_active()


def holds(network: nn.Module, params: TensorDictBase) -> bool:
    """Return whether ``params`` is a ``TensorDictParams`` whose very tensors ``network`` holds.

    The public way, by ``getattr``, takes as long as binding them would.
    """
    if not (isinstance(params, nn.Module) and params._parameters):
        return False
    for path, tensor in (*params._parameters.items(), *params._buffers.items()):
        *parents, name = path.split(".")
        owner: Any = network
        for parent in parents:
            owner = owner._modules.get(parent)
            if owner is None or isinstance(owner, torch.jit.ScriptModule):
                return False
        if owner._parameters.get(name, owner._buffers.get(name)) is not tensor:
            return False
    return True


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@contextmanager
def without_gradient_hooks(weights: Sequence[Tensor]) -> Iterator[None]:
    """Within it, hooks on the gradients of ``weights`` do not run."""
    tables = [t for w in weights for t in (w._backward_hooks, w._post_accumulate_grad_hooks) if t]
    saved = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


def assert_in_graph(holds: Tensor, message: str) -> None:
    """Raise ``message`` unless ``holds``, by an operator that ``torch.export`` keeps."""
    torch._assert_async(holds, message)


def default_store() -> Any:
    """Return the store of keys that every rank of ``torch.distributed`` can read."""
    return torch.distributed.distributed_c10d._get_default_store()


class _TrueInThisThread:
    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def as_if_compiling() -> Iterator[None]:
    """Within it, ``torch.compiler.is_compiling()`` is true, so code skips checks of values.

    The flag belongs to the whole process, where other threads may be training.
    """
    with mock.patch.object(torch.compiler, "_is_compiling_flag", _TrueInThisThread()):
        yield


def compile_graph(graph: Any, inputs: list[Any]) -> Any:
    """Return Inductor's code for a graph of ATen operators. It checks nothing of its inputs."""
    from torch._inductor import standalone_compile

    patches = {"size_asserts": False}
    if all(x.device.type == "cpu" for x in inputs):
        # One C++ file takes half as long as one for each kernel, and has no use for a precompiled
        # header. The processor's flags say which vectors it has, with no trial builds.
        patches |= {"cpp_wrapper": True, "cpp_cache_precompile_headers": False}
        patches |= {"cpp.vec_isa_ok": True}
        patches |= {"pattern_matcher": False}  # it looks for attention and the like, slowly
    options = {"config_patches": patches}
    return standalone_compile(graph, inputs, dynamic_shapes="from_example_inputs", options=options)


def onednn_product(left: Any, right: Any, bias: Any = None) -> Any:
    """Return ``left @ right + bias``, by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right.t(), bias, "none", [], "")


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


# Hydra


@functools.cache  # or each command in a process would wrap it once more
def clean_config_headers(config_source: Any, clean: Callable[[str], str]) -> None:
    """Make Hydra's ``ConfigSource`` pass a file through ``clean`` before it reads the header."""
    read = config_source._get_header_dict
    config_source._get_header_dict = staticmethod(lambda config_text: read(clean(config_text)))


def mend_hydras_parser(main_module: Any) -> None:
    """From Python 3.14, argparse refuses a help text of Hydra's that is not yet a string."""
    get_args_parser = inspect.unwrap(main_module.get_args_parser)

    @functools.wraps(get_args_parser)
    def build() -> argparse.ArgumentParser:
        with mock.patch.object(argparse.ArgumentParser, "_check_help", create=True):
            parser = get_args_parser()
        for action in parser._actions:
            action.help = action.help and str(action.help)
        return parser

    main_module.get_args_parser = build


def next_seed(seed: int) -> int:
    """Return the seed that a batch of TorchRL's environments gives to the copy after ``seed``."""
    from torchrl._utils import seed_generator

    return seed_generator(seed)


def drop_shape_guards(program: Any) -> None:
    """Forget the relations between its inputs' sizes that ``torch.export`` noted."""
    program._guards_code = []
