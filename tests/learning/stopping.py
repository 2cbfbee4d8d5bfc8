"""Another CPU rounds differently, and so turns a seed into another one. A learning test must pass on nearly all seeds.

The step at which an agent gets there varies widely. So a test gives it a wide budget, stops it once its training
episodes are good, and judges it on others.
"""

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback


class StopAtReturn(BaseCallback):
    def __init__(self, level, n_episodes):
        super().__init__()
        self.level, self.n_episodes, self.returns = level, n_episodes, []

    def _on_step(self):
        self.returns += [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        return len(self.returns) < self.n_episodes or np.mean(self.returns[-self.n_episodes :]) < self.level


def stop_at(level, n_episodes):
    """The same, for --hyperparams."""
    return f"callback:{[{f'{__name__}.StopAtReturn': dict(level=level, n_episodes=n_episodes)}]}"
