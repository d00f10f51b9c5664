"""What the kernels share.

One rule keeps every kernel free of races: within a launch, no address is both read and written,
and none is written twice. So results go to fresh tensors, and nothing needs a barrier or an atomic.

From Hopper on, a kernel starts while those before it still run. So each must call `await_inputs`,
and before that may only load weights.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

# Up to here a product is bound by reading its weights, so many small blocks of plain multiply-adds
# should beat tensor cores, whose tiles have at least 16 rows.
FEW_ROWS = 8
# From here on there are enough rows to fill a GPU with large tiles.
MANY_ROWS = 512


def tile_size(size: int, largest: int) -> int:
    """A power of two that covers `size` if `largest` allows, and that tensor cores accept."""
    return min(max(triton.next_power_of_2(size), 16), largest)


class ProductTiles(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    n_warps: int
    n_stages: int = 3

    def grid(self, n_rows: int, n_outputs: int) -> tuple[int]:
        return (triton.cdiv(n_rows, self.rows) * triton.cdiv(n_outputs, self.outputs),)


def product_tiles(
    n_rows: int, n_outputs: int, n_inputs: int, whole_rows: bool = False, half: bool = False
) -> ProductTiles:
    if n_rows <= FEW_ROWS:
        # A block for each row has the least to do, but each row then reads the weights again.
        rows = 4 if n_rows > 1 and n_outputs * n_inputs > 2**17 else 1
        inputs = tile_size(n_inputs, 4096)
        return ProductTiles(rows, tile_size(n_outputs, max(4096 // inputs, 2)), inputs, 8)
    if n_rows < MANY_ROWS:
        inputs = tile_size(n_inputs, 128 if whole_rows else 64)
        outputs = tile_size(n_outputs, 32 if inputs > 32 else 128)
        return ProductTiles(16, outputs, inputs, 8 if inputs > 64 else 4)
    if half and whole_rows and n_inputs <= 128:
        return ProductTiles(32, tile_size(n_outputs, 64), tile_size(n_inputs, 128), 4)
    return ProductTiles(128, tile_size(n_outputs, 64), tile_size(n_inputs, 32), 8)


def launch_options(tiles: Any = None) -> dict[str, int]:
    """The keywords of a launch. The field `rows` of `tiles` becomes `tile_rows`, and so on."""
    sizes = tiles._asdict() if tiles else {}
    return {
        "num_warps": sizes.pop("n_warps", 4),
        "num_stages": sizes.pop("n_stages", 1),
        "enable_fp_fusion": True,  # Triton's releases differ on the default
        "launch_pdl": cuda_capability_geq(9),
    } | {f"tile_{name}": size for name, size in sizes.items()}


def as_parts(source: Tensor) -> Tensor:
    """[rows, width] is a sum of one part. The MLP kernel returns [parts, rows, width]."""
    return source if source.ndim == 3 else source[None]


@triton.jit
def await_inputs() -> None:
    """Lets the next kernel start, and waits until all earlier ones have ended."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def block_range(block: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """In 64 bits, since an index times a stride can pass 2^31."""
    return block.to(tl.int64) * size + tl.arange(0, size)


@triton.jit
def find_ring(
    bounds_ptr: tl.tensor, cache_row: tl.tensor, head: tl.tensor, n_heads: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first slot and the size of a head's ring: see `decode_attention.Rings`."""
    first = tl.load(bounds_ptr + head)
    return cache_row * tl.load(bounds_ptr + n_heads) + first, tl.load(bounds_ptr + head + 1) - first


@triton.jit
def load_sum(
    pointers: tl.tensor, mask: tl.tensor, part_stride: tl.tensor, n_parts: tl.constexpr
) -> tl.tensor:
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, n_parts):
        total += tl.load(pointers + part * part_stride, mask, 0.0)
    return total


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """total [M, N] + a [M, K] @ b [N, K].T, summed in float32."""
    if a.shape[0] == 1:
        total += tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)[None, :]
    elif a.shape[0] < 16:  # `reshape` keeps the layout of b's load, where indexing would not
        b = tl.reshape(b.to(tl.float32), (1, b.shape[0], b.shape[1]))
        total += tl.sum(b * tl.reshape(a.to(tl.float32), (a.shape[0], 1, a.shape[1])), 2)
    elif b.dtype == tl.float32:  # the default, one TF32 product, is only good to 1e-3
        total = tl.dot(a.to(tl.float32), tl.trans(b), total, input_precision="tf32x3")
    elif a.dtype == b.dtype:
        total = tl.dot(a, tl.trans(b), total)
    else:
        # The rounded `a` is in registers. If the product accumulated into `total`, Triton 3.6 would
        # overwrite them before it ends. Triton turns a sum into that, but not a difference.
        total -= tl.dot((-a).to(b.dtype), tl.trans(b))
    return total


@triton.jit
def online_softmax(
    peak: tl.tensor,  # [1, 1], the highest score so far
    mass: tl.tensor,  # [1, 1], the sum of exp(score - peak)
    mixed: tl.tensor,  # [1, width], the values summed with those weights
    scores: tl.tensor,  # [keys, 1]
    values: tl.tensor,  # [keys, width]
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Updates one query's peak, mass and mixed values with a further tile of keys."""
    higher = tl.maximum(peak, tl.max(scores, 0, keep_dims=True))
    weights, decay = tl.exp(scores - higher), tl.exp(peak - higher)
    mass = mass * decay + tl.sum(weights, 0, keep_dims=True)
    return higher, mass, mixed * decay + tl.sum(weights * values, 0)[None, :]


@triton.jit
def normalise(x: tl.tensor, inside: tl.tensor, width: tl.constexpr, eps: tl.constexpr) -> tl.tensor:
    """Each row of x [M, tile], which is zero where `inside` [1, tile] is false."""
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / width, 0.0)
    return centred * tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / width + eps)


@triton.jit
def scale_and_shift(
    x: tl.tensor, gain_ptr: tl.tensor, bias_ptr: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if gain_ptr is not None:
        x = x * tl.load(gain_ptr + columns, inside, 0.0) + tl.load(bias_ptr + columns, inside, 0.0)
    return x


@triton.jit
def activate(x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == "relu":
        x = tl.where(x < 0, 0.0, x)  # unlike `maximum`, this lets a NaN through to be reported
    elif kind == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif kind == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif kind == "tanh":
        x = 2 / (1 + tl.exp(-2 * x)) - 1
    elif kind == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif kind == "silu":
        x = x / (1 + tl.exp(-x))
    else:
        tl.static_assert(kind == "identity")
    return x
