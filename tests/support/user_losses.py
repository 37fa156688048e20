"""Losses as a user would write them."""

import xploss


class CauchyLoss(xploss.Residual):
    """log(1 + (r / scale)²)."""

    scale: float = xploss.param(default=1.0, gt=0)

    def formula(self, xp, r):
        return xp.log1p((r / self.scale) ** 2)

    def derivative(self, xp, r):
        return 2 * r / (self.scale**2 + r**2)


class ProductLoss(xploss.Pointwise):
    """It has no `derivative_target`, and its `where` swallows NaN."""

    def formula(self, xp, pred, target):
        return xp.where(pred > 0, pred * target**2, 0.0)

    def derivative(self, xp, pred, target):
        return xp.where(pred > 0, target**2, 0.0)


class PlantedLoss(xploss.Residual):
    """Its derivative is wrong on purpose, to show that the closed form is what runs."""

    def formula(self, xp, r):
        return r * r

    def derivative(self, xp, r):
        return 7 * r


class MedianGapLoss(xploss.Rowwise):
    """It sorts, which no kernel can."""

    def formula(self, xp, pred, target):
        return xp.sort(xp.abs(pred - target), axis=-1)[..., 1:2]


class PenaltyLoss(xploss.Pointwise):
    """It has one input."""

    inputs = (xploss.Input("pred"),)

    def formula(self, xp, pred):
        return pred * pred

    def derivative(self, xp, pred):
        return 2 * pred


class EveryOperation(xploss.Pointwise):
    """Each element gets the function that its target numbers."""

    UNARY = ("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "floor", "round", "abs")
    UNARY += ("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "atanh")
    BINARY = ("pow", "remainder", "hypot", "nextafter", "atan2", "copysign")

    λ: float = xploss.param(default=-0.3)  # not a name that C++ can take as it is

    def formula(self, xp, pred, target):
        choices = [getattr(xp, name)(pred) for name in self.UNARY]
        choices += [getattr(xp, name)(pred, self.λ) for name in self.BINARY]
        choices += [xp.acosh(pred + 1), -(-2.5 * pred) - -1e-30]
        choices.append(xp.astype(xp.astype(pred * 9, xp.int32) * -3, pred.dtype))
        result = xp.full_like(pred, -xp.inf)
        for number, choice in enumerate(choices):
            result = xp.where(target == number, choice, result)
        return result

    def derivative(self, xp, pred, target):
        return xp.full_like(pred, xp.nan)
