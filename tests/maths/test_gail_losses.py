import math

import pytest
import torch as th

from sb3_ext.gail import losses


def test_reward_forms():
    logits = th.tensor([math.log(3), -math.log(3)])  # D = 3/4 and 1/4
    rewards = {name: form(logits).exp().tolist() for name, form in losses.REWARD_FORMS.items()}
    assert rewards == {
        "logit": pytest.approx([3, 1 / 3]),
        "positive": pytest.approx([4, 4 / 3]),
        "negative": pytest.approx([3 / 4, 1 / 4]),
    }


def test_reward_forms_keep_their_sign_and_stay_finite():
    logits = 300 * th.randn(1000)
    positive, negative = losses.REWARD_FORMS["positive"](logits), losses.REWARD_FORMS["negative"](logits)
    assert (positive >= 0).all() and (negative <= 0).all()
    th.testing.assert_close(positive + negative, logits)


def test_discriminator_losses():
    expert, agent = losses.discriminator_losses(th.tensor([math.log(3)]), th.tensor([math.log(4)]))
    assert (expert.item(), agent.item()) == pytest.approx((-math.log(3 / 4), -math.log(1 / 5)))


def test_gradient_penalty_is_taken_between_the_samples_over_all_parts():
    # h = x²/2 + 4y has the gradient (x, 4), and the point is at x = 3.
    def logits(parts):
        return parts[0].square().sum(1) / 2 + 4 * parts[1].sum((1, 2))

    expert, agent = [th.tensor([[12.0]]), th.ones(1, 1, 1)], [th.zeros(1, 1), th.zeros(1, 1, 1)]
    assert losses.gradient_penalty(logits, expert, agent, th.tensor([0.25])).item() == pytest.approx((5 - 1) ** 2)


@pytest.mark.parametrize(("slope", "gradient"), [(3.0, 2 * (3 - 1)), (0.5, 0)])
def test_gradient_penalty_flattens_steep_slopes_alone(slope, gradient):
    weight = th.tensor(slope, requires_grad=True)
    losses.gradient_penalty(lambda parts: weight * parts[0][:, 0], [th.randn(5, 1)], [th.randn(5, 1)], th.rand(5)).backward()
    assert weight.grad.item() == pytest.approx(gradient)


def test_absorbing_return_is_the_discounted_sum_from_the_next_step():
    assert losses.absorbing_return(th.tensor(2.0), 0.9).item() == pytest.approx(sum(2 * 0.9**t for t in range(1, 500)))


@pytest.mark.parametrize(("n_updates", "full", "share"), [(0, 100, 1), (100, 100, 1), (400, 100, 0.5), (400, 0, 1)])
def test_the_rate_falls_with_the_root_of_the_updates(n_updates, full, share):
    assert losses.share_of_rate(n_updates, full) == share


def test_likeness_runs_from_a_perfect_discriminator_to_one_that_guesses():
    assert [losses.likeness(accuracy) for accuracy in (1, 0.75, 0.5, 0.3)] == [0, 0.25, 1, 1]
