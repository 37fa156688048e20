"""The U-Net example, for a few steps."""

import numpy as np
import pytest

from examples import unet

pytestmark = pytest.mark.second_tier


def test_training_follows_monais():
    (_, theirs, their_scores, _), (_, ours, our_scores, _) = unet.compare(steps=12, side=16)
    assert ours[-1] < 0.9 * ours[0]
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    np.testing.assert_allclose(our_scores, their_scores, atol=0.01)
