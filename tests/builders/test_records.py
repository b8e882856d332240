"""An algorithm, a family and a network each join through a record, a YAML file and a row."""

import pytest
import torch
from commands import CLOCK, TINY, TINY_ON_POLICY, refusal, reopened, resume, run, run_evaluate
from pipelines import Logistic
from torchrl.objectives import A2CLoss

from torchrl_wpo.builders.algorithms import ALGORITHMS
from torchrl_wpo.builders.algorithms.on_policy import OnPolicy, make_critic
from torchrl_wpo.builders.algorithms.record import Algorithm
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.builders.families.record import Family, Parts
from torchrl_wpo.builders.networks import NETWORKS
from torchrl_wpo.builders.networks.record import Network
from torchrl_wpo.cli.command import CONF
from torchrl_wpo.config.schema import Count, Policy, Positive
from torchrl_wpo.modules.heads import SharedScaleHead
from torchrl_wpo.modules.networks import Mlp
from torchrl_wpo.trainers.learners.on_policy import OnPolicyLearner
from torchrl_wpo.trainers.steppers.update import UpdateStepper


class A2c(OnPolicy):
    actor_hidden: list[Count]
    max_grad_norm: Positive


def make_a2c(cfg, agent, device):
    algo, critic = cfg.algo, make_critic(cfg, agent, device)
    loss = A2CLoss(agent.actor(), critic, entropy_bonus=False)
    update = UpdateStepper(loss, lr=algo.lr, max_grad_norm=algo.max_grad_norm)
    return OnPolicyLearner(agent, update, critic, gamma=algo.gamma, gae_lambda=algo.gae_lambda)


class LogisticKeys(Policy):
    log_width: float


def make_logistic(cfg, actions, off_policy):
    return Parts(SharedScaleHead(actions.size, cfg.log_width), ["centre", "width"], Logistic)


def make_silu(cfg, layers):
    return Mlp(layers.sizes, torch.nn.SiLU, layers.normalization)


FILES = {
    "algo/a2c": "# @package _global_\ndefaults: [_on_policy, _self_]\n"
    "algo: {name: a2c, actor_hidden: [8], max_grad_norm: 0.5}",
    "policy/logistic": "{name: logistic, log_width: -3}",
    "network/silu": "name: silu",
}


@pytest.fixture
def added(tmp_path, monkeypatch):
    """The arguments that put the new YAML files in Hydra's reach."""
    monkeypatch.setitem(ALGORITHMS, "a2c", Algorithm(A2c, make_a2c))
    monkeypatch.setitem(FAMILIES, "logistic", Family(make_logistic, LogisticKeys))
    monkeypatch.setitem(NETWORKS, "silu", Network(make_silu))
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.yaml").write_text(text)
    return ["--config-dir", tmp_path]


@pytest.mark.parametrize("base", [["algo=a2c", *TINY_ON_POLICY], TINY])
def test_new_records_train_resume_and_evaluate(base, added, tmp_path, capsys):
    folder = tmp_path / "run"
    run(folder, *added, *base, CLOCK, "policy=logistic", "network=silu")
    assert resume(folder, "total_frames=400", *added)["frames"] == 400
    body, head = reopened(folder).agent.network
    assert isinstance(body.hidden[1], torch.nn.SiLU)
    assert 0 < (head.log_scale + 3).abs().max() < 0.1
    run_evaluate(folder, "trust=true")
    assert "return 5.00" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("algo=a2c algo.max_grad_norm=-1", "algo.max_grad_norm=-1"),
        ("policy=logistic policy.log_width=wide", "policy.log_width='wide'"),
        ("algo=sac policy=logistic", "needs a Gaussian"),
        ("algo=a2c policy=logistic env.name=CartPole-v1", "policy=auto"),
        ("algo.name=a3c", "a2c"),
    ],
)
def test_a_new_record_is_checked_like_the_others(overrides, named, added, tmp_path):
    assert named in refusal(run, tmp_path / "run", *added, *overrides.split())


@pytest.mark.parametrize(
    ("group", "table"), [("algo", ALGORITHMS), ("policy", FAMILIES), ("network", NETWORKS)]
)
def test_each_row_has_a_yaml_file(group, table):
    assert {path.stem for path in (CONF / group).glob("[a-z]*.yaml")} == set(table)
