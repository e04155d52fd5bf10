"""The mathematics of one tile of scores, for the dense and the routed kernels alike.

A running softmax is `(values, total, running_max)`: the weighted sum of values and the sum of
weights, both relative to `2 ** running_max`. Kernels work in base 2, as the hardware does.
"""

import math

import triton.language as tl

from zoo.kernels.triton_backend.tiles import accumulate, added, inlined, inner, scaled, zeros

LOG2_E = tl.constexpr(math.log2(math.e))


@inlined
def empty_total_and_max(ROWS: tl.constexpr):
    # The running max is finite, so that a row which has met no key yet makes no NaN.
    return tl.full((ROWS,), 0.0, tl.float32), tl.full((ROWS,), -1e38, tl.float32)


@inlined
def empty_softmax(v, ROWS: tl.constexpr):
    total, running_max = empty_total_and_max(ROWS)
    return zeros(v, ROWS), total, running_max


@inlined
def online_softmax(total, running_max, products, visible, scale, KEY_AXIS: tl.constexpr):
    """A tile's weights, the factor that rescales earlier ones, the new total and running max."""
    scale *= LOG2_E
    products = tl.where(visible, products, -float("inf"))
    new_max = tl.maximum(running_max, tl.max(products, KEY_AXIS) * scale)
    weights = tl.exp2(products * scale - tl.expand_dims(new_max, KEY_AXIS))
    rescale = tl.exp2(running_max - new_max)
    return weights, rescale, total * rescale + tl.sum(weights, KEY_AXIS), new_max


@inlined
def absorb_keys(softmax, q, k, v, visible, scale):
    """Extend a running softmax by a tile of keys and values. `scale` is positive."""
    values, total, running_max = softmax
    weights, rescale, total, running_max = online_softmax(
        total, running_max, inner(q, k), visible, scale, 1
    )
    return accumulate(scaled(values, rescale[:, None]), weights, v), total, running_max


@inlined
def absorb_result(softmax, out, lse):
    """Extend a running softmax by a `finished` one over other keys."""
    values, total, running_max = softmax
    new_max = tl.maximum(running_max, lse)
    rescale, weight = tl.exp2(running_max - new_max), tl.exp2(lse - new_max)
    values = added(scaled(values, rescale[:, None]), scaled(out, weight[:, None]))
    return values, total * rescale + weight, new_max


@inlined
def finished(softmax):
    """The output, and the log-sum-exp in base 2."""
    values, total, running_max = softmax
    return scaled(values, 1 / total[:, None]), running_max + tl.log2(total)


@inlined
def normaliser_and_lse(total, running_max):
    """`1 / total` and the natural log-sum-exp: 1 and minus infinity for a row without keys."""
    divisor = tl.where(total == 0, 1.0, total)
    lse = (running_max + tl.log2(divisor)) / LOG2_E
    return 1 / divisor, tl.where(total == 0, -float("inf"), lse)


@inlined
def weights_and_d_scores(products, d_weights, lse, delta, visible, scale):
    """The softmax's weights, and dS, the scaled scores' gradient. Either side may be the rows."""
    weights = tl.where(visible, tl.exp2(products * (scale * LOG2_E) - lse), 0.0)
    return weights, weights * (d_weights - delta)
