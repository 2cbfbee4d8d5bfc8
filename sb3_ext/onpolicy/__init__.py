"""The base of the on-policy algorithms, and PPO for policies that carry a state."""
