"""The loss and the gradients of the GIN for whole graphs, in one kernel.

Graphs do not touch each other, so a few at a time go forwards through all layers and straight back, while their rows
are in the cache. `models.graphs.network` is the same network in plain layers, and the tests compare the two.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu import dense, narrow_dense
from graphmill.kernels.cpu.activation import Activation, activate_rows
from graphmill.kernels.cpu.arithmetic import if_equal, if_less, row_at, total
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.narrow import COLUMN_NORM, quantize_columns
from graphmill.kernels.cpu.simd import LANES, VECTOR_BYTES, fma, load, splat, store
from graphmill.support.threads import parallel_ranges

SOFTMAX, SIGMOIDS, SQUARES = range(3)  # losses
_TILE_NODES, _GROUP_NODES, _MOST_GROUPS, _PRODUCT_ROWS = 232, 512, 16, 96
_EPSILON = 1e-5


class Weights(NamedTuple):
    """Or their gradients. A matrix has its bias as one more row."""

    input: Array  # [features + 1, width]
    layers: Array  # [layers, 2, width + 1, width]
    norms: Array  # [layers, 2, width]: gain and bias
    hidden: Array  # [3 * width + context + 1, width]
    out: Array  # [width + 1, outputs]


class Graphs(NamedTuple):
    starts: Array
    offsets: Array
    sources: Array  # Each edge is there both ways.
    x: Array
    context: Array
    shares: Array  # float32 [graphs]: what turns the mean into the scaled sum
    labels: Array  # float32 [graphs, 1]: a class or a number; or [graphs, outputs] of 0, 1 and -1 for unknown


class _Packed(NamedTuple):
    input: Array
    hidden: Array
    hidden_back: Array
    layers: Array  # [layers * 4, panels, width, LANES]: both weights, then both transposed
    scales: Array  # [layers * 4, 2, width], of 16-bit integers


class _Room(NamedTuple):
    kept: Array  # [layers * 4 + 3, nodes, width]: what each layer's gradient needs; and three to work in
    inverses: Array  # [layers, nodes], of the deviations
    pooled: Array  # [graphs, 3 * width + context]
    pooled_back: Array  # [graphs, 3 * width]
    head: Array  # [2, graphs, width]
    logits: Array
    wide: Array  # These are the weight gradients' own.
    narrow: tuple[Array, Array, Array, Array]


def suits(width: int) -> bool:
    return width % LANES == 0


def split(flat: Array, like: Weights) -> Weights:
    """Views of one array."""
    ends = np.cumsum([one.size for one in like]).tolist()
    return Weights(*(flat[end - one.size : end].reshape(one.shape) for one, end in zip(like, ends, strict=True)))


def loss_and_gradients(
    weights: Weights,
    graphs: Graphs,
    loss: int,
    dropout: float,
    keys: Array,
    narrow: bool,
    share: Callable[[int], slice],
) -> tuple[float, Array]:
    """Of a `share` of the groups of graphs: the sum of the losses, and each one's term of the mean's flat gradient.

    The groups depend on the sizes alone, so any number of threads or ranks rounds alike. `keys` are those of the
    masks: the layers', then the head's.
    """
    (layers, _, width), starts, count = weights.norms.shape, graphs.starts, len(graphs.starts) - 1
    nodes, narrow = int(starts[-1]), narrow and narrow_dense.suits(width, width)
    groups = min(_MOST_GROUPS, 2 * (1 + nodes // (4 * _GROUP_NODES)))
    each = -(-max(1, nodes) // (groups * _TILE_NODES))
    cuts = np.linspace(0, nodes, groups * each + 1)
    tiles = (starts[:-1] + starts[1:]).searchsorted(2 * cuts)  # A graph goes where its middle lies.
    tiles[-1] = count
    rows, most = max(1, int(np.diff(starts[tiles]).max())), int(np.diff(tiles).max())
    packed, numbers = _pack(weights, narrow), frozen(np.arange(max(nodes, count)))
    taken = range(groups)[share(groups)]
    sums, losses = buffers.empty((len(taken), sum(one.size for one in weights))), np.zeros(len(taken))
    given = Graphs(*map(frozen, graphs))

    def work(group: int, _: int) -> None:
        shapes = (4 * layers + 3, rows, width), (layers, rows), (most, len(weights.hidden) - 1), (most, 3 * width)
        shapes += (2, most, width), (weights.out.shape[1],), (width // LANES, 2 * _PRODUCT_ROWS, LANES)  # type: ignore[assignment]
        room = _Room(*map(buffers.empty, shapes), narrow_dense.gradient_room(width, width))  # type: ignore[call-arg, arg-type]
        sums[group].fill(0)
        own, mask = (
            tiles[taken[group] * each : (taken[group] + 1) * each + 1],
            Activation(True, float(dropout), np.uint64(0), numbers),
        )
        losses[group] = _tiles(weights, packed, given, own, loss, mask, keys, narrow, room, split(sums[group], weights))

    parallel_ranges(work, len(taken), 1)
    return float(losses.sum()), sums


def _pack(weights: Weights, narrow: bool) -> _Packed:
    layers, _, width = weights.norms.shape
    both, panels = buffers.empty((layers, 4, width, width)), buffers.empty((4 * layers, width // LANES, width, LANES))
    both[:, :2], both[:, 2:] = weights.layers[:, :, :width], weights.layers[:, :, :width].swapaxes(2, 3)
    scales = buffers.empty((4 * layers, 2, width))
    if narrow:
        _quantize(both.reshape(-1, width, width), panels, scales)
    else:
        panels[:] = both.reshape(-1, width, width // LANES, LANES).swapaxes(1, 2)
    heads = weights.input[:-1], weights.hidden[:-1], weights.hidden[: 3 * width].T
    return _Packed(dense.pack(heads[0]), dense.pack(heads[1]), dense.pack(heads[2]), panels, scales)


@kernel
def _quantize(weights: Array, panels: Array, scales: Array) -> None:
    width = weights.shape[1]
    for at in range(len(weights)):
        target = row_at(panels, at), VECTOR_BYTES, panels.strides[1]
        quantize_columns((row_at(weights, at), 4 * width), width, width, COLUMN_NORM, target, scales[at])


@kernel
def _tiles(
    weights: Weights,
    packed: _Packed,
    graphs: Graphs,
    tiles: Array,
    loss: int,
    mask: Activation,
    keys: Array,
    narrow: bool,
    room: _Room,
    sums: Weights,
) -> float:
    layers, width, total_loss = len(weights.norms), weights.norms.shape[2], 0.0
    scale, rectify, plain = (
        1 / (1 - mask.dropout),
        Activation(True, 0.0, mask.key, mask.nodes),
        Activation(False, 0.0, mask.key, mask.nodes),
    )
    for tile in range(len(tiles) - 1):
        low, high = tiles[tile], tiles[tile + 1]
        first, rows, count = graphs.starts[low], graphs.starts[high] - graphs.starts[low], high - low
        kept, x = room.kept, graphs.x[first : first + rows]
        h, g, spare = kept[4 * layers, :rows], kept[4 * layers + 1, :rows], kept[4 * layers + 2, :rows]

        _product(row_at(x, 0), x.shape[1], packed.input, packed.scales[0, 0], False, h)
        activate_rows(h, weights.input[-1], plain, 0, rows)
        for layer in range(layers):
            at = 4 * layer
            z, a, unit, out = kept[at, :rows], kept[at + 1, :rows], kept[at + 2, :rows], kept[at + 3, :rows]
            _add_neighbors(graphs.offsets, graphs.sources, first, h, z, False)
            _product(row_at(z, 0), width, packed.layers[at], packed.scales[at, 0], narrow, a)
            activate_rows(a, weights.layers[layer, 0, width], rectify, 0, rows)
            _product(row_at(a, 0), width, packed.layers[at + 1], packed.scales[at + 1, 0], narrow, unit)
            _normalise(unit, weights.layers[layer, 1, width], weights.norms[layer, 0], room.inverses[layer], out)
            activate_rows(
                out, weights.norms[layer, 1], Activation(True, mask.dropout, keys[layer], mask.nodes[first:]), 0, rows
            )
            for place in range(0, 4 * rows * width, VECTOR_BYTES):
                store(row_at(h, 0) + place, load(row_at(h, 0) + place) + load(row_at(out, 0) + place))

        pooled, back, embedded, g_embedded = (
            room.pooled[:count],
            room.pooled_back[:count],
            room.head[0, :count],
            room.head[1, :count],
        )
        _pool(graphs, low, h, pooled)
        _product(row_at(pooled, 0), pooled.shape[1], packed.hidden, packed.scales[0, 0], False, embedded)
        activate_rows(
            embedded, weights.hidden[-1], Activation(True, mask.dropout, keys[layers], mask.nodes[low:]), 0, count
        )
        total_loss += _losses(weights.out, embedded, graphs.labels, low, loss, scale, room.logits, sums.out, g_embedded)
        dense.add_weight_gradient(pooled, g_embedded, room.wide, sums.hidden, 0, count)
        _product(row_at(g_embedded, 0), width, packed.hidden_back, packed.scales[0, 0], False, back)
        _pool_backward(graphs, low, h, pooled, back, g)

        for layer in range(layers - 1, -1, -1):
            at = 4 * layer
            z, a, unit, out = kept[at, :rows], kept[at + 1, :rows], kept[at + 2, :rows], kept[at + 3, :rows]
            _normalise_backward(
                g, out, unit, weights.norms[layer, 0], room.inverses[layer], scale, sums.norms[layer], h
            )
            _weight_gradient(a, h, narrow, room, sums.layers[layer, 1])
            _product(row_at(h, 0), width, packed.layers[at + 3], packed.scales[at + 3, 0], narrow, spare)
            for place in range(0, 4 * rows * width, VECTOR_BYTES):
                store(
                    row_at(spare, 0) + place,
                    if_less(splat(0), load(row_at(a, 0) + place), load(row_at(spare, 0) + place), splat(0)),
                )
            _weight_gradient(z, spare, narrow, room, sums.layers[layer, 0])
            _product(row_at(spare, 0), width, packed.layers[at + 2], packed.scales[at + 2, 0], narrow, h)
            _add_neighbors(graphs.offsets, graphs.sources, first, h, g, True)  # The matrix is its own transpose.
        dense.add_weight_gradient(x, g, room.wide, sums.input, 0, rows)
    return total_loss


@kernel
def _product(x: int, inputs: int, panels: Array, scales: Array, narrow: bool, out: Array) -> None:
    for first in range(0, len(out), _PRODUCT_ROWS):
        source, rows = x + 4 * first * inputs, min(_PRODUCT_ROWS, len(out) - first)
        if narrow:
            narrow_dense.multiply_tile(source, rows, inputs, (panels, scales), row_at(out, first), out.shape[1])
        else:
            dense.multiply_tile(source, rows, inputs, panels, row_at(out, first), out.shape[1])


@kernel
def _weight_gradient(x: Array, gradient: Array, narrow: bool, room: _Room, sums: Array) -> None:
    if narrow:
        left, left_scales, panels, scales = room.narrow
        narrow_dense.add_weight_gradient(x, gradient, left, left_scales, panels, scales, sums)
    else:
        dense.add_weight_gradient(x, gradient, room.wide, sums, 0, len(x))


@kernel
def _add_neighbors(offsets: Array, sources: Array, first: int, h: Array, out: Array, add: bool) -> None:
    """out = h + A @ h, or with `add` out += that. Row 0 is the node `first`."""
    for row in range(len(h)):
        start, stop = offsets[first + row], offsets[first + row + 1]
        for column in range(0, 4 * h.shape[1], VECTOR_BYTES):
            sums = load(row_at(h, row) + column)
            for entry in range(np.uint64(start), np.uint64(stop)):
                sums += load(row_at(h, sources[entry] - first) + column)
            store(row_at(out, row) + column, sums + load(row_at(out, row) + column) if add else sums)


@kernel
def _normalise(unit: Array, bias: Array, gain: Array, inverses: Array, out: Array) -> None:
    """Each row of `unit` plus `bias` gets mean 0 and deviation 1, in place. `out` is that times `gain`."""
    span, share = 4 * unit.shape[1], np.float32(1 / unit.shape[1])
    for row in range(len(unit)):
        at, sums, squares = row_at(unit, row), splat(0), splat(0)
        for column in range(0, span, VECTOR_BYTES):
            sums += load(at + column) + load(row_at(bias, 0) + column)
        mean = splat(total(sums) * share)
        for column in range(0, span, VECTOR_BYTES):
            centred = load(at + column) + load(row_at(bias, 0) + column) - mean
            store(at + column, centred)
            squares = fma(centred, centred, squares)
        inverses[row] = np.float32(1) / np.sqrt(total(squares) * share + np.float32(_EPSILON))
    for row in range(len(unit)):  # Apart, so that it does not wait for each root.
        for column in range(0, span, VECTOR_BYTES):
            values = load(row_at(unit, row) + column) * splat(inverses[row])
            store(row_at(unit, row) + column, values)
            store(row_at(out, row) + column, values * load(row_at(gain, 0) + column))


@kernel
def _normalise_backward(
    g: Array, output: Array, unit: Array, gain: Array, inverses: Array, scale: float, sums: Array, out: Array
) -> None:
    """From the gradient after dropout and ReLU to that before the norm. `sums` are the gain's and the bias's."""
    span, share = 4 * unit.shape[1], np.float32(1 / unit.shape[1])
    for row in range(len(unit)):
        plain, along, units, target = splat(0), splat(0), row_at(unit, row), row_at(out, row)
        for column in range(0, span, VECTOR_BYTES):
            passed = if_less(
                splat(0), load(row_at(output, row) + column), load(row_at(g, row) + column) * splat(scale), splat(0)
            )
            store(row_at(sums, 0) + column, fma(passed, load(units + column), load(row_at(sums, 0) + column)))
            store(row_at(sums, 1) + column, passed + load(row_at(sums, 1) + column))
            passed *= load(row_at(gain, 0) + column)
            store(target + column, passed)
            plain, along = plain + passed, fma(passed, load(units + column), along)
        plain, along = splat(total(plain) * share), splat(total(along) * share)
        for column in range(0, span, VECTOR_BYTES):
            store(
                target + column,
                (load(target + column) - fma(load(units + column), along, plain)) * splat(inverses[row]),
            )


@inline
def _span(graphs: Graphs, low: int, at: int) -> tuple[int, int]:
    """The rows of a tile's graph."""
    return graphs.starts[low + at] - graphs.starts[low], graphs.starts[low + at + 1] - graphs.starts[low]


@kernel
def _pool(graphs: Graphs, low: int, h: Array, pooled: Array) -> None:
    span = 4 * h.shape[1]
    for at in range(len(pooled)):
        start, stop = _span(graphs, low, at)
        for column in range(0, span, VECTOR_BYTES):
            sums, top = splat(0), splat(-np.inf if start < stop else 0)
            for row in range(start, stop):
                values = load(row_at(h, row) + column)
                sums, top = sums + values, if_less(top, values, values, top)
            mean, target = sums * splat(1 / max(1, stop - start)), row_at(pooled, at) + column
            store(target, mean)
            store(target + span, top)
            store(target + 2 * span, mean * splat(graphs.shares[low + at]))
        for column in range(graphs.context.shape[1]):
            pooled[at, 3 * h.shape[1] + column] = graphs.context[low + at, column]


@kernel
def _pool_backward(graphs: Graphs, low: int, h: Array, pooled: Array, back: Array, g: Array) -> None:
    """Of equal maxima, the first gets the gradient."""
    span = 4 * h.shape[1]
    for at in range(len(pooled)):
        start, stop = _span(graphs, low, at)
        for column in range(0, span, VECTOR_BYTES):
            source, top = row_at(back, at) + column, load(row_at(pooled, at) + span + column)
            each = fma(load(source + 2 * span), splat(graphs.shares[low + at]), load(source)) * splat(
                1 / max(1, stop - start)
            )
            left = load(source + span)
            for row in range(start, stop):
                won = if_equal(load(row_at(h, row) + column), top, left, splat(0))
                store(row_at(g, row) + column, each + won)
                left -= won


@kernel
def _losses(
    weight: Array,
    embedded: Array,
    labels: Array,
    low: int,
    loss: int,
    scale: float,
    logits: Array,
    sums: Array,
    g: Array,
) -> float:
    """The last layer, the loss, and the gradient before the ReLU and dropout of `embedded`."""
    width, outputs, found = embedded.shape[1], len(logits), 0.0
    for at in range(len(embedded)):
        top, powers = -np.inf, 0.0
        for output in range(outputs):
            value = weight[width, output]
            for column in range(width):
                value += embedded[at, column] * weight[column, output]
            logits[output], top = value, max(top, value)
        for output in range(outputs if loss == SOFTMAX else 0):
            powers += np.exp(logits[output] - top)
        for output in range(outputs):  # Each logit gives way to its gradient.
            logit, label = logits[output], labels[low + at, output if loss == SIGMOIDS else 0]
            if loss == SOFTMAX:
                found += top + np.log(powers) - logit if output == label else 0.0
                slope = np.exp(logit - top) / powers - (output == label)
            elif loss == SIGMOIDS:
                found += (label >= 0) * (max(logit, 0) - logit * label + np.log1p(np.exp(-abs(logit)))) / outputs
                slope = (label >= 0) * (1 / (1 + np.exp(-logit)) - label) / outputs
            else:
                found, slope = found + (logit - label) * (logit - label), 2 * (logit - label)
            logits[output] = slope / len(labels) if abs(slope) > 1e-12 or slope != slope else 0  # Subnormals are slow.
            sums[width, output] += logits[output]
        for column in range(width):
            value = np.float32(0)
            for output in range(outputs):
                sums[column, output] += embedded[at, column] * logits[output]
                value += weight[column, output] * logits[output]
            g[at, column] = value * scale if embedded[at, column] > 0 else 0
    return found
