import xploss
from tests.support.case import Case


def ssim(loss, x, y):
    """From the paper, with each window cut out."""
    taps = x.new_tensor(range(loss.window)).sub(loss.window // 2).div(loss.sigma).square().div(-2)
    weights = (taps[:, None] + taps).flatten().softmax(0)
    x, y = (z.unfold(1, loss.window, 1).unfold(2, loss.window, 1).flatten(-2) for z in (x, y))
    (a, b), (c1, c2) = (
        (x @ weights, y @ weights),
        ((k * loss.data_range) ** 2 for k in (0.01, 0.03)),
    )
    x, y = x - a[..., None], y - b[..., None]
    luminance = (2 * a * b + c1) / (a**2 + b**2 + c1)
    structure = (2 * (x * y) @ weights + c2) / ((x**2 + y**2) @ weights + c2)
    return 1 - (luminance * structure).mean((1, 2, 3))


FILTERED = "it is a loop of filters"
CASES = [
    Case(
        xploss.SSIMLoss(4.0, 3, 0.75),
        None,
        shape=(3, 5, 6, 2),
        definition=ssim,
        unusual=True,
        cannot=dict.fromkeys(["bound", "derive", "kernel", "dask"], FILTERED)
        | {"hessian": "torch and JAX give it", "any shape": "it takes only images"}
        | {"limit": "a window with an infinite pixel has no variance"},
    )
]
