"""What a CUDA graph needs of a step, checked on the CPU: the same operations on the same memory, and no value read back."""

import gymnasium as gym
import pytest
import torch as th
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sb3_ext.offpolicy import graphs
from sb3_ext.offpolicy.compiler import UpdateRunner
from tests.algorithms import tiny
from tests.support import ToyEnv, differences

# These wait for the device, or make a tensor from the host's memory.
READS_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2", "lift_fresh"}


def storages(values):
    return {each.untyped_storage().data_ptr(): each for each in tree_leaves(values) if th.is_tensor(each)}


class Recorder(TorchDispatchMode):
    """Notes each operation with its numbers, its shapes, and the addresses of the tensors that it did not make itself."""

    def __init__(self):
        super().__init__()
        self.operations, self.made = [], {}

    def describe(self, value):
        if not isinstance(value, th.Tensor):
            return repr(value)
        return value.shape, None if value.untyped_storage().data_ptr() in self.made else value.data_ptr()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = tree_leaves((args, kwargs))
        assert function.overloadpacket.__name__ not in READS_BACK, function
        assert "index" not in str(function) or not any(getattr(each, "dtype", None) == th.bool for each in given), function
        self.operations.append((function, [self.describe(each) for each in given]))
        result, used = function(*args, **kwargs or {}), storages(given)
        # They are kept, so that no address is used twice.
        self.made |= {address: tensor for address, tensor in storages(result).items() if address not in used}
        return result


@pytest.fixture
def captures(monkeypatch):
    """Stands in for CUDA. A replay runs the step again, and fails unless it does exactly what the first one did."""
    made = []

    def capture(call):
        made.append(recordings := [])

        def replay():
            with Recorder() as recorder:
                found = call()
            recordings.append(recorder.operations)
            assert recordings[-1] == recordings[0]
            th._foreach_copy_(tree_leaves(result), tree_leaves(found))

        return replay, (result := capture.results[call])

    def call_aside(call):
        capture.results[call] = call()
        return capture.results[call]

    capture.results, setup = {}, UpdateRunner.__init__
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(graphs, "call_aside", call_aside)
    monkeypatch.setattr(UpdateRunner, "__init__", lambda self, *a: setup(self, *a) or setattr(self.graphs, "captures", True))
    return made


class EndsLate(gym.Wrapper):
    n_steps = 0

    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        self.n_steps += 1
        return obs, reward, self.n_steps == 25, truncated, info


PLANT = dict(
    history=(1, 2), max_action_change=0.5, move_cost=0.1, observation_limits={0: (None, 2)}, shield=False, pessimism=1
)


@pytest.mark.filterwarnings("error:The update cannot be captured")
@pytest.mark.parametrize(
    ("name", "action", "settings", "n_graphs"),
    [
        ("hmbsac", "box", {}, 3),
        ("mbsac", "multi_discrete", dict(policy_delay=2, rollout_length="lin_2_9", learning_rate="lin_0.01"), 3),
        ("mbsac", "box", PLANT | dict(reward_fn=lambda obs, action, next_obs: 1 + 0 * action[:, 0]), 2),
        ("dac", "box", {}, 2),
    ],
)
def test_a_step_is_captured_once_and_replays_after_an_ending_a_fit_and_a_save(name, action, settings, n_graphs, captures):
    model = tiny(name, EndsLate(ToyEnv(action=action)), **settings)
    model.learn(44, lambda *_: model.num_timesteps != 33 or model.save("model") or True)
    assert len(captures) == n_graphs and all(len(recordings) > 1 for recordings in captures)
    assert name == "dac" or model.world_model.endings[0].isfinite()


def test_a_capture_that_fails_is_reported_and_changes_nothing(captures, monkeypatch):
    def fail(call):
        raise RuntimeError("operation not permitted when stream is capturing\nmore")

    monkeypatch.setattr(graphs, "capture", fail)
    with pytest.warns(UserWarning, match="cannot be captured .*: operation not permitted when stream is capturing$") as caught:
        model = tiny("mbsac").learn(20)
    monkeypatch.undo()
    assert len(caught) == 1 and differences(model, tiny("mbsac").learn(20)) == []


def test_a_step_is_bound_anew_if_its_state_has_moved_and_not_for_other_inputs():
    kept, total = graphs.Graphs(captures=False), th.zeros(2)
    steps = [
        kept.bind("add", th.Tensor.add_, state, th.full((2,), 3.0 + i)) for i, state in enumerate((total, total, total + 0))
    ]
    assert steps[0] is steps[1] is not steps[2] and steps[0]().tolist() == [4, 4] == total.tolist()
