"""The cost of drawing a prioritised batch and updating its priorities, as the buffer grows.

Each figure is the median of interleaved rounds on a full buffer, with 3-step returns and 8 numbers in an observation.
"""

import statistics
import time

import numpy as np
from gymnasium import spaces

from sb3_ext.rainbow import PrioritizedReplayBuffer

SIZES, BATCH_SIZES = (100_000, 1_000_000), (32, 256)
N_ENVS, N_ROUNDS, N_CALLS = 8, 15, 200


def full_buffer(size):
    buffer = PrioritizedReplayBuffer(size, spaces.Box(-1, 1, (8,)), spaces.Discrete(2), "cpu", N_ENVS, n_steps=3)
    # Written to, so that every page of them is in memory.
    for array in (buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards):
        array[:] = np.random.random(array.shape)
    buffer.dones[:] = buffer.timeouts[:] = np.random.random(buffer.dones.shape) < 0.01
    buffer.full = True
    buffer.update_priorities(np.arange(size), np.random.exponential(size=size))
    return buffer


def microseconds(buffer, batch_size):
    errors, start = np.random.exponential(size=(N_CALLS, batch_size)), time.process_time()
    for row in errors:
        buffer.update_priorities(buffer.sample_weighted(batch_size, 0.5)[2], row)
    return (time.process_time() - start) / N_CALLS * 1e6


if __name__ == "__main__":
    buffers = [full_buffer(size) for size in SIZES]
    print(f"| Batch | µs at {SIZES[0]:,} entries | At {SIZES[1]:,} | Ratio |\n|---|---|---|---|")
    for batch_size in BATCH_SIZES:
        rounds = [[microseconds(buffer, batch_size) for buffer in buffers] for _ in range(N_ROUNDS)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {batch_size} | {small:.0f} | {large:.0f} | {large / small:.2f} |")
