"""Other libraries' private members: one module reaches them, and a rename there fails here."""

import ast
import sys
from functools import partial
from pathlib import Path

import counting
import gymnasium as gym
import pytest
import torch
from hydra.plugins.config_source import ConfigSource
from pipelines import family_actor, mlp_critic, transitions
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector, MultiAsyncCollector
from torchrl.envs import EnvBase, GymEnv, PendulumEnv, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import MaskedCategorical, PercentileValueNorm, ValueOperator
from torchrl.objectives import PPOLoss, SACLoss, SoftUpdate
from torchrl.weight_update import SharedMemWeightSyncScheme

import torchrl_wpo
from torchrl_wpo import _private

OVERRIDDEN = {
    "_alpha": SACLoss,
    "_alpha_loss": SACLoss,
    "_set_in_keys": SACLoss,
    "_AcceptedKeys": PPOLoss,
    "_step": EnvBase,
    "_reset": EnvBase,
    "_set_seed": EnvBase,
    "_publish_path": Checkpoint,
    "_queue_len": MultiAsyncCollector,
    "_wait_for_unacknowledged_workers": SharedMemWeightSyncScheme,
}


@pytest.fixture
def sac():
    return SACLoss(family_actor("tanh"), mlp_critic(), delay_qvalue=False)


def ppo(**options):
    return PPOLoss(family_actor("tanh"), ValueOperator(nn.Linear(3, 1)), **options)


def test_with_unchecked_entropy():
    loss, normal = ppo(), torch.distributions.Normal(torch.zeros(2), torch.tensor([1.0, torch.inf]))
    with _private.with_unchecked_entropy(loss):
        assert loss._get_entropy(normal, normal.batch_shape)[1].isinf()
    assert "_get_entropy" not in vars(loss)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_other_module_reaches_a_private_member():
    """A private name counts as the package's own if the package defines or assigns it."""
    own, used = {"_replace"}, {}  # a named tuple's is public
    for path in Path(torchrl_wpo.__file__).parent.rglob("*.py"):
        if path.name == "_private.py":
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                own.add(node.attr)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                own.add(node.target.id)
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                used[node.attr] = path.name
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("torchrl_wpo"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                used.update({name: path.name for name in names if is_private(name)})
    assert {name: file for name, file in used.items() if name not in own} == {}


def test_every_function_has_a_test():
    functions = [
        name
        for name, value in vars(_private).items()
        if getattr(value, "__module__", None) == _private.__name__ and not name.startswith("_")
    ]
    source = Path(__file__).read_text()
    assert [name for name in functions if f"_private.{name}(" not in source] == []


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_what_our_subclasses_override_still_exists(name):
    assert hasattr(OVERRIDDEN[name], name)


def test_masks_weights_and_reductions(sac):
    batch = TensorDict(priority_weight=torch.tensor([1.0, 3, 9]), batch_size=[3])
    batch["collector", "mask"] = torch.tensor([True, True, False])
    weights, is_weighted = _private.weighting(sac, batch)
    assert is_weighted
    assert _private.weighting(sac, batch.exclude("priority_weight")) == (None, True)
    assert _private.weighting(sac, batch.empty()) == (None, False)
    assert _private.reduce_loss(sac, torch.tensor([4.0, 8, 100]), batch, None, weights) == 7


def test_clear_weak_references(sac, monkeypatch):
    batch, cleared = transitions(2), []
    monkeypatch.setattr("torchrl.objectives.common.is_compiling", lambda: True)
    monkeypatch.setattr(TensorDict, "clear_refs_for_compile_", lambda self: cleared.append(self))
    _private.clear_weak_references(sac, batch)
    assert cleared[0] is batch


def test_detached_qvalue_params(sac):
    pairs = zip(
        _private.detached_qvalue_params(sac).values(True, True),
        sac.qvalue_network_params.values(True, True),
        strict=True,
    )
    assert all(view.is_set_to(weight) and not view.requires_grad for view, weight in pairs)


def test_reset_target_entropy(sac):
    for target, expected in [(5.0, 5), ("auto", -2)]:
        _private.reset_target_entropy(sac, target)
        assert sac.target_entropy == expected


def test_the_critics_switch():
    loss = ppo(critic_coeff=0.0)
    assert not _private.has_critic_loss(loss)
    _private.enable_critic_loss(loss)
    assert _private.has_critic_loss(loss)


def test_scale_advantage():
    norm, batch = (
        PercentileValueNorm(),
        TensorDict(value_target=1e4 * torch.randn(64, 1), batch_size=[64]),
    )
    scaled = _private.scale_advantage(
        ppo(advantage_norm=norm), torch.ones(64, 1), batch, update=True
    )
    assert scaled[0] == 1 / norm.scale() < 1


def test_choices_and_mask():
    logits, indices = torch.zeros(4), torch.tensor([3, 1, -1])
    listed = MaskedCategorical(logits, indices=indices, padding_value=-1)
    choices, mask = _private.choices_and_mask(listed)
    assert choices is indices
    assert mask.tolist() == [True, True, False]
    mask = logits == 0
    assert _private.choices_and_mask(MaskedCategorical(logits, mask=mask)) == (None, mask)


def test_tensors_inside_torch_func():
    seen = []

    def look(x):
        seen.append((_private.is_batched(x), _private.is_wrapped(x)))
        return x.sum()

    for function in (look, torch.vmap(look), torch.func.grad(look)):
        function(torch.ones(2))
    assert seen == [(False, False), (True, False), (False, True)]


def test_holds():
    network = nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1)))
    params = TensorDict.from_module(network, as_module=True)
    assert _private.holds(network, params)
    network[1][0].bias = nn.Parameter(torch.zeros(1))
    assert not _private.holds(network, params)
    assert not _private.holds(network[:1], params)


@pytest.mark.parametrize("method", ["register_forward_hook", "register_forward_pre_hook"])
def test_has_forward_hooks(method):
    layer = nn.Identity()
    assert not _private.has_forward_hooks(layer)
    getattr(layer, method)(print)
    assert _private.has_forward_hooks(layer)


def test_without_gradient_hooks():
    weight, seen = nn.Parameter(torch.ones(())), []
    weight.register_hook(seen.append)
    weight.register_post_accumulate_grad_hook(seen.append)
    with _private.without_gradient_hooks([weight]):
        (2 * weight).backward()
    assert not seen
    (2 * weight).backward()
    assert len(seen) == 2


def test_cpu_has_bfloat16():
    assert isinstance(_private.cpu_has_bfloat16(), bool)


def test_clean_config_headers():
    class Source(ConfigSource):
        pass

    _private.clean_config_headers(Source, lambda text: text.removeprefix("junk"))
    assert Source._get_header_dict("junk# @package here")["package"] == "here"


def test_next_seed():
    assert _private.next_seed(7) == PendulumEnv().set_seed(7) != 7


def test_drop_shape_guards():
    class Sum(nn.Module):
        def forward(self, x, y):
            return x + y

    shapes = [{0: torch.export.Dim.DYNAMIC}] * 2
    program = torch.export.export(Sum(), (torch.ones(2), torch.ones(2)), dynamic_shapes=shapes)
    assert program._guards_code
    _private.drop_shape_guards(program)
    assert not program._guards_code


def test_default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert _private.default_store().add("count", 2) == 2
    finally:
        torch.distributed.destroy_process_group()


def test_mend_hydras_parser():
    _private.mend_hydras_parser(sys.modules["hydra.main"])
    assert "shell completion" in sys.modules["hydra.main"].get_args_parser().format_help()


def test_as_if_compiling():
    with _private.as_if_compiling():
        assert torch.compiler.is_compiling()
    assert not torch.compiler.is_compiling()


def test_onednn_product():
    left, right, bias = torch.randn(2, 3), torch.randn(3, 4), torch.randn(4)
    torch.testing.assert_close(_private.onednn_product(left, right, bias), left @ right + bias)


def test_compile_graph():
    left, right = torch.randn(2, 3, 3)
    graph = make_fx(lambda x, y: [x @ y])(left, right)
    torch.testing.assert_close(
        _private.compile_graph(graph, [left, right])(right, left)[0], right @ left
    )


def test_after_each_step():
    env, counts = TransformedEnv(PendulumEnv(), StepCounter(max_steps=1)), []
    with _private.after_each_step(env, lambda step: counts.append(step["next", "step_count"] + 0)):
        _, state = env.step_and_maybe_reset(env.rand_action(env.reset()))
    assert state["step_count"] == 0
    env.step_and_maybe_reset(env.rand_action(state))
    assert counts == [1]


def test_has_native_autoreset():
    env = PendulumEnv()
    assert not _private.has_native_autoreset(env)
    env._torchrl_native_autoreset = True
    assert _private.has_native_autoreset(TransformedEnv(env))  # TorchRL itself passes it on


def test_a_collector_continues_from_a_state_and_is_forgotten():
    collector = Collector(env := PendulumEnv(), frames_per_batch=1)
    _private.continue_from(collector, env.reset().set("th", torch.tensor(0.5)))
    assert collector.rollout()["th"] == 0.5
    assert env.collector is collector
    _private.forget_collector(env)
    assert env.collector is None


def test_a_wrapped_simulator_is_left_alone_and_its_last_step_forgotten():
    env = counting.wrapped_vector(gym.vector.AutoresetMode.SAME_STEP, together=False)
    state, counter = env.reset(), env.unwrapped.envs[1].counter
    with _private.without_resets(env.base_env):
        env.step(env.rand_action(state))
        assert env.base_env.reset()["observation"][1, 2] == counter.seen[0, 2] == 1
    _private.forget_last_step(env.transform)
    assert not env.reset()["observation"][:, 2].any()


def test_with_wrapper():
    env = GymEnv("Pendulum-v1")
    _private.with_wrapper(env, partial(gym.wrappers.TimeLimit, max_episode_steps=2))
    assert len(env.rollout(5)) == 2


def test_wrapped_by_and_the_name_of_the_inner_step():
    env = GymEnv("Pendulum-v1")
    assert _private.wrapped_by(env).spec.id == "Pendulum-v1"
    assert "reward" in getattr(env, _private.STEP)(env.rand_action(env.reset()))


def test_copies_of():
    env = SerialEnv(2, PendulumEnv)
    env.reset()
    assert list(map(type, _private.copies_of(env))) == [PendulumEnv] * 2


def test_the_state_the_limit_and_the_cache_of_jax_wrappers():
    jax_envs = pytest.importorskip("jax_envs", exc_type=ImportError)
    env = jax_envs.playground()
    assert _private.playground_state(env) is None
    env.reset()
    start = _private.playground_state(env)
    first = env.rand_step()["next", "reward"]
    _private.set_playground_state(env, start)
    assert torch.equal(env.rand_step()["next", "reward"], first)
    assert _private.jax_time_limit(env) == jax_envs.LIMIT

    env = jax_envs.brax()
    env.clear_cache = lambda: pytest.fail("It would compile again.")
    _private.keep_compiled(env)
    env.rollout(21, break_when_any_done=False)


def test_time_limit_of():
    assert _private.time_limit_of(gym.wrappers.TimeLimit(counting.Single(False), 7)) == 7


def test_a_weight_schemes_queues_and_the_answers_that_it_awaits(quick_workers):
    scheme = SharedMemWeightSyncScheme(sync=False, atomic=True)
    policy = TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])
    options = {"frames_per_batch": 1, "weight_sync_schemes": {"policy": scheme}}
    collector = MultiAsyncCollector([partial(GymEnv, "Pendulum-v1")], policy, **options)
    assert len(_private.queues_to_workers(scheme)) == 2
    assert not _private.awaits_a_worker(scheme)
    collector.procs[0].kill()
    collector.procs[0].join()
    collector.update_policy_weights_()
    assert _private.awaits_a_worker(scheme)
    collector.shutdown()


def test_assert_in_graph():
    _private.assert_in_graph(torch.tensor(True), "It holds.")
    with pytest.raises(RuntimeError, match="It fails"):
        _private.assert_in_graph(torch.tensor(False), "It fails.")


def test_is_in_transform():
    def double(x):
        return 2 * x if _private.is_in_transform() else 1 * x

    assert (double(torch.ones(())), torch.func.grad(double)(torch.ones(()))) == (1, 2)


@pytest.mark.filterwarnings("error:No target network updater")
def test_awaiting_an_updater():
    loss = SACLoss(family_actor("tanh"), mlp_critic())
    _private.await_updater(loss)
    loss(transitions(2))
    assert _private.awaits_updater(loss)
    SoftUpdate(loss, tau=0.1)
    assert not _private.awaits_updater(loss)
