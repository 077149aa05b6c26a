"""For each operator that inference knows, a maker of random nodes.

A maker takes a `Draw` and gives a `Case`. It need not always be valid: one that onnxruntime
refuses is passed over.
"""

import random

import numpy as np
from onnx import TensorProto as T
from onnx import numpy_helper

from lnfuse_onnx.infer.onnx_shapes import ELEMENTWISE

EDGES = [0.0, -0.0, 0.1, 0.5, -0.5, 1, 1.5, 2.5, -3.7, 7, 8, 127.9, 200, 500, 2049, 7e4, 1e-8, 3e9]
TYPES = [T.FLOAT, T.DOUBLE, T.FLOAT16, T.BFLOAT16, T.INT64, T.INT32, T.INT8, T.UINT8, T.BOOL]
NARROW = [T.FLOAT8E4M3FN, T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2, T.FLOAT8E5M2FNUZ, T.INT4, T.UINT4]
NUMBERS = (np.float32, np.float16, np.float64, np.int64, np.int32)


class Case:
    def __init__(self, *inputs, outputs=1, opset=21, **attributes):
        self.inputs, self.outputs, self.opset = inputs, outputs, opset
        self.attributes = {name: value for name, value in attributes.items() if value is not None}


class Draw(random.Random):
    def pick(self, *options):
        return self.choice(options)

    def some(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def shape(self, least=0, most=3):
        return self.some(self.randint(least, most), 1, 3)

    def data(self, shape, dtype=np.float32):
        kind = np.dtype(dtype).kind
        if kind == "f":
            items = [self.uniform(-4, 4) for _ in range(int(np.prod(shape)))]
        else:
            items = self.some(
                int(np.prod(shape)), -5 if kind == "i" else 0, 1 if kind == "b" else 5
            )
        return np.array(items, dtype).reshape(shape)

    def tensor(self, least=0, most=3):
        return self.data(self.shape(least, most), self.pick(np.float32, np.int64))

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick(dim, dim, 1) for dim in shape[self.randint(0, len(shape)) :]]

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def axes(self, rank, least=1):
        chosen = self.sample(range(rank), self.randint(least, rank))
        return [axis - self.pick(0, rank) for axis in chosen]


def ints(items):
    return np.array(items, np.int64)


def floats(items):
    return np.array(items, np.float32)


def unary(*types, least=0, opset=21):
    return lambda d: Case(d.data(d.shape(least), d.choice(types or [np.float32])), opset=opset)


def broadcasting(types=NUMBERS, counts=(2,)):
    def make(d):
        shape, dtype = d.shape(), d.choice(types)
        return Case(*(d.data(d.narrowed(shape), dtype) for _ in range(d.choice(counts))))

    return make


def power(d):
    base = d.data(d.shape(), d.pick(np.float32, np.int64, np.int32))
    return Case(base, d.pick(floats(0.5), floats(2), floats(-1), ints(3), ints(-2), ints(27)))


def where(d):
    shape = d.shape()
    return Case(*(d.data(d.narrowed(shape), dtype) for dtype in (bool, np.int64, np.int64)))


def reduction(d):
    x = d.tensor(1)
    axes, keep = d.axes(x.ndim, 0), d.pick(0, 1, None)
    if d.pick(True, False):
        return Case(x, axes=axes or None, keepdims=keep, opset=11)
    return Case(x, d.pick(ints(axes), None), keepdims=keep, noop_with_empty_axes=d.pick(0, 1))


def cast_source(d):
    items = [d.choice([*EDGES, np.inf, np.nan]) * d.pick(1, -1) for _ in range(d.randint(1, 2))]
    with np.errstate(all="ignore"):
        source = np.array(items).astype(d.choice([*NUMBERS, np.uint8, bool]))
    return source.astype(str).astype(object) if d.random() < 0.05 else source


def cast(d):
    to = d.choice([*TYPES, *NARROW, T.STRING])
    return Case(cast_source(d), to=to, saturate=d.pick(0, 1) if to in NARROW[:4] else None)


def reshape(d):
    x = d.tensor(1)
    target = d.pick(list(x.shape), d.sample(x.shape, x.ndim), [x.size], [x.shape[0], 1, -1])
    for special in d.sample([0, -1], d.randint(0, 2)):
        target[d.randrange(len(target))] = special
    return Case(x, ints(target), allowzero=d.pick(None, None, 1))


def with_axes(extra, least):
    def make(d):
        x = d.data([d.pick(1, 1, 2) for _ in range(d.randint(1, 3))])
        axes = d.axes(x.ndim + extra, least)
        return d.pick(Case(x, ints(axes)), Case(x, axes=axes or None, opset=11), Case(x))

    return make


def concat(d):
    shape = d.shape(1)
    axis, parts = d.axis(len(shape)), []
    for _ in range(d.randint(1, 3)):
        shape[axis] = d.randint(0, 3)
        parts.append(d.data(shape, np.int64))
    return Case(*parts, axis=axis)


def slice_(d):
    x = d.tensor(1)
    axes = d.axes(x.ndim)
    bounds = [*range(-4, 5), 2**31 - 1, 2**63 - 1, -(2**63)]
    starts, ends = ([d.choice(bounds) for _ in axes] for _ in range(2))
    if d.random() < 0.2:
        return Case(x, starts=starts, ends=ends, axes=axes, opset=9)
    steps = ints([d.pick(1, 2, -1, -2) for _ in axes])
    return Case(x, ints(starts), ints(ends), d.pick(ints(axes), None), d.pick(steps, None))


def gather(d):
    x = d.tensor(1)
    return Case(x, d.data(d.shape(0, 2), np.int64) % 2 - 1, axis=d.axis(x.ndim))


def expand(d):
    shape = d.shape()
    return Case(d.data(d.narrowed(shape)), ints(d.narrowed(shape)))


def on_tensor(make, least=1):
    return lambda d: make(d, d.data(d.shape(least, max(3, least))))


def range_(d):
    dtype = d.pick(np.int64, np.int32, np.float32)
    return Case(*(np.array(n, dtype) for n in (d.randint(-3, 3), d.randint(-6, 6), d.pick(1, -2))))


def resize(d):
    x = d.data([d.randint(1, 2), 2, d.pick(3, 5, 10), d.pick(7, 10, 20)])
    scales = floats([1, 1, *(d.pick(0.7, 0.9, 1 / 3, 0.5, 1, 1.1, 2, 3) for _ in range(2))])
    sizes = ints([*x.shape[:2], *d.some(2, 1, 9)])
    policy = d.pick("stretch", "not_larger", "not_smaller")
    region = floats([0, 0, 0.2, 0.2, 1, 1, 0.7, 0.7])
    return d.pick(
        Case(x, scales, opset=10),
        Case(x, floats([]), floats([]), sizes, opset=11),
        Case(x, None, scales, opset=d.pick(13, 19)),
        Case(x, None, scales[2:], axes=[3, 2]),
        Case(x, None, None, sizes[2:], axes=[2, 3], keep_aspect_ratio_policy=policy),
        Case(x, region, scales, coordinate_transformation_mode="tf_crop_and_resize"),
    )


def upsample(d):
    x, scales = d.data([1, 2, 10, 3]), [1.0, 1.0, d.pick(1.3, 1.9, 2.0), d.pick(1.5, 3.0)]
    return d.pick(Case(x, scales=scales, opset=7), Case(x, floats(scales), opset=9))


def einsum(d):
    equations = ["bij,bjk->bik", "...ij,...jk->...ik", "ij,jk", "b...c,b...c->b...", "ii->i"]
    equation = d.choice([*equations, "...j,...j", "ba", "aB", "i,j -> ji", "bi,bi->"])
    lengths = {label: d.randint(2, 3) for label in "abcijkB."}
    terms = equation.split("->")[0].strip().replace("...", "." * d.randint(0, 2)).split(",")
    shapes = ([d.pick(1, lengths[label], lengths[label]) for label in term] for term in terms)
    return Case(*map(d.data, shapes), equation=equation)


def window(d, spatial):
    padding = d.pick(None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID")
    return {
        "kernel_shape": d.some(spatial, 1, 4),
        "strides": d.pick(None, d.some(spatial, 1, 3)),
        "dilations": d.pick(None, d.some(spatial, 1, 2)),
        "pads": None if padding else d.pick(None, d.some(2 * spatial, 0, 2)),
        "auto_pad": padding,
    }


def image(d, channels, dtype=np.float32):
    return d.data([d.randint(1, 2), channels, *d.some(d.randint(1, 2), 1, 9)], dtype)


def pool(d):
    x = image(d, 2)
    return Case(x, ceil_mode=d.pick(0, 1), opset=d.pick(12, 19, 22), **window(d, x.ndim - 2))


def conv(dtype, arrange=lambda x, w: (x, w)):
    def make(d):
        x, group = image(d, 2, dtype), d.pick(1, 2)
        given = window(d, x.ndim - 2)
        w = d.data([4, 2 // group, *given["kernel_shape"]], dtype)
        return Case(*arrange(x, w), group=group, opset=d.pick(11, 22), **given)

    return make


def conv_transpose(d):
    x = image(d, 2)
    spatial = x.ndim - 2
    given = window(d, spatial)
    given["output_padding"] = d.pick(None, d.some(spatial, 0, 1))
    given["output_shape"] = d.pick(None, None, d.some(spatial, 2, 9))
    w = d.data([2, 3, *given["kernel_shape"]])
    return Case(x, w, group=d.pick(1, 2), opset=d.pick(10, 11, 22), **given)


def deform_conv(d):
    (height, width), stride = d.some(2, 3, 7), d.pick(1, 2)
    offsets = d.data([2, 8, (height - 2) // stride + 1, (width - 2) // stride + 1])
    return Case(d.data([2, 2, height, width]), d.data([3, 2, 2, 2]), offsets, strides=[stride] * 2)


def quantised(x, w):
    scale, zero = floats(0.5), np.uint8(1)
    return x, scale, zero, w, scale, zero, scale, zero


def product(dtype, arrange=lambda x, w: (x, w)):
    def make(d):
        batch, (m, k, n) = d.shape(0, 2), d.some(3, 1, 3)
        left = d.pick([*d.narrowed(batch), m, k], [*batch, m, k], [k])
        right = d.pick([*d.narrowed(batch), k, n], [k, n], [k])
        return Case(*arrange(d.data(left, dtype), d.data(right, dtype)))

    return make


def gemm(d):
    (m, k, n), (flip_a, flip_b) = d.some(3, 1, 4), d.some(2, 0, 1)
    a, b = d.data([k, m] if flip_a else [m, k]), d.data([n, k] if flip_b else [k, n])
    return Case(a, b, d.data(d.narrowed([m, n])), transA=flip_a, transB=flip_b)


def recurrent(gates, outputs):
    def make(d):
        ways, hidden, x = d.pick(1, 2), d.randint(1, 3), d.data(d.shape(3))
        w, r = (d.data([ways, gates * hidden, n]) for n in (x.shape[2], hidden))
        direction = "bidirectional" if ways == 2 else d.pick("forward", "reverse")
        return Case(x, w, r, outputs=outputs, hidden_size=hidden, direction=direction)

    return make


def attention(d):
    batch, queries, keys, width = d.some(4, 1, 3)
    shapes = [(queries, 4), (keys, 4), (keys, width)]
    if d.pick(True, False):
        return Case(*(d.data([batch, 2, *shape]) for shape in shapes), opset=23)
    inputs = (d.data([batch, length, 2 * size]) for length, size in shapes)
    return Case(*inputs, q_num_heads=2, kv_num_heads=2, opset=23)


def rotary(d):
    batch, length = d.some(2, 1, 3)
    angles = d.data([batch, length, 2])
    return Case(d.data([batch, 2, length, 4]), angles, angles, opset=23)


def pad(d, x):
    axes = d.pick(None, d.axes(x.ndim))
    pads = d.some(2 * (len(axes) if axes else x.ndim), -1, 2)
    if axes:
        return Case(x, ints(pads), None, ints(axes))
    return d.pick(Case(x, ints(pads), opset=d.pick(11, 21)), Case(x, pads=pads, opset=10))


def split(d):
    parts, shape = d.some(d.randint(1, 3), 1, 3), d.shape(1)
    axis = d.axis(len(shape))
    shape[axis] = sum(parts)
    x, common = d.data(shape), {"axis": axis, "outputs": len(parts)}
    return d.pick(
        Case(x, ints(parts), opset=d.pick(13, 18), **common),
        Case(x, num_outputs=len(parts), **common),
        Case(x, split=d.pick(parts, None), opset=11, **common),
    )


def zeros(*shape):
    return np.zeros(shape, np.int64)


def per_channel(count, **attributes):
    return on_tensor(lambda d, x: Case(x, *[d.data(x.shape[1:2])] * count, **attributes), 3)


def last_axes(opset):
    def make(d, x):
        axis = d.axis(x.ndim)
        return Case(x, d.data(x.shape[axis:]), axis=axis, opset=opset)

    return on_tensor(make)


def dequantize(d):
    x = d.data(d.shape(0, 1), d.pick(np.int8, np.uint8))
    return Case(x, floats(d.random()), d.pick(None, d.data([], x.dtype)))


def bits(d):
    x, n = d.data([*d.shape(1, 2), 16]), d.randint(1, 3)
    return Case(x, d.data([n, 1, 8], np.uint8), d.data([n]), K=16, N=n, bits=4, block_size=16)


def rows(d):
    return d.data([*d.some(2, 1, 3), 16])


def grouped_attention(d):
    x = rows(d)
    batch, length = x.shape[:2]
    lengths = np.full(batch, length - 1, np.int32), np.int32(length)
    pair = x[..., :8]
    return Case(x, pair, pair, None, None, *lengths, num_heads=2, kv_num_heads=1, outputs=3)


def skip(d, x):
    return Case(x, d.pick(x, x[:1]), d.data(x.shape[-1:]), epsilon=1e-5)


MAKERS = {
    **dict.fromkeys(ELEMENTWISE, unary(least=1)),
    **dict.fromkeys(["Erf", "Log", "Relu", "Sigmoid", "Tanh", "Clip", "Size"], unary()),
    **dict.fromkeys(["Exp", "Reciprocal", "Sqrt"], unary(*NUMBERS[:3])),
    **dict.fromkeys(["Abs", "Neg", "Identity"], unary(*NUMBERS)),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Equal"], broadcasting()),
    **dict.fromkeys(["Greater", "GreaterOrEqual", "Less", "LessOrEqual"], broadcasting()),
    **dict.fromkeys(["Max", "Min"], broadcasting(counts=(1, 2, 3))),
    **dict.fromkeys(["Sum", "Mean"], broadcasting([np.float32], (1, 2, 3))),
    **dict.fromkeys(["And", "Or", "Xor"], broadcasting([bool])),
    **{f"Reduce{kind}": reduction for kind in ("Mean", "Sum", "SumSquare", "L1", "L2")},
    **{f"Reduce{kind}": reduction for kind in ("Max", "Min", "Prod", "LogSum", "LogSumExp")},
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], pool),
    **dict.fromkeys(["GlobalAveragePool", "GlobalMaxPool"], lambda d: Case(image(d, 2))),
    **dict.fromkeys(
        ["ArgMax", "ArgMin"],
        on_tensor(lambda d, x: Case(x, axis=d.axis(x.ndim), keepdims=d.pick(0, 1))),
    ),
    **dict.fromkeys(["BitwiseAnd", "BitwiseOr", "BitwiseXor"], broadcasting([np.int32])),
    **dict.fromkeys(["RandomNormal", "RandomUniform"], lambda d: Case(shape=d.shape(1))),
    "Attention": attention,
    "BatchNormalization": per_channel(4),
    "Bernoulli": unary(least=1),
    "BitShift": lambda d: Case(*broadcasting([np.uint8])(d).inputs, direction="LEFT"),
    "BitwiseNot": unary(np.int32),
    "Cast": cast,
    "CastLike": lambda d: Case(cast_source(d), d.data([1], d.choice(NUMBERS))),
    "CenterCropPad": on_tensor(lambda d, x: Case(x, ints(d.some(x.ndim, 1, 4)))),
    "Col2Im": lambda d: Case(d.data([d.randint(1, 2), 4, 4]), ints([3, 3]), ints([2, 2])),
    "Compress": on_tensor(lambda d, x: Case(x, np.ones(1, bool), axis=d.pick(None, 0, -1))),
    "Concat": concat,
    "ConstantOfShape": lambda d: Case(
        ints(d.shape()), value=d.pick(None, numpy_helper.from_array(d.data([1], d.choice(NUMBERS))))
    ),
    "Conv": conv(np.float32),
    "ConvInteger": conv(np.uint8),
    "ConvTranspose": conv_transpose,
    "CumSum": on_tensor(lambda d, x: Case(x, ints(d.axis(x.ndim)))),
    "DFT": lambda d: Case(d.data([*d.shape(2), 1]), onesided=d.pick(0, 1), opset=d.pick(17, 20)),
    "DeformConv": deform_conv,
    "DepthToSpace": lambda d: Case(d.data([2, d.pick(4, 8), *d.some(2, 1, 3)]), blocksize=2),
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": on_tensor(lambda d, x: Case(x, outputs=3)),
    "Einsum": einsum,
    "Expand": expand,
    "EyeLike": lambda d: Case(d.data(d.some(2, 1, 3))),
    "Flatten": on_tensor(lambda d, x: Case(x, axis=d.randint(-x.ndim, x.ndim))),
    "GRU": recurrent(3, 2),
    "Gather": gather,
    "GatherElements": on_tensor(lambda d, x: Case(x, zeros(d.randint(1, 4), *x.shape[1:]))),
    "GatherND": on_tensor(
        lambda d, x: Case(x, zeros(len(x), 2, d.randint(1, 2)), batch_dims=d.pick(0, 1)), 2
    ),
    "Gemm": gemm,
    "GlobalLpPool": lambda d: Case(image(d, 2)),
    "GridSample": on_tensor(lambda d, x: Case(x, d.data([len(x), *d.some(2, 1, 4), 2])), 4),
    "GroupNormalization": per_channel(2, num_groups=1),
    "InstanceNormalization": per_channel(2),
    "LRN": on_tensor(lambda d, x: Case(x, size=3), 4),
    "LSTM": recurrent(4, 3),
    "LayerNormalization": last_axes(17),
    "MatMul": product(np.float32),
    "MatMulInteger": product(np.uint8),
    "MaxUnpool": on_tensor(lambda d, x: Case(x, zeros(*x.shape), kernel_shape=[2]), 3),
    "MeanVarianceNormalization": on_tensor(lambda d, x: Case(x), 4),
    "Mod": broadcasting([np.int64]),
    "NonMaxSuppression": lambda d: Case(d.data([1, 3, 4]), d.data([1, 2, 3]), ints([2])),
    "NonZero": unary(least=1),
    "LpNormalization": unary(least=1, opset=13),
    "Not": unary(bool),
    "OneHot": lambda d: Case(zeros(*d.shape(1)), ints(3), floats([0, 1]), axis=d.axis(2)),
    "PRelu": on_tensor(lambda d, x: Case(x, d.data(d.narrowed(x.shape)))),
    "Pad": on_tensor(pad),
    "Pow": power,
    "QLinearConv": conv(np.uint8, quantised),
    "QLinearMatMul": product(np.uint8, quantised),
    "QuantizeLinear": on_tensor(lambda d, x: Case(x, floats(0.5), d.pick(None, np.int8(0)))),
    "RMSNormalization": last_axes(23),
    "RNN": recurrent(1, 2),
    "Range": range_,
    "Reshape": reshape,
    "Resize": resize,
    "ReverseSequence": on_tensor(lambda d, x: Case(x, zeros(x.shape[1]) + 1), 2),
    "RoiAlign": on_tensor(
        lambda d, x: Case(x, floats([[0, 0, 1, 1]] * 2), zeros(2), output_width=d.randint(1, 3)), 4
    ),
    "RotaryEmbedding": rotary,
    "STFT": lambda d: Case(d.data([2, d.randint(8, 12), 1]), ints(2), d.data([4])),
    "Scatter": on_tensor(lambda d, x: Case(x, zeros(1, *x.shape[1:]), x[:1], opset=9)),
    "ScatterElements": on_tensor(lambda d, x: Case(x, zeros(1, *x.shape[1:]), x[:1])),
    "ScatterND": on_tensor(lambda d, x: Case(x, zeros(1, 1), x[:1])),
    "Shape": on_tensor(lambda d, x: Case(x, start=d.randint(-4, 4), end=d.pick(None, -1, 2, 9))),
    "SimplifiedLayerNormalization": last_axes(13),
    "Slice": slice_,
    "Softmax": unary(least=1),
    "SpaceToDepth": lambda d: Case(d.data([*d.some(2, 1, 3), d.pick(2, 4), 6]), blocksize=2),
    "Split": split,
    "Squeeze": with_axes(0, 0),
    "Swish": unary(opset=24),
    "Tile": on_tensor(lambda d, x: Case(x, ints(d.some(x.ndim, 0, 3)))),
    "TopK": on_tensor(lambda d, x: Case(x, ints([d.pick(1, 2)]), axis=d.axis(x.ndim), outputs=2)),
    "Transpose": on_tensor(
        lambda d, x: Case(x, perm=d.pick(None, d.sample(range(x.ndim), x.ndim)))
    ),
    "Trilu": unary(least=2),
    "Unique": on_tensor(lambda d, x: Case(x, axis=d.pick(None, 0, -1), outputs=4)),
    "Unsqueeze": with_axes(1, 1),
    "Upsample": upsample,
    "Where": where,
    **{f"com.microsoft::{name}": unary(least=1) for name in ("FastGelu", "Gelu", "QuickGelu")},
    "com.microsoft::BiasGelu": on_tensor(lambda d, x: Case(x, d.data(x.shape[-1:]))),
    "com.microsoft::DynamicQuantizeMatMul": product(
        np.uint8, lambda x, w: (floats(x), w, floats(0.5))
    ),
    "com.microsoft::MatMulIntegerToFloat": product(
        np.uint8, lambda x, w: (x, w, floats(0.5), floats(0.5))
    ),
    "com.microsoft::Attention": lambda d: Case(
        rows(d), d.data([16, 12]), d.data([12]), num_heads=2
    ),
    "com.microsoft::GroupQueryAttention": grouped_attention,
    "com.microsoft::MultiHeadAttention": lambda d: Case(rows(d), *[rows(d)] * 2, num_heads=2),
    "com.microsoft::RotaryEmbedding": lambda d: Case(rows(d), ints([0]), *[d.data([4, 4])] * 2),
    "com.microsoft::DequantizeLinear": dequantize,
    "com.microsoft::QuantizeLinear": on_tensor(lambda d, x: Case(x, floats(0.5), np.uint16(0))),
    "com.microsoft::MatMulNBits": bits,
    "com.microsoft::SkipLayerNormalization": on_tensor(skip, 3),
    "com.microsoft::SkipSimplifiedLayerNormalization": on_tensor(skip, 3),
}
