"""Random plans give the same bits on every path, and malformed ones are refused."""

import os
import platform
import threading
from pathlib import Path

import numpy as np
import pytest
from support.kernel import C_PATHS, ENCODERS, PATHS, bits, copying, instructions, run, stored, tiled

from asyncslice.read import _kernel, plan, reference
from asyncslice.read.execution import execute, kernel_name, touched_chunks
from asyncslice.read.plan import TYPES, Chunks, Codec, Plan, plain_outputs, step_kind
from asyncslice.read.reference.intensity import STEP_FUNCTIONS


def test_the_kernel_is_built_and_uses_what_the_processor_has():
    assert kernel_name() in ("avx2", "neon", "portable")
    assert _kernel.__file__.startswith(os.environ.get("EXPECTED_KERNEL_FOLDER", ""))
    if platform.machine() in ("aarch64", "arm64"):  # All but the very first have CRC instructions.
        assert kernel_name() == "neon"
    elif platform.system() == "Linux":
        has_avx2 = " avx2 " in Path("/proc/cpuinfo").read_text()
        assert kernel_name() == ("avx2" if has_avx2 else "portable")


def random_voxels(rng, dtype, shape):
    if rng.random() < 0.3:  # Like a label map: blocks in a background.
        voxels = np.zeros(shape, dtype)
        for value in rng.integers(1, 100, rng.integers(4)):
            voxels[tuple(slice(*sorted(rng.integers(0, side + 1, 2))) for side in shape)] = value
        return voxels
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True) >> int(
            rng.integers(8)
        )
    voxels = (rng.normal(size=shape) * 10.0 ** rng.integers(-6, 4)).astype(dtype)
    odd = rng.random(shape) < rng.choice([0, 0.02])
    voxels[odd] = rng.choice([np.nan, np.inf, -np.inf, -0.0], odd.sum())
    return voxels


def random_stack(rng):
    dtype = TYPES[rng.choice([*range(len(TYPES)), 0, 3, 3, 9])]
    shape = (rng.integers(1, 3), rng.integers(1, 6), *rng.choice([1, 2, 7, 16, 33, 70], 2))
    voxels = random_voxels(rng, dtype, shape).astype(dtype)
    compression = rng.choice(["memory", *ENCODERS])
    if compression == "memory":
        backwards = np.asfortranarray(voxels[:, ::-1, :, ::-1])[:, ::-1, :, ::-1]
        return Chunks.of_array(backwards if rng.random() < 0.5 else voxels)
    tile = rng.choice([5, 16, 24, 32, 80], 2).tolist() if rng.random() < 0.7 else None
    return tiled(voxels, compression, tile)


def random_matrix(rng, stack_shape, shape, in_plane):
    kind = rng.choice(["copy", "scaled", "turned"])
    linear = np.diag(rng.choice([-1.0, 1], 3))
    if kind == "scaled":
        linear *= rng.choice([0.3, 0.5, 1, 2, 10 / 3], 3)
    elif kind == "turned":
        linear = np.linalg.qr(rng.normal(size=(3, 3)))[0] * rng.uniform(0.3, 2)
    if in_plane or rng.random() < 0.3:
        linear[0], linear[1:, 0] = (rng.choice([-1, 1]), 0, 0), 0
    centre = rng.uniform(-0.2, 1.2, 3) * stack_shape - linear @ (np.array(shape) / 2)
    whole = kind == "copy" or (kind == "scaled" and rng.random() < 0.5)
    return np.column_stack(
        [linear, np.where([whole or in_plane, whole, whole], centre // 1, centre)]
    )


def random_values(rng, kind):
    if kind == step_kind("cutout"):
        return *sorted(rng.random(2)), rng.integers(4), rng.normal(), rng.random(), rng.integers(2)
    values = rng.uniform(0.1, 1 if kind == step_kind("low_resolution") else 2, plan.STEP_VALUES)
    values[1] *= rng.integers(2)
    return values


def random_plan(seed):
    rng = np.random.default_rng(seed)
    stacks = [random_stack(rng) for _ in range(2)]
    outputs, targets, steps, classes, points = [], [], [], [], []
    for target in range(6):
        number = rng.integers(2)
        _, kept, (channels, *stack_shape), _ = stacks[number].header
        shape = (rng.integers(1, 4), rng.choice([1, 5, 20]), rng.choice([1, 9, 40, 530]))
        dtype = [kept, np.dtype("f4"), TYPES[rng.integers(len(TYPES))]][rng.integers(3)]
        (output,) = plain_outputs(1, shape, dtype)
        flags = rng.choice([0, 0, 0, plan.NEAREST, plan.NEAREST, plan.BY_CLASS, plan.AREA])
        for flag in (plan.NEIGHBOURS, plan.NEIGHBOURS, plan.KEEP_ZEROS, *plan.NEAREST_ALONG):
            flags |= flag if rng.random() < 0.15 else 0
        flags |= plan.MAP_WINNER * rng.integers(2)
        output["matrix"] = random_matrix(rng, stack_shape, shape, flags & plan.NEIGHBOURS)
        output["stack"], output["target"], output["channel"] = (
            number,
            target,
            rng.integers(channels),
        )
        output["start"], output["pad"] = rng.integers(9), rng.choice([0, 0, 7, -3.5])
        if rng.random() < 0.2:
            output["box_start"] = rng.integers(stack_shape)
            output["box_shape"] = rng.integers(stack_shape - output["box_start"] + 1)
        output["plane_stride"] += rng.integers(3)
        if flags & (plan.NEAREST | plan.BY_CLASS) and rng.random() < 0.5:
            flags |= plan.MAP_CLASSES
            values = np.unique(rng.integers(-3, rng.choice([20, 260]), 30))
            output["first_class"], output["class_count"] = len(classes), len(values)
            classes += zip(values, rng.integers(0, rng.choice([5, 400]), len(values)), strict=True)
        else:
            output["slope"], output["intercept"] = rng.choice(
                [(1, 0), (1, -1024), (1, 0.1), (0.3, 5)]
            )
            if dtype.kind == "f" and rng.random() < 0.5:
                flags |= plan.NORMALIZE
                output["offset"], output["range"] = rng.uniform(1, 300, 2)
                output["low"], output["high"] = rng.choice([(0, 1), (-np.inf, np.inf)])
        if rng.random() < 0.2:
            output["first_point"], output["points"] = len(points), rng.choice([1, 4, 7], 3)
            moves = rng.normal(size=(3, output["points"].prod())) * 3
            moves[0] *= not flags & plan.NEIGHBOURS
            points += moves.ravel().tolist()
        if dtype.kind == "f" and rng.random() < 0.5:
            output["first_step"], output["step_count"] = len(steps), 3
            for kind in rng.choice([plan.SKIP, *STEP_FUNCTIONS], 3):
                steps.append((kind, rng.integers(2**32), random_values(rng, kind)))
        output["flags"] = flags
        outputs.append(output)
        targets.append(np.full(10 + output["plane_stride"] * shape[0], 77, dtype))
    tables = np.array(steps, plan.STEP), np.array(classes, plan.CLASS), np.array(points, "f4")
    return Plan(stacks, np.array(outputs), targets, *tables)


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_every_path_gives_the_same_bits(first):
    for seed in range(first, first + 100):
        planned = random_plan(seed)
        expected, size = run(planned, "reference")
        for path in C_PATHS:
            targets, its_size = run(planned, path, bypass_cache=bool(seed % 2))
            for place, (got, wanted) in enumerate(zip(targets, expected, strict=True)):
                assert np.array_equal(bits(got), bits(wanted)), (seed, path, planned.outputs[place])
            assert its_size == size


def windowed(shape, low=-160, high=240):
    outputs = plain_outputs(1, shape, np.dtype("f4"))
    outputs["flags"], outputs["offset"], outputs["range"] = plan.NORMALIZE, low, high - low
    outputs["low"], outputs["high"] = 0, 1
    return outputs


def test_skipping_the_air_around_a_body_changes_no_value():
    for seed in range(60):
        rng, stack_shape, shape = np.random.default_rng(seed), (7, 40, 90), (3, 50, 100)
        voxels = rng.integers(-400, -159, stack_shape, "i2")
        body = tuple(slice(*sorted(rng.integers(0, side + 1, 2))) for side in stack_shape)
        voxels[body] = rng.choice([-159, 3000])  # Barely in the window, or felt by neighbours.
        outputs = windowed(shape)
        outputs["matrix"] = random_matrix(rng, stack_shape, shape, in_plane=seed % 2)
        outputs["slope"], outputs["pad"] = rng.choice([(1, 0), (1, 0), (1, 0.5), (-1, 1)])
        planned = Plan([Chunks.of_array(voxels[None])], outputs, [np.zeros(shape, "f4")])
        *others, expected = (run(planned, path)[0][0] for path in PATHS)
        assert all(np.array_equal(bits(got), bits(expected)) for got in others), seed


@pytest.mark.parametrize("dtype", ["i2", "u1", "u2", "f4"])
def test_skipping_the_corners_around_a_body_changes_no_value(dtype):
    """Single voxels in the outermost rows of a group are the closest that a cut corner comes."""
    for seed in range(40):
        rng, side, shape = np.random.default_rng(seed), 112, (1, 260, 260)
        voxels = np.zeros((2, side + 8, side + 16), dtype)
        row = 16 * rng.integers(1, 3)
        for spot in [(0, 48), (48, 0), (row, 48 - row)]:
            for flips in np.ndindex(2, 2):
                y, x = np.where(flips, side - 1 - np.array(spot), spot)
                voxels[seed % 2 * rng.integers(2), y + 4, x] = 200
        outputs = windowed(shape, low=0)
        outputs["flags"] |= plan.NEAREST * (dtype != "i2" or seed % 4 == 0)
        angle = rng.choice([0, np.pi / 4, np.pi / 2, *rng.uniform(0, 7, 3)])
        turn = 0.45 * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        outputs["matrix"][0, 1:, 1:] = np.column_stack([turn, side / 2 - turn @ (130, 130)])
        outputs["matrix"][0, 0, 3] = 0.4 * (dtype == "i2")
        planned = Plan([Chunks.of_array(voxels[None])], outputs, [np.ones(shape, "f4")])
        (expected,), _ = run(planned, "reference")
        assert expected.any()
        for path in C_PATHS:
            (got,), _ = run(planned, path, bypass_cache=seed % 3 == 0)
            assert np.array_equal(bits(got), bits(expected)), (seed, path)


@pytest.mark.parametrize("dtype", ["i2", "u1", "u2", "i8"])
def test_a_lone_voxel_is_found_in_every_column(dtype):
    """Magnified and turned, so that samples come close to its edges from all sides."""
    angles = np.random.default_rng(0).uniform(0, 7, 45)
    for column, angle in enumerate(angles):
        voxels = np.zeros((1, 1, 19, len(angles)), dtype)
        voxels[0, 0, column % 19, column] = 256 if column % 2 and dtype != "u1" else 1
        outputs = windowed((1, 260, 260), low=0)
        outputs["flags"] |= plan.NEAREST * (dtype != "i2")
        turn = 0.2 * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        outputs["matrix"][0, 1:, 1:] = np.column_stack([turn, (9, 22) - turn @ (130, 130)])
        planned = Plan([Chunks.of_array(voxels)], outputs, [np.ones((1, 260, 260), "f4")])
        *others, expected = (run(planned, path)[0][0] for path in PATHS)
        assert expected.any()
        assert all(np.array_equal(bits(got), bits(expected)) for got in others), column


@pytest.mark.parametrize("axis", [1, 2])
def test_the_edge_of_a_small_stack_is_exact_far_into_an_output(axis):
    """Coordinates of labels are rounded to float32, and coarsely so this far from the stack."""
    stack, shape = Chunks.of_array(np.ones((1, 1, 4, 4), "u1")), [1, 1, 1]
    shape[axis] = 40_010
    for step in np.random.default_rng(0).uniform(0.9, 1.1, 20):
        outputs = plain_outputs(1, shape, np.dtype("u1"))
        outputs["flags"], outputs["matrix"][0, axis, axis] = plan.NEAREST, step
        outputs["matrix"][0, axis, 3] = -0.4999 - 40_000 * step
        planned = Plan([stack], outputs, [np.zeros(shape, "u1")])
        *others, expected = (run(planned, path)[0][0] for path in PATHS)
        assert expected.argmax() == 40_000
        assert all(np.array_equal(got, expected) for got in others), step


@pytest.mark.parametrize("pad", [0, 1, 0.3, -2, np.nan])
@pytest.mark.parametrize("width", [5, 100, 512, 700])
def test_padding_and_rows_reach_a_batch_at_any_alignment(width, pad):
    """Some paddings are also what the window makes of a voxel, and others are not."""
    rng, shape = np.random.default_rng(width), (2, 6000 // width, width)
    stack = Chunks.of_array(rng.integers(700, 1400, (1, 2, 30, 30), "i2"))
    for start in (0, 3, 13):
        outputs = windowed(shape)
        outputs["start"], outputs["intercept"], outputs["pad"] = start, -1024, pad
        outputs["matrix"][0, 1:, 1:] = (40 / shape[1], 2 / width, -6), (0.001, 40 / width, -5)
        planned = Plan([stack], outputs, [np.full(np.prod(shape) + 30, 7, "f4")])
        (expected,), _ = run(planned, "reference")
        for path in C_PATHS:
            (got,), _ = run(planned, path, bypass_cache=True)
            assert np.array_equal(bits(got), bits(expected)), (start, path)


@pytest.mark.parametrize("start", range(16))
def test_a_window_is_the_same_at_every_alignment_of_the_batch(start):
    voxels = np.random.default_rng(start).integers(700, 1400, (1, 1, 5, 53), "i2")
    outputs, target = windowed(voxels.shape[1:]), np.full(300, 7, "f4")
    outputs["start"], outputs["intercept"] = start, -1024
    expected = target.copy()
    expected[start:][: voxels.size] = np.clip((voxels.astype("f4") - 864) / 400, 0, 1).ravel()
    execute(Plan([Chunks.of_array(voxels)], outputs, [target]), bypass_cache=True)
    assert np.array_equal(bits(target), bits(expected))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", ["u1", "i8"])
@pytest.mark.parametrize("listed", [[], [0, 15], [5, 16], range(1, 118), [128, 255], range(256)])
def test_byte_labels_are_mapped_as_by_indexing_a_table(path, dtype, listed):
    rng, listed = np.random.default_rng(0), list(listed)
    runs = np.concatenate([np.arange(256), np.zeros(60, int), rng.integers(16, size=60)])
    labels = rng.permutation(runs).repeat(rng.choice([1, 3, 40, 150], len(runs))).astype("u1")
    table = np.zeros(256, int)
    table[listed] = rng.integers(1, 256, len(listed))
    outputs = plain_outputs(1, (1, 1, len(labels)), np.dtype(dtype))
    outputs["flags"] = plan.NEAREST | plan.MAP_CLASSES
    outputs["class_count"] = len(listed)
    classes = np.array([(value, table[value]) for value in listed], plan.CLASS)
    stack, target = Chunks.of_array(labels.reshape(1, 1, 1, -1)), np.zeros(len(labels), dtype)
    for bypass_cache in (False, True):
        planned = Plan([stack], outputs, [target], classes=classes)
        (got,), _ = run(planned, path, bypass_cache=bypass_cache)
        assert np.array_equal(got, table[labels])


def test_the_touched_chunks_are_exactly_those_that_are_read():
    for seed in range(150):
        planned = random_plan(seed)
        tables = [stack.table for stack in planned.stacks]
        marks = [np.zeros(stack.header.grid, bool) for stack in planned.stacks]
        reference.mark_chunks(planned._replace(targets=marks))
        stacks, size = [], 0
        for stack, numbers, marked in zip(
            planned.stacks, touched_chunks(tables, planned), marks, strict=True
        ):
            assert np.array_equal(numbers, np.flatnonzero(marked)), seed
            if stack.header.codec != Codec.VOXELS:
                entries = stack.entries * marked.reshape(-1, 1)
                stack = stack._replace(table=stack.table[: -entries.nbytes] + entries.tobytes())
                size += entries[:, 1].sum()
            stacks.append(stack)
        assert run(planned._replace(stacks=stacks), "vector")[1] == size, seed


@pytest.mark.parametrize("path", PATHS)
def test_an_output_sees_its_box_as_if_that_were_the_stack(path):
    for seed in range(60):
        rng, shape = np.random.default_rng(seed), (5, 20, 24)
        voxels, start = rng.integers(1, 99, (1, 9, 30, 40), "i2"), rng.integers(4, size=3)
        box = voxels[:, start[0] :, start[1] :, start[2] :][:, :4, :15, :20]
        outputs = plain_outputs(1, shape, np.dtype("f4"))
        outputs["flags"] = plan.NEIGHBOURS * (seed % 2) | plan.NEAREST * (seed % 3 == 0)
        matrix = random_matrix(rng, box.shape[1:], shape, in_plane=seed % 2)
        outputs["matrix"], outputs["pad"] = np.round(matrix * 64) / 64, -1
        (expected,), _ = run(Plan([Chunks.of_array(box)], outputs, [np.zeros(shape, "f4")]), path)
        outputs["matrix"][..., 3] += start
        outputs["box_start"], outputs["box_shape"] = start, box.shape[1:]
        planned = Plan([tiled(voxels, "lz4", (8, 16))], outputs, [np.zeros(shape, "f4")])
        assert np.array_equal(run(planned, path)[0][0], expected), seed


@pytest.mark.parametrize("path", C_PATHS)
def test_halves_are_numpys(path):
    halves = np.arange(2**16).astype(np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        midway = (halves[:-1].astype("f8") + halves[1:]) / 2
        near = np.concatenate(
            [midway, np.nextafter(midway, 0), np.nextafter(midway, np.inf), [65520]]
        )
        for values, kind in ((halves, "f4"), (near, "f2"), (near.astype("f4"), "f2")):
            planned = copying(Chunks.of_array(values.reshape(1, 1, 1, -1)))
            planned.outputs["type"] = TYPES.index(kind)
            (got,), _ = run(planned._replace(targets=[np.zeros(len(values), kind)]), path)
            assert np.array_equal(bits(got), bits(values.astype(kind)))


def test_a_chunk_is_read_once_however_many_outputs_touch_it():
    voxels = np.random.default_rng(0).integers(9, size=(1, 6, 8, 8), dtype="i2")
    chunks = stored([one.tobytes() for one in voxels[0]], Codec.RAW, "i2", voxels.shape)
    outputs = plain_outputs(1, (3, 8, 8), voxels.dtype).repeat(3)
    outputs["matrix"][:, 0, 3], outputs["start"] = (2, 0, 1), (0, 192, 384)
    for path in PATHS:
        (got,), size = run(Plan([chunks], outputs, [np.zeros((3, 3, 8, 8), "i2")]), path)
        assert size == 5 * (128 + 4)
        assert np.array_equal(got, [voxels[0, first : first + 3] for first in (2, 0, 1)])


def test_the_kernel_runs_without_the_gil_and_names_its_sample():
    planned = copying(Chunks.of_array(np.zeros((1, 8, 512, 512), "f4")))
    planned.outputs["sample"], planned.outputs["step_count"] = 41, 20
    steps = np.array([(step_kind("blur"), 0, 1)] * 20, plan.STEP)
    planned.targets[0][:] = 1
    progress = memoryview(bytearray(8)).cast("q")
    thread = threading.Thread(target=execute, args=(planned._replace(steps=steps), progress))
    thread.start()
    while not progress[0]:
        pass
    seen = progress[0], planned.targets[0].item(-1)
    thread.join()
    assert (seen, planned.targets[0].item(-1)) == ((41, 1), 0)


WRONG = [
    *((name, -1) for name in ("stack", "channel", "target", "type", "start", "plane_stride")),
    *((name, 1) for name in ("stack", "channel", "target", "start", "class_count", "step_count")),
    ("first_class", -1),
    ("first_step", 2**31 - 1),
    ("type", 11),
    ("type", 10),
    ("plane_stride", 2**62),
    ("shape", (2, 3, 5)),
    ("shape", (0, 3, 4)),
    ("shape", (2**22, 2**22, 2**22)),
    ("points", (4, 4, 4)),
    ("points", (0, 4, 4)),
    ("box_start", (0, 3, 0)),
    ("box_start", (-1, 0, 0)),
    ("box_shape", (0, 0, 5)),
    ("matrix", np.nan),
    ("matrix", 1e300),
    ("flags", plan.NEAREST | plan.AREA),
]


@pytest.mark.parametrize(("name", "value"), WRONG)
def test_a_malformed_output_is_refused(name, value):
    planned = copying(Chunks.of_array(np.ones((1, 2, 3, 4), "i2")))
    planned.outputs[name] = value
    with pytest.raises(ValueError, match="read plan is malformed"):
        execute(planned)
    assert not planned.targets[0].any()


def test_malformed_tables_are_refused():
    good = copying(stored([bytes(24)] * 2, Codec.RAW, "i2", (1, 2, 3, 4)))
    (chunks,), array = good.stacks, Chunks.of_array(np.ones((1, 2, 3, 4), "i2"))
    for changes in (
        {"stacks": [chunks._replace(table=chunks.table[:-24])]},
        {"stacks": [chunks._replace(table=b"")]},
        {"stacks": [chunks._replace(data=-1)]},
        {"stacks": [stored([bytes(24)] * 2, Codec.RAW, "i2", (1, 2, 3, 4), (3, 2))]},
        {"stacks": [stored([bytes(24)] * 2, Codec.RAW, "i2", (1, 2, 3, 4), (0, 4))]},
        {"stacks": [array._replace(data=array.data[:, :1])]},
        {"stacks": [array._replace(data=array.data.astype("u1"))]},
        {"outputs": good.outputs.view("u1")[:-1]},
        {"targets": [np.zeros(49, "u1")[1:]]},
        {"steps": np.array([(step_kind("blur"), 0, np.nan)], plan.STEP)},
        {"steps": np.array([(step_kind("unknown"), 0, 0)], plan.STEP)},
        {"points": np.array([np.nan], "f4")},
    ):
        with pytest.raises(ValueError, match="read plan is malformed"):
            execute(good._replace(**changes))


@pytest.mark.parametrize("value", [-1, 1e9])
@pytest.mark.parametrize("name", ["blur", "low_resolution", "bias_field", "cutout"])
def test_a_step_refuses_values_out_of_its_range(name, value):
    planned = copying(Chunks.of_array(np.ones((1, 2, 3, 4), "f4")))
    planned.outputs["step_count"] = 1
    with pytest.raises(ValueError, match="read plan is malformed"):
        execute(planned._replace(steps=np.array([(step_kind(name), 0, value)], plan.STEP)))


@pytest.mark.parametrize("path", C_PATHS)
def test_a_plan_with_random_bytes_changed_stays_within_its_targets(path):
    rng, refused = np.random.default_rng(0), 0
    for seed in range(150):
        planned = random_plan(seed)
        raw = planned.outputs.view("u1")
        raw[rng.integers(len(raw), size=3)] = rng.integers(256, size=3)
        fenced = [np.full(target.size + 16, 5, target.dtype) for target in planned.targets]
        try:
            with instructions(path):
                execute(planned._replace(targets=[target[8:-8] for target in fenced]))
        except ValueError:
            refused += 1
        assert all((target[:8] == 5).all() and (target[-8:] == 5).all() for target in fenced)
    assert 10 < refused < 140
