"""What each algorithm advertises to the contract suite, and how to make it tiny."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.spaces import stack
from tests.support import ACTION_SPACES, OBSERVATION_SPACES

ANY_OBSERVATION = tuple(name for name in OBSERVATION_SPACES if name != "shifted_discrete")
ANY_ACTION = tuple(name for name in ACTION_SPACES if name != "shifted_discrete")


def _state_value(model, obs):
    return model.policy.predict_values(th.as_tensor(obs)).mean().item()


def _first_value(model, obs):
    return model.policy.step(th.as_tensor(obs), model.policy.initial_state(len(obs))).record["value"].mean().item()


def _sac_value(model, obs):
    obs, policy = th.as_tensor(obs), model.policy
    output = model.critic(th.cat([policy.scale()(obs), policy(obs, deterministic=True)], 1)).mean()
    return (policy.values[0] + policy.values[1] * output).item()


def _dac_value(model, obs):
    obs = th.as_tensor(obs)
    return model.critic(th.cat([model.policy.features(obs), model.policy(obs)], 1)).mean().item()


@dataclass(frozen=True)
class Contract:
    tiny: dict
    doc_page: str
    # Settings with which 200 steps are enough to learn the value of a constant reward.
    quick_values: dict
    observations: tuple = ANY_OBSERVATION
    actions: tuple = ANY_ACTION
    # The value that a model gives to a batch of observations.
    value: object = _state_value
    env: str = "Pendulum-v1"


_MODEL_BASED = Contract(
    tiny=dict(
        policy_kwargs=dict(net_arch=[8]),
        model_kwargs=dict(net_arch=[8], n_members=3, n_elites=2),
        buffer_size=1000,
        learning_starts=12,
        batch_size=16,
        train_freq=2,
        gradient_steps=2,
        model_train_freq=16,
        model_gradient_steps=5,
        model_batch_size=7,
        rollout_freq=10,
        n_rollouts=11,
        rollout_length=2,
        gradient_horizon=2,
    ),
    doc_page="hmbsac.md",
    quick_values=dict(learning_rate=0.02, ent_coef=0.0, tau=0.2),
    observations=("box", "matrix", "dict"),
    actions=tuple(ACTION_SPACES),
    value=_sac_value,
)
_ON_POLICY = dict(policy_kwargs=dict(net_arch=[8]), n_steps=10, batch_size=10, n_epochs=2)
_DQN = dict(
    policy_kwargs=dict(net_arch=[8]),
    buffer_size=1000,
    learning_starts=12,
    batch_size=16,
    train_freq=2,
    target_update_interval=6,
)
_Q_LEARNING = dict(
    actions=("discrete",), value=lambda model, obs: model.q_net(th.as_tensor(obs)).mean().item(), env="CartPole-v1"
)
IDLE = {"tests.support.constant": {"action": [0.0]}}
CONTRACTS = {
    "hmbsac": _MODEL_BASED,
    "mbsac": _MODEL_BASED,
    "mpc": Contract(
        tiny=dict(model_kwargs=dict(net_arch=[8], n_members=3, n_elites=2), buffer_size=1000, learning_starts=12, horizon=2)
        | dict(model_train_freq=16, model_gradient_steps=5, batch_size=7, policy_kwargs={}),
        doc_page="mpc.md",
        quick_values={},
        observations=_MODEL_BASED.observations,
        actions=_MODEL_BASED.actions,
    ),
    "gail": Contract(
        tiny=_ON_POLICY | dict(pretrain_steps=2, discriminator_steps=2, discriminator_batch_size=8),
        doc_page="gail.md",
        quick_values=dict(learning_rate=0.05, absorbing_states=False),
    ),
    "dac": Contract(
        tiny=dict(policy_kwargs=dict(net_arch=[8]), buffer_size=1000, learning_starts=12, batch_size=16, train_freq=2)
        | dict(pretrain_steps=2, discriminator_batch_size=8),
        doc_page="dac.md",
        quick_values=dict(learning_rate=0.02, ent_coef=0.0, tau=0.2, absorbing_states=False, expert_ratio=0),
        observations=("box", "matrix", "dict"),
        actions=("box", "asymmetric"),
        value=_dac_value,
    ),
    "bc": Contract(
        tiny=dict(policy_kwargs=dict(net_arch=dict(pi=[8], vf=[])), batch_size=16, check_freq=10),
        doc_page="bc.md",
        quick_values={},
    ),
    "option_critic": Contract(
        tiny=_DQN | dict(n_options=2),
        doc_page="options.md",
        quick_values=dict(learning_rate=0.02),
        actions=("discrete",),
        value=lambda model, obs: model.policy.q_net(th.as_tensor(obs)).mean().item(),
        env="CartPole-v1",
    ),
    "option_ppo": Contract(
        tiny=_ON_POLICY | dict(n_options=2), doc_page="options.md", quick_values=dict(learning_rate=0.05), value=_first_value
    ),
    "feudal": Contract(
        tiny=_ON_POLICY | dict(horizon=3, policy_kwargs=dict(net_arch=[8], goal_dim=6, embedding_dim=3, lstm_hidden_size=5)),
        doc_page="feudal.md",
        quick_values=dict(learning_rate=0.03),
        value=_first_value,
    ),
    "metricrl": Contract(
        # Its entropy starts below 0, so that the floor is active from the first update.
        tiny=_ON_POLICY
        | dict(n_experts=3, n_proposals=5, critic_epochs=2, policy_kwargs=dict(net_arch=[8], log_std_init=-1.5)),
        doc_page="metricrl.md",
        quick_values=dict(learning_rate=0.05),
        observations=("box", "matrix"),
        actions=("box", "asymmetric"),
    ),
    "rainbow": Contract(
        tiny=_DQN | dict(n_atoms=9),
        doc_page="rainbow.md",
        quick_values=dict(learning_rate=0.02),
        **_Q_LEARNING,
    ),
    "pnn": Contract(tiny=_DQN, doc_page="pnn.md", quick_values=dict(learning_rate=0.02), **_Q_LEARNING),
    "unreal": Contract(
        tiny=_ON_POLICY | dict(sequence_length=4, buffer_size=30, policy_kwargs=dict(net_arch=[8], lstm_hidden_size=5)),
        doc_page="unreal.md",
        quick_values=dict(learning_rate=0.03),
        actions=("discrete",),
        value=_first_value,
        env="CartPole-v1",
    ),
    "residual_sac": Contract(
        tiny=dict(
            policy_kwargs=dict(net_arch=[8]),
            buffer_size=1000,
            learning_starts=12,
            batch_size=16,
            train_freq=2,
            base_policy=IDLE,
        ),
        doc_page="residual-sac.md",
        quick_values=dict(learning_rate=0.02, ent_coef=0.0, tau=0.2),
        actions=("box", "asymmetric"),
        value=lambda model, obs: model.critic(obs := th.as_tensor(obs), model.actor(obs, True))[0].mean().item(),
    ),
}
OFF_POLICY = [name for name, row in ALGORITHMS.items() if issubclass(row.cls, OffPolicyAlgorithm)]
IMITATORS = ["gail", "dac", "bc"]
# Those that learn a policy and values, which a planner has not.
WITH_POLICY = [name for name in ALGORITHMS if name != "mpc"]
# Those that take steps in their environment.
STEPPING = [name for name in ALGORITHMS if name != "bc"]


def random_demonstrations(env, n_steps=30):
    env = gym.make(env) if isinstance(env, str) else ObservationPipeline(env).source if isinstance(env, VecEnv) else env
    fields = {"terminations": np.arange(n_steps) % 10 == 9}
    for name, space in (("observations", env.observation_space), ("actions", env.action_space)):
        space.seed(0)
        fields[name] = stack([space.sample() for _ in range(n_steps)])
    return fields


def inputs(name, env):
    """What an algorithm must be given to learn on this environment."""
    if name == "residual_sac" and not isinstance(env, str) and isinstance(space := env.action_space, gym.spaces.Box):
        return dict(base_policy={"tests.support.constant": dict(action=((space.low + space.high) / 2).tolist())})
    return dict(demonstrations=random_demonstrations(env)) if name in IMITATORS else {}


def tiny(name, env=None, policy="MlpPolicy", **overrides):
    contract = CONTRACTS[name]
    env = env or contract.env
    return ALGORITHMS[name].cls(policy, env, **{"seed": 0, **contract.tiny, **inputs(name, env), **overrides})


def tiny_flags(name, **overrides):
    """The Zoo's flags for the same."""
    contract = CONTRACTS[name]
    hyperparams = [f"{key}:{value!r}" for key, value in (contract.tiny | dict(n_envs=1) | overrides).items()]
    return ["--algo", name, "--env", contract.env, "--seed", "0", "--eval-episodes", "1", "--hyperparams", *hyperparams]
