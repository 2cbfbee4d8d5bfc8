"""Keeps a model that started as a clone from being undone by its own updates.

A new critic knows nothing, and even a slight change can ruin a clone, which has never seen how to recover. So there are two
actors. The chosen one, at first the clone, gives deterministic actions and is saved. The learner collects the data, within a
radius of the chosen one, and takes its place by winning a trial: real episodes in which its weights are held still.
"""

import copy
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from sb3_ext.common.clone_evidence import LEAST_RADIUS, N_RADIUS_EPISODES, N_TRIAL_EPISODES, beats, next_radius
from sb3_ext.common.copying import forget_distributions
from sb3_ext.common.patching import Patch
from sb3_ext.common.spaces import parts
from sb3_ext.common.stopping import Stateless, at_end_of_learning

# A longer episode counts in stretches of this many steps.
MAX_STRETCH = 1000
# The observations on which the two actors are compared, and the least share of the steps that renews one of them.
N_PROBES, RENEWAL = 256, 0.05
# The lead over the clone, in standard errors, that earns a trial, and that wins one.
TRIAL_MARGIN, WINNING_MARGIN = 1, 2


def actor_weights(policy: Any) -> list[Tensor]:
    if isinstance(policy, ActorCriticPolicy):
        return [weight for name, weight in policy.named_parameters() if "value_net" not in name and not name.startswith("vf_")]
    return [weight for name, weight in policy.named_parameters() if name.startswith(("actor.", "average_actor."))]


def _read(policy: Any) -> list[np.ndarray]:
    return [weight.detach().cpu().numpy().copy() for weight in actor_weights(policy)]


@th.no_grad()
def _write(policy: Any, weights: Iterable[Any]) -> None:
    for weight, given in zip(actor_weights(policy), weights, strict=True):
        weight.copy_(th.as_tensor(given))


def _decisions(policy: Any, obs: Any) -> Tensor:
    """(batch, n) deterministic actions, in the policy's units, or else probabilities."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        found = policy.get_distribution(obs).distribution
        return th.cat([each.probs for each in (found if isinstance(found, list) else [found])], 1)
    actions = policy._predict(obs, deterministic=True).unsqueeze(-1).flatten(1)
    low, high = (th.as_tensor(bound, dtype=th.float32, device=actions.device).flatten() for bound in (space.low, space.high))
    return actions if policy.squash_output else actions.clamp(low, high)


class CloneGuard(Stateless):
    """The model's policy holds the learner during ``learn``, and the chosen actor at any other time and in any file.

    :param state: The model's own dict, which is saved with it, and holds only plain data. At first it has only "unit": the
        change of each action or probability that counts as 1, or None to let the learner go anywhere.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self.state = state
        self._patch: Patch | None = None

    def _on_training_start(self) -> None:
        model, state = self.model, self.state
        if "learner" not in state:
            # The clone's own trial comes first, and gives the critic time.
            state.update(learner=_read(model.policy), is_on_trial=True, clones=[], chosen=[], returns=[], new_returns=[])
            state.update(radius=LEAST_RADIUS, reached=0.0, n_counted=0, probes={}, n_seen=0, n_updates=model._n_updates)
        if self.locals["reset_num_timesteps"] or len(state.get("episodes", ())) != model.n_envs:
            # The return and the length of each environment's episode so far.
            state["episodes"] = np.zeros((model.n_envs, 2))
        forget_distributions(model.policy)
        self._chosen = copy.deepcopy(model.policy).requires_grad_(False)
        _write(model.policy, state["learner"])
        self._own_predict, self._own_save = model.predict, model.save
        self._patch = Patch(model, predict=self._predict, save=self._save)
        at_end_of_learning(model, self._release)

    def _predict(self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False) -> Any:
        return (self._chosen.predict if deterministic else self._own_predict)(observation, state, episode_start, deterministic)

    def _show_chosen(self) -> None:
        self.state["learner"] = _read(self.model.policy)
        _write(self.model.policy, actor_weights(self._chosen))

    def _save(self, *args: Any, **kwargs: Any) -> None:
        self._show_chosen()
        try:
            self._own_save(*args, **kwargs)
        finally:
            _write(self.model.policy, self.state["learner"])

    def _release(self) -> None:
        if self._patch is not None:
            self._show_chosen()
            self._patch.release()
            self._patch = None

    def _on_step(self) -> bool:
        episodes, normalizer = self.state["episodes"], self.model.get_vec_normalize_env()
        episodes[:, 0] += self.locals["rewards"] if normalizer is None else normalizer.get_original_reward()
        episodes[:, 1] += 1
        ended = self.locals["dones"] | (episodes[:, 1] >= MAX_STRETCH)
        self.state["new_returns"] += [total for total in episodes[ended, 0].tolist() if not math.isnan(total)]
        episodes[ended] = 0
        if self.state["unit"] is not None:
            self._remember(parts(self.locals["new_obs"]))
        return True

    def _remember(self, obs: dict[str, np.ndarray]) -> None:
        probes, n_seen = self.state["probes"], self.state["n_seen"]
        # Its own generator leaves the run's random numbers as they are, and needs no saving.
        rng = np.random.default_rng(n_seen)
        slot, env = rng.integers(N_PROBES), rng.integers(self.model.n_envs)
        if n_seen < N_PROBES:
            probes.update({key: np.concatenate([probes.get(key, part[:0]), part[[env]]]) for key, part in obs.items()})
        elif rng.random() < max(N_PROBES / n_seen, RENEWAL):
            for key, part in obs.items():
                probes[key][slot] = part[env]
        self.state["n_seen"] += 1

    def _on_rollout_start(self) -> None:
        """Between an update and the next step. Several workers come here together, and must decide alike."""
        state, workers = self.state, getattr(self.model, "_workers", None)
        if state["n_updates"] == self.model._n_updates:
            return
        new = [state["new_returns"]] if workers is None else workers.gather(state["new_returns"])
        state["returns"] += [total for totals in new for total in totals]
        state.update(n_updates=self.model._n_updates, new_returns=[])
        if state["is_on_trial"]:
            self._go_on_with_trial()
        else:
            self._go_on_learning(workers)
        self.logger.record("clone/radius", state["radius"])
        if state["chosen"]:
            self.logger.record("clone/chosen_return", float(np.mean(state["chosen"])))

    def _go_on_with_trial(self) -> None:
        state = self.state
        _write(self.model.policy, state["learner"])
        if len(returns := state["returns"]) >= N_TRIAL_EPISODES:
            if not state["clones"] or beats(returns, state["clones"], state["chosen"], WINNING_MARGIN):
                _write(self._chosen, state["learner"])
                state.update(clones=state["clones"] or returns, chosen=returns)
            state.update(is_on_trial=False, returns=[], n_counted=0)

    def _go_on_learning(self, workers: Any) -> None:
        state, returns = self.state, self.state["returns"]
        if len(latest := returns[state["n_counted"] :]) >= N_RADIUS_EPISODES:
            del returns[: -max(len(latest), N_TRIAL_EPISODES)]
            state.update(
                radius=next_radius(state["radius"], state["reached"], latest, state["chosen"]), n_counted=len(returns)
            )
        if state["unit"] is not None:
            self._hold_within_radius(workers)
        if beats(returns[-N_TRIAL_EPISODES:], state["clones"], state["chosen"], TRIAL_MARGIN):
            state.update(is_on_trial=True, returns=[], learner=_read(self.model.policy))
            # Episodes that other weights have begun do not count.
            state["episodes"][state["episodes"][:, 1] > 0, 0] = math.nan

    @th.no_grad()
    def _hold_within_radius(self, workers: Any) -> None:
        """The distance is the root of the mean squared difference of the two actors' decisions."""
        policy, state, share = self.model.policy, self.state, 0.0
        obs = obs_as_tensor(state["probes"].get("", state["probes"]), policy.device)
        for each in (policy, self._chosen):
            each.set_training_mode(False)
        chosen = _decisions(self._chosen, obs)
        # The decisions are about linear in the weights, so a short way back needs no second look.
        while share < 0.8:
            distance = ((_decisions(policy, obs) - chosen) / chosen.new_tensor(state["unit"])).square().mean().sqrt().item()
            distance = distance if workers is None else workers.leaders(distance)
            share = state["radius"] / distance if distance > state["radius"] else 1.0
            for weight, target in zip(actor_weights(policy), actor_weights(self._chosen), strict=True):
                weight.lerp_(target, 1 - share)
        state["reached"] = share * distance

    def _on_training_end(self) -> None:
        self._on_rollout_start()
        self._release()
