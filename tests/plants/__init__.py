"""A plant in physical units, a controller with a state for it, and its logs."""

import gymnasium as gym
import numpy as np


class Heater(gym.Env):
    """A temperature in kelvin follows the heater's, and should be 310. ``gain`` is the share of the gap that a step closes."""

    def __init__(self, gain=0.3, offset=0.0, noise=0.05):
        self.observation_space, self.action_space = gym.spaces.Box(250, 400, (1,)), gym.spaces.Box(280, 330, (1,))
        self.gain, self.offset, self.noise = gain, offset, noise

    def _observe(self):
        return np.float32([self.temperature + self.np_random.normal(0, self.noise)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.age = self.np_random.uniform(300, 320), 0
        return self._observe(), {}

    def step(self, action):
        self.temperature += self.gain * (float(action[0]) + self.offset - self.temperature)
        self.age += 1
        return self._observe(), -((self.temperature - 310) ** 2), False, self.age >= 20, {}

    def get_checkpoint_state(self):
        return vars(self).get("temperature"), vars(self).get("age")

    def set_checkpoint_state(self, state):
        self.temperature, self.age = state


class StartsAt(Heater):
    def __init__(self, start):
        super().__init__()
        self.start = start

    def reset(self, **options):
        super().reset(**options)
        self.temperature = self.start
        return self._observe(), {}


class PI:
    def __init__(self, proportional=0.5, integral=0.05):
        self.proportional, self.integral, self.total = proportional, integral, None

    def reset(self):
        self.total = 0.0

    def __call__(self, obs):
        [error] = 310 - obs
        self.total += error
        return np.float32([310 + self.proportional * error + self.integral * self.total]).clip(280, 330)


def logs(n_episodes, controller=None, noise=2.0, seed=0, **options):
    env, controller, rng, rows = Heater(**options), controller or PI(), np.random.default_rng(seed), []
    for episode in range(n_episodes):
        obs = env.reset(seed=1000 * seed + episode)[0]
        controller.reset()
        for _ in range(20):
            action = (controller(obs) + rng.normal(0, noise)).clip(280, 330).astype(np.float32)
            next_obs, reward, *flags, _ = env.step(action)
            rows.append((obs, action, reward, next_obs, *flags))
            obs = next_obs
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def mean_return(controller, n_episodes=30, **options):
    return logs(n_episodes, controller, noise=0, seed=9, **options)["rewards"].sum() / n_episodes


class AsController:
    def __init__(self, model):
        self.model, self.state = model, None

    def reset(self):
        self.state = None

    def __call__(self, obs):
        action, self.state = self.model.predict(obs, self.state, self.state is None, deterministic=True)
        return action


def drive(model, env, n_steps, obs=None):
    obs = env.reset(seed=0)[0] if obs is None else obs
    for _ in range(n_steps):
        action = model.act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        model.observe(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
    return obs


class Delayed(gym.Env):
    """A first-order lag behind some steps of dead time, which should follow a setpoint that jumps."""

    observation_space, action_space = gym.spaces.Box(-2, 2, (2,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.setpoint, self.pipe, self.age = 0.0, self.np_random.uniform(-0.5, 0.5), [0.0] * self.delay, 0
        return np.float32([self.level, self.setpoint]), {}

    def step(self, action):
        self.pipe = [*self.pipe, float(action[0])]
        self.level += 0.3 * (self.pipe.pop(0) - self.level) + self.np_random.normal(0, 0.005)
        reward, self.age = -((self.level - self.setpoint) ** 2), self.age + 1
        if self.np_random.random() < 0.05:
            self.setpoint = self.np_random.uniform(-0.5, 0.5)
        return np.float32([self.level, self.setpoint]), reward, False, self.age >= 50, {}


def record(env, controller, n_steps, seed=0):
    """The steps of a function of the observation and a random generator."""
    rng, obs, rows = np.random.default_rng(seed + 1000), env.reset(seed=seed)[0], []
    for _ in range(n_steps):
        action = np.float32(controller(obs, rng)).clip(env.action_space.low, env.action_space.high)
        next_obs, reward, *flags, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, *flags))
        obs = env.reset()[0] if any(flags) else next_obs
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
