"""The fast update against SB3's SAC, and compiled against eager."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch.testing import assert_close

from sb3_ext import MBSAC
from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.hmbsac import mbsac
from sb3_ext.offpolicy import compiler, update
from sb3_ext.offpolicy.compiler import UpdateRunner
from tests.algorithms import tiny
from tests.support import SignalAt, ToyEnv, differences, python, snapshot


def stacked(networks, part):
    """SB3's layers, as weights or gradients in our layout."""
    layers = zip(*([m for m in network if isinstance(m, th.nn.Linear)] for network in networks), strict=True)
    *body, head, bias = [
        t
        for same in layers
        for t in (th.stack([part(m.weight).T for m in same]), th.stack([part(m.bias)[None] for m in same]))
    ]
    return [*body, head.mT, bias]


def actor_layout(actor, part):
    *body, mean_weight, mean_bias, std_weight, std_bias = stacked([[*actor.latent_pi, actor.mu, actor.log_std]], part)
    return [*body, th.cat([mean_weight.mT, std_weight], 1), th.cat([mean_bias, std_bias], -1)]


def test_losses_gradients_and_step_equal_sb3s(monkeypatch):
    shared = dict(learning_rate=1e-2, tau=0.1, gamma=0.9, ent_coef="auto_0.5", buffer_size=1, device="cpu")
    stock = SAC("MlpPolicy", ToyEnv(), policy_kwargs=dict(net_arch=[16, 12]), **shared)
    # SB3 adds this to the slope of tanh, and ours is exact.
    stock.actor.action_dist.epsilon = 0.0
    ours = MBSAC(
        "MlpPolicy", ToyEnv(), policy_kwargs=dict(net_arch=[16, 12], layer_norm=False, activation_fn="relu"), **shared
    )
    ours.set_logger(Logger(None, []))
    structure, learner = ours._learner()
    for parameter in stock.critic_target.parameters():
        parameter.data += 0.1 * th.randn_like(parameter)

    def stock_weights():
        critics = [stacked(critic.q_networks, th.detach) for critic in (stock.critic, stock.critic_target)]
        return [*actor_layout(stock.actor, th.detach), *critics[0], *critics[1], stock.log_ent_coef.detach()[0]]

    our_weights = [*learner.actor.weights, *learner.critic.weights, *learner.critic_target, *learner.log_ent_coef.weights]
    th._foreach_copy_(our_weights, stock_weights())
    obs, next_obs, action, reward, noise = th.randn(32, 3), th.randn(32, 3), th.rand(32, 2), th.randn(32), th.randn(2, 32, 2)
    done = (th.rand(32) < 0.3).float()

    draws, gradients = [noise[0], noise[1]], {}
    monkeypatch.setattr(th.distributions.Normal, "rsample", lambda self: self.loc + self.scale * draws.pop())
    stock.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(obs, action, next_obs, done[:, None], reward[:, None])
    stock.critic.optimizer.register_step_pre_hook(
        lambda *_: gradients.update(critic=stacked(stock.critic.q_networks, lambda p: p.grad))
    )
    stock.set_logger(Logger(None, []))
    stock.train(1, 32)
    batch = [update.Rollout.of(obs, action, reward, next_obs, done)]
    setting, agent = update.Setting(*th.tensor([1e-2, 1e-2, 0.9, 1, 1])), update.GaussianAgent(ours.actor.function)
    our_losses = update.sac_update(structure, learner, setting, agent, batch, noise, True)

    stock_losses = [stock.logger.name_to_value[f"train/{name}_loss"] for name in ("critic", "actor", "ent_coef")]
    assert our_losses.tolist() == pytest.approx(stock_losses, rel=1e-4)
    # After one step, Adam's first moment is a tenth of the gradient.
    assert_close([10 * moment for moment in learner.critic.exp_avg], gradients["critic"])
    assert_close([10 * moment for moment in learner.actor.exp_avg], actor_layout(stock.actor, lambda p: p.grad))
    assert_close(our_weights, stock_weights(), atol=1e-4, rtol=1e-4)


def test_compiled_equals_eager_and_resumes_exactly():
    eager, compiled = (tiny("hmbsac", torch_compile=flag).learn(30) for flag in (False, True))
    assert compiled.logger.name_to_value["train/compiled"] == 1
    assert_close(snapshot(compiled), snapshot(eager), atol=2e-4, rtol=1e-3)
    with pytest.raises(SystemExit):
        tiny("hmbsac", torch_compile=True).learn(30, [SignalAt(21), ResumableCallback(0, "run")])
    assert differences(compiled, resume("run", "Pendulum-v1")) == []


@pytest.mark.parametrize(("threshold", "compiled"), [(78, 1), (90, 0)])
def test_auto_compiles_only_a_run_long_enough(threshold, compiled, monkeypatch, capsys):
    monkeypatch.setattr(mbsac, "MIN_UPDATES_TO_COMPILE", threshold)
    monkeypatch.setattr(compiler, "_compiled_update", lambda function, on_cpu: function)
    assert tiny("mbsac", verbose=1).learn(40).logger.name_to_value["train/compiled"] == compiled
    assert ("compiling the update" if compiled else "running eagerly") in capsys.readouterr().out


def test_without_a_compiler_auto_runs_eagerly_and_true_says_why(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    script = """
from sb3_ext.hmbsac import mbsac
from tests.algorithms import tiny
from tests.support import differences
mbsac.MIN_UPDATES_TO_COMPILE = 0
print(differences(tiny("mbsac").learn(20), tiny("mbsac", torch_compile=False).learn(20)))
tiny("mbsac", torch_compile=True).learn(20)
"""
    result = python("-c", script, check=False)
    assert result.stdout.strip() == "[]"
    assert result.stderr.count("so it runs eagerly") == 1
    assert "RuntimeError: torch_compile=True, but compiling failed" in result.stderr


def test_policy_delay():
    model = tiny("mbsac", policy_delay=3).learn(42)
    steps = [next(iter(optimizer.state.values()))["step"] for optimizer in (model.critic_optimizer, model.actor_optimizer)]
    assert steps == [model._n_updates, model._n_updates // 3] == [30, 10]


def test_real_ratio_1_trains_no_model_and_no_explorer():
    model = tiny("hmbsac", ToyEnv(), real_ratio=1)
    changed = differences(snapshot(model), model.learn(50))
    assert any("'actor." in name for name in changed) and not [name for name in changed if "members" in name or "eta." in name]


def test_a_fixed_entropy_coefficient_stays_and_can_be_set_at_load():
    tiny("mbsac").learn(30).save("model")
    model = MBSAC.load("model", gym.make("Pendulum-v1"), ent_coef=0.05).learn(40)
    assert model.policy.log_ent_coef.exp().item() == pytest.approx(0.05)


def test_auto_goes_on_eagerly_where_pytorch_refuses_to_compile(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("not supported on this Python")

    monkeypatch.setattr(th, "compile", refuse)
    with pytest.warns(UserWarning, match="runs eagerly: not supported"):
        assert UpdateRunner(True, False, th.device("cpu"))(lambda x: x + 1, 1) == 2


@pytest.mark.parametrize(("capability", "bits"), [("AVX2", 256), ("AVX512", 512)])
def test_compiled_code_is_cached_apart_for_each_kind_of_cpu(capability, bits, monkeypatch):
    seen = {}
    monkeypatch.setattr(th.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(th, "compile", lambda function, options, **_: seen.update(options) or function)
    UpdateRunner(True, True, th.device("cpu"))(lambda: None)
    assert seen["cpp.simdlen"] == bits


def test_auto_does_not_compile_in_the_threads_of_a_search():
    model = tiny("mbsac").learn(1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model._choose_runner, 1e9).result()
    assert not model._runner.compiled
    model._choose_runner(1e9)
    assert model._runner.compiled


@pytest.mark.parametrize(("is_fast", "compiled", "expected"), [(True, True, True), (True, False, False), (False, True, False)])
def test_bfloat16_is_for_compiled_code_on_a_cpu_that_has_it_and_a_resume_keeps_the_choice(
    is_fast, compiled, expected, monkeypatch
):
    monkeypatch.setattr(th.cpu, "get_capabilities", lambda: {"avx512_bf16": is_fast})
    for name in ("hmbsac", "dac"):
        model = tiny(name, torch_compile=compiled).learn(1)
        assert model._learner()[0].critic.bfloat16 == model.get_checkpoint_state()["bfloat16"] == expected
        model.set_checkpoint_state(model.get_checkpoint_state() | {"bfloat16": False})
        assert not model._learner()[0].critic.bfloat16


def test_the_first_termination_compiles_nothing_anew(monkeypatch):
    graphs, functions = [], {}

    def counted(function, on_cpu):
        compiled = th.compile(function, fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
        return functions.setdefault(function, compiled)

    monkeypatch.setattr(compiler, "_compiled_update", counted)
    model = tiny(
        "mbsac", torch_compile=True, gradient_horizon=1, policy_kwargs=dict(net_arch=[]), model_kwargs=dict(net_arch=[])
    ).learn(14)
    n_graphs, model.replay_buffer.dones[5], model.replay_buffer.rewards[5] = len(graphs), 1, -1e4
    model.learn(20, reset_num_timesteps=False)
    assert model.world_model.endings[0].isfinite() and len(graphs) == n_graphs > 0
