"""Every argument of every constructor, by every path: it takes effect, or is refused by name.

The measure is behaviour. A model that gets a value after it was built must then train as one that was built with it.
"""

import functools
import inspect
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.noise import NormalActionNoise

from sb3_ext._registry import ALGORITHMS
from sb3_ext.checkpoint import warm_start
from sb3_ext.common.arguments import constructor_parameters
from sb3_ext.zoo.manager import ResumableManager
from tests.algorithms import CONTRACTS, IMITATORS, inputs, random_demonstrations, tiny
from tests.support import snapshot

N_STEPS = 20


class DoublingRollouts(RolloutBuffer):
    def __init__(self, *args, factor=2, **kwargs):
        super().__init__(*args, **kwargs)
        self.factor = factor

    def compute_returns_and_advantage(self, last_values, dones):
        super().compute_returns_and_advantage(last_values, dones)
        self.returns *= self.factor


class OtherReplay(ReplayBuffer):
    pass


def other_reward(obs, action, next_obs):
    return action.sum(1)


def ends_often(obs, action, next_obs):
    return next_obs[:, 1] > 0


def steady(obs):
    return [0.5]


def starts(n):
    return np.full((n, 3), 0.5)


# Values for the arguments that are not simply a number to halve, a count to raise or a switch to flip.
OTHER_VALUES = dict(
    settling_threshold=50.0,
    action_noise=NormalActionNoise(np.zeros(1), np.ones(1)),
    aleatoric_noise=False,
    backup_policy=steady,
    constraint_fn=lambda obs, action, next_obs: action - 1.5,
    exogenous=[2],
    history=2,
    max_action_change=0.1,
    move_cost=0.5,
    observation_limits={2: (-3, 3)},
    base_policy={"tests.support.constant": {"action": [0.5]}},
    buffer_size=12,
    clip_range=1e-4,
    clip_range_vf=1e-4,
    demonstrations=random_demonstrations("Pendulum-v1", 20),
    discriminator_kwargs=dict(net_arch=[3]),
    distance_scale=2.0,
    diversity_target=0.0,
    ent_coef=0.3,
    exploration_final_eps=0.9,
    exploration_fraction=0.9,
    exploration_initial_eps=0.3,
    intrinsic_coef=0.7,
    learning_rate="lin_0.02_0.01",
    cloning_coef=3.0,
    max_kl=0.01,
    entropy_decay=0.0,
    noise_limit=0.01,
    manager_gae_lambda=0.3,
    max_grad_norm=1e-3,
    model_kwargs=dict(net_arch=[5]),
    model_learning_rate=0.1,
    model_type="deterministic",
    novelty_coef=0.7,
    policy_kwargs=dict(net_arch=[5]),
    pessimism=0.5,
    priority_beta=0.1,
    replay_buffer_class=OtherReplay,
    replay_buffer_kwargs=dict(handle_timeout_termination=False),
    reward_fn=other_reward,
    reward_form="positive",
    rollout_buffer_class=DoublingRollouts,
    rollout_buffer_kwargs=dict(factor=3),
    sampling="ds",
    start_state_fn=starts,
    stats_window_size=1,
    target_entropy=5.0,
    teacher=lambda obs: np.sin(obs[:1]),
    target_kl=1e-9,
    tensorboard_log="tb",
    termination_fn=ends_often,
    torch_compile=False,
    train_freq=4,
    v_max=7.0,
    v_min=-3.0,
    warmup_policy=steady,
)
# What another argument must be for this one to matter.
CONTEXT = dict(
    rollout_buffer_kwargs=dict(rollout_buffer_class=DoublingRollouts),
    diversity_target=dict(diversity_coef=1.0),
    start_state_ratio=dict(start_state_fn=starts),
    sde_sample_freq=dict(use_sde=True),
    shield=dict(observation_limits={2: (-3, 3)}),
    backup_policy=dict(observation_limits={2: (-3, 3)}),
    max_outage=dict(observation_limits={2: (-3, 3)}),
)


def arguments(name):
    return sorted(constructor_parameters(ALGORITHMS[name].cls).keys() - {"policy", "env", "device", "_init_setup_model"})


def task(name):
    return gym.make(CONTRACTS[name].env, max_episode_steps=7)


def other_value(argument, value):
    if argument in OTHER_VALUES:
        return deepcopy(OTHER_VALUES[argument])
    return not value if isinstance(value, bool) else value + 1 if isinstance(value, int) else value / 2 or 0.5


def behaviour(model):
    """All that shows of a short run."""
    model.learn(N_STEPS, log_interval=1)
    buffer = getattr(model, "replay_buffer", None)
    return dict(
        weights={name: tensor.numpy().tobytes() for name, tensor in snapshot(model).items()},
        episodes=[episode["r"] for episode in model.ep_info_buffer],
        outputs=[type(output) for output in model.logger.output_formats],
        buffer=buffer and (type(buffer), buffer.buffer_size, buffer.optimize_memory_usage, buffer.timeouts.sum()),
    )


def by_load(name, argument, value):
    return ALGORITHMS[name].cls.load("model", task(name), **needs(name) | {argument: value})


def by_custom_objects(name, argument, value):
    given = {key: part for key, part in needs(name).items() if key != argument}
    return ALGORITHMS[name].cls.load("model", task(name), custom_objects={argument: value}, **given)


def by_warm_start(name, argument, value):
    return warm_start(ALGORITHMS[name].cls, "model.zip", task(name), **needs(name) | {argument: value})


def by_assignment(name, argument, value):
    model = ALGORITHMS[name].cls.load("model", task(name), **needs(name))
    setattr(model, argument, value)
    return model


def by_hyperparams(name, argument, value):
    """As the Zoo's ``-i model.zip --hyperparams``, which has flags of its own for three of the arguments."""
    flags, given = dict(seed=0, verbose=0), needs(name)
    (flags if argument in ("seed", "verbose", "tensorboard_log") else given)[argument] = value
    manager = ResumableManager(None, name, CONTRACTS[name].env, "logs", trained_agent="model.zip", hyperparams=given, **flags)
    return manager._load_pretrained_agent(given, task(name))


def needs(name):
    return inputs(name, CONTRACTS[name].env) if name in IMITATORS else {}


BY_BUILDING = (by_load, by_custom_objects, by_warm_start, by_hyperparams)


CASES = [(name, argument) for name in ALGORITHMS for argument in arguments(name)]


@pytest.mark.parametrize(("name", "argument"), CASES)
def test_an_override_takes_effect_or_is_refused(name, argument):
    """Assignment acts on a built model. The other four paths all build one, and take turns here."""
    check(name, argument, [by_assignment, BY_BUILDING[CASES.index((name, argument)) % len(BY_BUILDING)]])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "argument"), CASES)
def test_the_same_on_every_path(name, argument):
    check(name, argument, [by_assignment, *BY_BUILDING])


def check(name, argument, paths):
    context = {} if (name, argument) == ("residual_sac", "sde_sample_freq") else CONTEXT.get(argument, {})
    build = functools.partial(tiny, name, **context)
    first = build(task(name))
    first.save("model")
    value = other_value(argument, getattr(first, argument, None))
    expected = None
    for path in paths:
        try:
            model = path(name, argument, deepcopy(value))
        except ValueError as error:
            assert argument in str(error), path
            # Only what shapes a network or a buffer may be refused.
            assert argument in first._fixed_settings() or argument in first._only_at_load, path
            continue
        if argument != "seed":
            model.set_random_seed(0)
        actual = behaviour(model)
        if expected is None:
            reference = build(task(name), **{argument: 1 if argument == "n_tasks" else value})
            if argument == "seed":
                reference.set_parameters(first.get_parameters())
            reference.set_random_seed(reference.seed)
            if argument == "n_tasks":
                reference._start_task()
            expected = behaviour(reference)
        assert [key for key in expected if actual[key] != expected[key]] == [], path


def test_the_arguments_are_spelt_out(name):
    kinds = {parameter.kind for parameter in inspect.signature(ALGORITHMS[name].cls).parameters.values()}
    assert not kinds & {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL}


def test_a_refused_assignment_changes_nothing(name):
    model = tiny(name)
    with pytest.raises(ValueError, match="batch_size"):
        model.batch_size = 0
    assert model.batch_size == tiny(name).batch_size


def test_a_misspelt_custom_object_is_refused_and_the_zoos_own_pass(name):
    tiny(name).save("model")
    with pytest.raises(ValueError, match="Did you mean 'batch_size'"):
        ALGORITHMS[name].cls.load("model", custom_objects={"batchsize": 5})
    zoos = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0}
    assert ALGORITHMS[name].cls.load("model", custom_objects=zoos).lr_schedule(1) == 0


def test_numpy_numbers_give_the_same_model_and_a_file_that_loads(name):
    plain = tiny(name, task(name), learning_rate=lambda _: 0.01)
    numbers = {key: getattr(plain, key, None) for key in arguments(name)}
    numbers = {key: np.array(value)[()] for key, value in numbers.items() if isinstance(value, int | float)}
    expected = behaviour(plain)
    schedules = {key: lambda _, rate=rate: rate for key, rate in numbers.items() if key.endswith("learning_rate")}
    model = tiny(name, task(name), learning_rate=lambda _: np.float64(0.01), **numbers | schedules)
    assert behaviour(model) == expected
    model.save("model")
    assert type(model).load(Path("model.zip")).num_timesteps == model.num_timesteps
