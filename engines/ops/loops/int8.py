"""What comes before and after an int8 product.

A row goes through all of its steps while it is in the core's nearest cache. As array operations, each would be a
pass over memory, and together they would take two thirds as long as the products. A maximum is taken of
integers, because one of floats would be compiled to take them one at a time.
"""

import numpy as np

from engines.ops.loops import compiled

ZERO = 128
"""The unsigned byte that stands for 0."""

_LOG2_E = np.float32(np.log2(np.e))
_HALF, _ONE, _TINY = np.float32(0.5), np.float32(1), np.float32(1e-20)
_POWERS = tuple(np.array([0.9999289, 0.6932763, 0.2426047, 0.0550888], np.float32))
"""Of the polynomial that is within 1e-4 of 2 ** x, from -0.5 to 0.5."""
_GELU = tuple(np.array([1.5957691216, 0.0713548163], np.float32) * -_LOG2_E)


@compiled
def _exp2(x: np.float32) -> np.float32:
    """The C library's would be called for each element, and this is done eight or sixteen at a time."""
    x = min(max(x, np.float32(-100)), np.float32(100))
    whole = np.rint(x)
    rest, scale = x - whole, np.int32((np.int32(whole) + 127) << 23).view(np.float32)
    return scale * (_POWERS[0] + rest * (_POWERS[1] + rest * (_POWERS[2] + rest * _POWERS[3])))


@compiled
def _mix_quarters(x: np.ndarray, mixed: np.ndarray, first: int, size: int) -> None:
    """By a Hadamard matrix of order 4: orthogonal, and with all entries of one size. Unsigned indices go unchecked."""
    step = np.uint64(size)
    for a in range(np.uint64(first), np.uint64(first + size)):
        b, c, d = a + step, a + step + step, a + step + step + step
        half = _HALF * (x[a] + x[b] + x[c] + x[d])
        mixed[a], mixed[b], mixed[c], mixed[d] = half - x[a], half - x[b], half - x[c], half - x[d]


@compiled
def _rotate(row: np.ndarray, halfway: np.ndarray, rotated: np.ndarray) -> None:
    """Each channel is spread over 16."""
    if len(row) % 16:
        for at in range(len(row)):
            rotated[at] = row[at]
        return
    _mix_quarters(row, halfway, 0, len(row) // 4)
    for quarter in range(4):
        _mix_quarters(halfway, rotated, quarter * len(row) // 4, len(row) // 16)


@compiled
def rotated(rows: np.ndarray) -> np.ndarray:
    result, halfway = np.empty_like(rows), np.empty_like(rows[0])
    for index in range(len(rows)):
        _rotate(rows[index], halfway, result[index])
    return result


@compiled
def _peak(row: np.ndarray) -> np.float32:
    """The largest size. Sizes sort as their bits do."""
    bits, most = row.view(np.int32), np.int32(0)
    for at in range(len(bits)):
        most = max(most, np.int32(bits[at] & 0x7FFFFFFF))
    return np.int32(most).view(np.float32)


@compiled
def rotate_and_round(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bytes around ZERO, and each row's step."""
    rounded, steps = np.empty(rows.shape, np.uint8), np.empty(len(rows), np.float32)
    halfway, row = np.empty_like(rows[0]), np.empty_like(rows[0])
    for index in range(len(rows)):
        _rotate(rows[index], halfway, row)
        steps[index] = (_peak(row) + _TINY) / np.float32(127)
        gain, result = _ONE / steps[index], rounded[index]
        for at in range(len(row)):
            result[at] = np.int32(row[at] * gain + np.float32(ZERO + 0.5))
    return rounded, steps


@compiled
def centred(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows less their mean, and that mean."""
    result, mean = np.empty(rows.shape, np.float32), np.zeros(rows.shape[1], np.float32)
    for index in range(len(rows)):
        for at in range(len(mean)):
            mean[at] += rows[index, at]
    mean /= np.float32(len(rows))
    for index in range(len(rows)):
        for at in range(len(mean)):
            result[index, at] = rows[index, at] - mean[at]
    return result, mean


@compiled
def round_columns(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Signed bytes, and each column's step.

    Without VNNI, x86 adds each two neighbouring products in 16 bits. They cannot overflow if the two weights
    also add up to at most 128.
    """
    rounded, peaks = np.empty(rows.shape, np.int8), np.full(rows.shape[1], _TINY)
    for index in range(0, len(rows), 2):
        one, other = rows[index], rows[min(index + 1, len(rows) - 1)]
        for at in range(len(peaks)):
            peaks[at] = max(peaks[at], abs(one[at]), abs(other[at]), abs(one[at] + other[at]))
    gains = np.float32(127) / peaks
    for index in range(len(rows)):
        for at in range(len(peaks)):
            rounded[index, at] = np.int32(np.rint(rows[index, at] * gains[at]))
    return rounded, _ONE / gains


@compiled
def restore(
    sums: np.ndarray,
    row_steps: np.ndarray,
    steps: np.ndarray,
    bias: np.ndarray,
    with_gelu: bool,
    result: np.ndarray,
    column: int,
) -> None:
    """From a product's integers to floats, in `result` from this column on."""
    for index in range(len(sums)):
        row, y, row_step = sums[index], result[index, column:], row_steps[index]
        for at in range(len(row)):
            y[at] = np.float32(row[at]) * steps[at] * row_step + bias[at]
        if with_gelu:
            for at in range(len(row)):
                y[at] /= _ONE + _exp2(y[at] * (_GELU[0] + _GELU[1] * y[at] * y[at]))


@compiled
def round_softmax(sums: np.ndarray, row_steps: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From a product's integers to their softmax, as bytes from 0 up, and each row's step."""
    rounded, share_steps = np.empty(sums.shape, np.uint8), np.empty(len(sums), np.float32)
    scores = np.empty(sums.shape[1], np.float32)
    for index in range(len(sums)):
        row, shares, gain, most = sums[index], rounded[index], row_steps[index] * _LOG2_E, np.int32(-(2**31))
        for at in range(len(row)):
            scores[at] = np.float32(row[at]) * steps[at] * gain
            most = max(most, np.int32(scores[at] * np.float32(1024)))
        peak, mass = np.float32((most + 1) / 1024), np.float32(0)
        for at in range(len(row)):
            share = _exp2(scores[at] - peak) * np.float32(255)
            shares[at], mass = np.int32(share + _HALF), mass + share
        share_steps[index] = _ONE / mass
    return rounded, share_steps
