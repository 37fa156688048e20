"""Losses that train a policy, such as a language model, on preferences or rewards."""

from typing import ClassVar, Literal

from xploss._loss import Input, Pointwise, option, param
from xploss.special import Logistic, relu, times
from xploss.typing import Array, Namespace, Param

__all__ = ["ClippedPolicyLoss", "DPOLoss"]


class DPOLoss(Pointwise):
    r"""Asks a policy to favour the chosen answer over the rejected one, more than a reference does.

    Use it to train on pairs of answers without a reward model. Its inputs are the log-probabilities
    of whole sequences: `chosen`, `rejected`, `reference_chosen` and `reference_rejected`.

    $$ \ell = -(1 - \varepsilon) \log \sigma(\beta z) - \varepsilon \log \sigma(-\beta z), \qquad
       z = (c - r) - (c_\text{ref} - r_\text{ref}) $$

    Args:
        beta: β. The larger it is, the nearer the policy stays to the reference.
        label_smoothing: The chance ε that a pair is labelled the wrong way round.
        loss_type: `"sigmoid"` for the formula above, `"hinge"` for max(0, 1 − βz), or `"ipo"` for
            (z − 1 / 2β)². The last two have no smoothing.

    Examples:
        >>> xploss.DPOLoss().value_and_grad([-9.0], [-12.0], [-9.0], [-12.0])
        (np.float64(0.6931471805599453), array([-0.05]))

    References:
        Rafailov et al. (2023), Direct preference optimization.
        Azar et al. (2024), A general theoretical paradigm to understand learning from human
        preferences.
    """

    beta: Param = param(default=0.1, gt=0)
    label_smoothing: Param = param(default=0.0, ge=0, le=0.5, neutral=0.0)
    loss_type: Literal["sigmoid", "hinge", "ipo"] = option(
        default="sigmoid", choices=("sigmoid", "hinge", "ipo")
    )

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("chosen"),
        Input("rejected", predicted=True),
        Input("reference_chosen"),
        Input("reference_rejected"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        smoothing = self.label_smoothing
        if self.loss_type != "sigmoid" and type(smoothing) is float and smoothing:
            raise ValueError(
                f"{type(self).__name__}: label_smoothing is {smoothing:g}, but the "
                f'{self.loss_type} form has none. Leave it at 0, or use loss_type="sigmoid".'
            )

    def formula(self, xp: Namespace, *inputs: Array) -> Array:
        lead = self._lead(*inputs)
        if self.loss_type == "ipo":
            return (lead - 0.5 / self.beta) ** 2
        reward = self.beta * lead
        if self.loss_type == "hinge":
            return relu(xp, 1 - reward)
        logistic, flipped = Logistic(xp, reward), self._flipped
        wrong_side = xp.where(logistic.positive, flipped + xp.zeros_like(lead), 1 - flipped)
        return times(xp, wrong_side, logistic.magnitude) + logistic.tail

    def derivative(self, xp: Namespace, *inputs: Array) -> Array:
        lead = self._lead(*inputs)
        if self.loss_type == "ipo":
            return 2 * (lead - 0.5 / self.beta)
        if self.loss_type == "hinge":
            return xp.where(self.beta * lead < 1, -self.beta, 0.0)
        return self.beta * (self._flipped - Logistic(xp, self.beta * lead).complement)

    def derivative_rejected(self, xp: Namespace, *inputs: Array) -> Array:
        return -self.derivative(xp, *inputs)

    derivative_reference_chosen = derivative_rejected
    derivative_reference_rejected = derivative

    @property
    def _flipped(self) -> Array:
        return 0.0 if self.label_smoothing is None else self.label_smoothing

    def _lead(self, chosen: Array, rejected: Array, *reference: Array) -> Array:
        return (chosen - rejected) - (reference[0] - reference[1])


class ClippedPolicyLoss(Pointwise):
    r"""The policy-gradient objective of PPO and GRPO, which stops rewarding a large change.

    Use it for reinforcement learning. Its inputs are each action's `log_prob`, its `old_log_prob`
    under the policy that drew it, and its `advantage` A, which may be one number for each sequence.
    Mask the prompt and the padding with `where`.

    $$ \ell = -\min\left(\rho A,\ \operatorname{clip}(\rho, 1 - \varepsilon_\text{low},
       1 + \varepsilon_\text{high})\, A\right), \qquad \rho = e^{x - x_\text{old}} $$

    Args:
        epsilon_low: How far the ratio ρ of a bad action may fall before its gradient stops.
        epsilon_high: How far that of a good action may rise.

    Examples:
        >>> loss = xploss.ClippedPolicyLoss(reduction="none")
        >>> loss.value_and_grad([-2.0, -1.0], [-2.0, -2.0], [1.0, 1.0])
        (array([-1. , -1.2]), array([-1.,  0.]))

    References:
        Schulman et al. (2017), Proximal policy optimization algorithms.
    """

    epsilon_low: Param = param(default=0.2, ge=0, lt=1)
    epsilon_high: Param = param(default=0.2, ge=0)

    inputs: ClassVar[tuple[Input, ...]] = (
        Input("log_prob"),
        Input("old_log_prob"),
        Input("advantage", broadcasts=True),
    )

    def formula(self, xp: Namespace, new: Array, old: Array, advantage: Array) -> Array:
        clipped, bound, root = self._ratio(xp, new - old, advantage)
        return xp.where(clipped, -advantage * bound, self._pull(xp, advantage, root))

    def derivative(self, xp: Namespace, new: Array, old: Array, advantage: Array) -> Array:
        clipped, _, root = self._ratio(xp, new - old, advantage)
        return xp.where(clipped, 0.0, self._pull(xp, advantage, root))

    def derivative_old_log_prob(self, xp: Namespace, *inputs: Array) -> Array:
        return -self.derivative(xp, *inputs)

    def derivative_advantage(self, xp: Namespace, new: Array, old: Array, gain: Array) -> Array:
        clipped, bound, root = self._ratio(xp, new - old, gain)
        return -xp.where(clipped, bound, root * root)

    def _ratio(self, xp: Namespace, change: Array, advantage: Array) -> tuple[Array, Array, Array]:
        """Whether ρ is clipped, its bound, and elsewhere √ρ."""
        good, low, high = advantage > 0, 1 - self.epsilon_low, 1 + self.epsilon_high
        clipped = (good & (change > xp.log(high))) | (~good & (change < xp.log(low)))
        return clipped, xp.where(good, high, low), xp.exp(xp.where(clipped, 0.0, change / 2))

    def _pull(self, xp: Namespace, advantage: Array, root: Array) -> Array:
        """−ρA, even where ρ alone would overflow."""
        root = xp.where((advantage == 0) & xp.isinf(root), 0.0, root)
        return -advantage * root * root
