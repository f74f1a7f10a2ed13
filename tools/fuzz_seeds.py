"""Write inputs for fuzz_kernel.c to start from: `python tools/fuzz_seeds.py FOLDER`.

`make aarch64` replays them too, so between them they must reach every vector loop.
"""

import itertools
import struct
import sys
from pathlib import Path

import numpy as np
from numcodecs import Blosc, blosc

from asyncslice.read import plan
from asyncslice.read.plan import CLASS, STEP, TYPES, Codec, plain_outputs, stack_header
from asyncslice.store.codec import chunk_codec, encode_chunk

PREAMBLE, RECIPE_END = struct.Struct("<4BH2B"), struct.Struct("<IH2B")
IS_FRAME, MIRRORED, TRANSPOSED, UNREADABLE = 1, 2, 4, 8

SHAPE = 2, 4, 36, 75  # Rows fill the widest vector loop and leave a rest.
TILES = [(36, 75), (16, 32), (20, 25), (40, 96)]
LABELS = [0, 1, 2, 17, 100, 130, 255]
CLASSES = np.array([*zip(LABELS, [0, 3, 1, 200, 20, 2, 7], strict=True), (300, 9), (1, 999)], CLASS)
POINTS = 3 * 4 * 5 * 4

IMAGE_FLAGS = [0, 0, plan.NEAREST, plan.AREA, plan.NEAREST_ALONG[0], plan.NEIGHBOURS]
LABEL_FLAGS = [plan.NEAREST, plan.BY_CLASS, plan.BY_CLASS | plan.MAP_WINNER]
MATRICES = {
    "crop": np.eye(3),
    "mirrored": -np.eye(3),
    "zoomed": np.diag([0.7, 1.6, 1.1]),
    "rotated": np.array([[1, 0, 0], [0, 0.8, 0.6], [0, -0.6, 0.8]]),
    "tilted": np.array([[0.9, 0.05, 0.03], [-0.1, 0.95, 0.2], [0.1, -0.2, 0.95]]),
}

rng = np.random.default_rng(0)


def pick(options):
    return options[rng.integers(len(options))]


def image(dtype, size=SHAPE[2:]):
    """A slice of a body amid air, whose rows have noise of every number of bits."""
    bits = np.arange(size[0])[:, None] % min(8 * dtype.itemsize + 1, 14)
    voxels = (rng.random(size) * 2.0**bits + np.arange(size[1]) % 50).astype(np.float32)
    voxels[:3] = voxels[:, :20] = voxels[:, -3:] = 0
    if dtype.kind != "f":
        return voxels.astype(np.int64).astype(dtype)
    if rng.integers(2):
        voxels.flat[rng.integers(voxels.size, size=8)] = [np.nan, np.inf, -np.inf, 1e-6] * 2
    return voxels.astype(dtype)


def label_map(dtype):
    """A slice of blocks of the LABELS, amid background."""
    voxels = rng.choice(LABELS, (6, 15)).repeat(6, axis=0).repeat(5, axis=1)
    voxels[:6] = voxels[:, :20] = 0
    return voxels.astype(dtype)


def stripes(dtype):
    """A slice whose rows repeat after each number of voxels, for matches at every distance."""
    rows = [np.resize(rng.integers(100, size=1 + row), SHAPE[3]) for row in range(SHAPE[2])]
    return np.array(rows).astype(dtype)


def recipe(codec, dtype, payload, shape=SHAPE, tile=None, flags=0, flipped_bit=0):
    ending = RECIPE_END.pack(len(payload), flags, 0, flipped_bit)
    return stack_header(codec, dtype, shape, tile) + ending + payload


def stack(voxels, compression):
    """A stack that repeats a slice, a little further along each time."""
    payload = voxels.tobytes()[voxels.itemsize :]
    if compression == "array":
        return recipe(Codec.VOXELS, voxels.dtype, payload, flags=pick([0, MIRRORED, TRANSPOSED]))
    return recipe(chunk_codec(compression, voxels.dtype), voxels.dtype, payload, tile=pick(TILES))


def output(dtype, matrix="crop", shape=(2, 12, 80), **members):
    """An output near the middle of the stack."""
    result = plain_outputs(1, shape, np.dtype(dtype))
    linear = MATRICES[matrix]
    centre = np.array(SHAPE[1:]) // 2 + rng.integers(-1, 2, 3) * [1, 9, 3]
    result["matrix"] = np.column_stack([linear, centre - linear @ (np.array(shape) // 2)])
    result["channel"] = rng.integers(SHAPE[0])
    result[["offset", "range", "low", "high"]] = 10, 300, 0, 1
    for name, value in members.items():
        result[name] = value
    return result


def vary_geometry(result):
    """Now and then bend an output, confine it to a box, or set it apart from cache lines."""
    if result["flags"] & plan.NEIGHBOURS:
        result["matrix"][0, 0, 1:3] = 0
    elif not rng.integers(5):
        result["points"] = pick([(4, 5, 4), (1, 4, 4)])
    if not rng.integers(5):
        result["box_start"], result["box_shape"] = (1, 5, 9), pick([(2, 20, 5), (0, 0, 0)])
    if not rng.integers(4):
        result["start"], result["plane_stride"] = 3, result["plane_stride"] + 5
    return result


def image_output(matrix):
    normalizing = pick([0, plan.NORMALIZE, plan.NORMALIZE, plan.NORMALIZE | plan.KEEP_ZEROS])
    slope, intercept = pick([(1, 0), (1, 0), (1, -24), (0.3, 1.7)])
    result = output(
        pick(["f4", "f4", "f4", "f2", "f8", *([] if normalizing else ["i2"])]),
        matrix,
        flags=pick(IMAGE_FLAGS) | normalizing,
        slope=slope,
        intercept=intercept,
        pad=pick([0, 0, -1]),
        first_step=rng.integers(7),
        step_count=pick([0, 0, 1, 2]),
    )
    return vary_geometry(result)


def label_output(matrix):
    first_class, class_count = pick([(0, 3), (0, 8), (0, 8), (8, 1)])
    flags = pick(LABEL_FLAGS) | pick([0, plan.MAP_CLASSES, plan.MAP_CLASSES])
    dtype = pick(["u1", "u1", "i2", "i8"])
    result = output(dtype, matrix, flags=flags, first_class=first_class, class_count=class_count)
    return vary_geometry(result)


def random_steps():
    """Steps of any kind, with values that every kind accepts."""
    steps = np.zeros(8, STEP)
    steps["kind"] = rng.integers(32, size=8)
    steps["seed"] = rng.integers(2**32, size=8)
    steps["values"] = rng.choice([0, 0.4, 0.7, 1, 1], (8, plan.STEP_VALUES))
    steps["values"][:, :2].sort()
    return steps


def seed(stacks, outputs, failing_allocation=0):
    """An input, with only those tables that its outputs use."""
    outputs = np.concatenate(outputs)
    steps = random_steps()[: np.max(outputs["first_step"] + outputs["step_count"])]
    classes = CLASSES[: np.max(outputs["first_class"] + outputs["class_count"])]
    points = rng.normal(0, 2, POINTS * outputs["points"].any()).astype(np.float32)
    tables = outputs, steps, classes, points
    preamble = PREAMBLE.pack(len(stacks), *map(len, tables), rng.integers(2), failing_allocation)
    return b"".join([preamble, *(table.tobytes() for table in tables), *stacks])


def plan_seeds():
    """Every type and codec under every matrix, as an image and as labels."""
    for dtype, compression in itertools.product(TYPES, ("array", "none", "lz4", "delta")):
        name = f"{dtype}-{compression}"
        for number in range(4 if dtype.name in ("int16", "uint16", "float32") else 1):
            outputs = [*map(image_output, MATRICES)]
            stacks = [stack(image(dtype), compression)]
            yield f"image-{name}-{number}", seed(stacks, outputs, rng.integers(40))
        for number in range(4 if dtype == np.uint8 else dtype.kind != "f"):
            outputs = [*map(label_output, MATRICES)]
            yield f"labels-{name}-{number}", seed([stack(label_map(dtype), compression)], outputs)


def cast_seeds():
    """From every type to every type."""
    for dtype in TYPES:
        outputs = [output(to, shape=(1, 8, 80)) for to in TYPES]
        yield f"casts-{dtype}", seed([stack(image(dtype), "none")], outputs)


def sample_seeds():
    """An image and its labels as in training, with each allocation failing in turn."""
    for number, matrix in enumerate([*MATRICES] * 6):
        dtype = np.dtype(pick(["i2", "f4"]))
        stacks = [stack(image(dtype), "lz4"), stack(label_map(np.dtype("u1")), "delta")]
        labels = label_output(matrix)
        labels["stack"] = 1
        outputs = [output("f4", matrix, flags=plan.NORMALIZE), image_output(matrix), labels]
        yield f"sample-{number}", seed(stacks, outputs, 1 + number)


def frame_seeds():
    """Frames for the fuzzer to damage: the kernel's own, and those that Blosc writes."""
    dtypes = map(np.dtype, ("u1", "i2", "f4", "i8"))
    compressions = "none", "lz4", "delta", "zstd", "blosc", "small-blocks"
    for dtype, compression, draw in itertools.product(dtypes, compressions, (image, stripes)):
        voxels = draw(dtype)[None]
        if compression in ("blosc", "small-blocks"):
            block_size = 0 if compression == "blosc" else 200
            codec, frame = Codec.BLOSC, Blosc("lz4", blocksize=block_size).encode(voxels)
        else:
            codec, frame = chunk_codec(compression, dtype), encode_chunk(voxels, compression)
        shape = 1, 1, *SHAPE[2:]
        stacks = [recipe(codec, dtype, frame, shape, flags=IS_FRAME)]
        outputs = [plain_outputs(1, shape[1:], dtype)]
        yield f"frame-{dtype}-{compression}-{draw.__name__}", seed(stacks, outputs)


def lz4_seeds():
    """One short LZ4 stream that is cut off at each byte, and one with too few block offsets."""
    stream = b"\xff\x01" + bytes(range(16)) + b"\x03\x00\x19" + b"\x40last"
    shape = 1, 1, 2, 32
    for size, block_size in *((size, 64) for size in range(len(stream) + 1)), (0, 1):
        header = struct.pack("<4B5I", 2, 1, 33, 1, 64, block_size, 24 + size, 20, size)
        stacks = [recipe(Codec.BLOSC, TYPES[0], header + stream[:size], shape, flags=IS_FRAME)]
        yield f"lz4-{size}-{block_size}", seed(stacks, [plain_outputs(1, shape[1:], TYPES[0])])


def edge_seeds():
    """Tiles that are very large or small, that do not compress, or that cannot be read."""
    for dtype, codec in itertools.product(TYPES[:3:2], (Codec.BLOSC, Codec.DELTA)):
        shape = 1, 1, 40, 600
        outputs = [plain_outputs(1, shape[1:], dtype)]
        for name, payload in ("wide", image(dtype).tobytes()), ("noise", rng.bytes(4001)):
            stacks = [recipe(codec, dtype, payload, shape)]
            yield f"{name}-{dtype}-{codec.name.lower()}", seed(stacks, outputs)
    stacks = [recipe(Codec.BLOSC, TYPES[2], image(TYPES[2]).tobytes(), (1, 1, 36, 75), (6, 20))]
    yield "small-tiles", seed(stacks, [plain_outputs(1, (1, 36, 75), TYPES[2])])
    outputs = [plain_outputs(1, SHAPE[1:], TYPES[0])]
    for flags, bit in (UNREADABLE, 0), (0, 1), (0, 40), (0, 64), (0, 65), (0, 100), (0, 129):
        stacks = [recipe(Codec.BLOSC, TYPES[0], b"voxels", flags=flags, flipped_bit=bit)]
        yield f"damaged-{bit}", seed(stacks, outputs)


if __name__ == "__main__":
    blosc.use_threads = False  # They write blocks in no fixed order.
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for seeds in plan_seeds, cast_seeds, sample_seeds, frame_seeds, edge_seeds, lz4_seeds:
        for name, data in seeds():
            (folder / name).write_bytes(data)
