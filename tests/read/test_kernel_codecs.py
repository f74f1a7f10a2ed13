"""The decoders, against numcodecs and the format's description, and on damaged input."""

import os
import struct

import numpy as np
import pytest
from google_crc32c import value as crc32c
from numcodecs import Blosc, blosc
from support.kernel import C_PATHS, PATHS, copying, instructions, run, stored

from asyncslice.read import _kernel
from asyncslice.read import blosc as our_blosc
from asyncslice.read.plan import NEAREST, ChunkError, Codec, DamageError, Plan, plain_outputs
from asyncslice.read.reference import delta, lz4


def texture(rng, dtype, shape):
    """Runs, short periods, far repeats and noise, so that every kind of LZ4 sequence occurs."""
    size, parts = int(np.prod(shape)), []
    while sum(map(len, parts)) < size:
        pattern = rng.integers(0, rng.choice([2, 100]), rng.choice([1, 2, 3, 7, 15, 16, 17, 600]))
        parts.append(np.resize(pattern, rng.choice([5, 20, 300, 1500])))
        parts.append(parts[rng.integers(len(parts))])
    return (np.concatenate(parts)[:size] * 37).astype(dtype).reshape(shape)


def encoded(voxels, **settings):
    our_blosc.compress(voxels[..., :1].copy(), "lz4")  # It keeps the start method open.
    return bytes(Blosc(**settings).encode(voxels))


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setattr(blosc, "use_threads", False)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_lz4_frames_decode_without_numcodecs(dtype, monkeypatch):
    monkeypatch.setattr(our_blosc, "decompress", None)
    rng = np.random.default_rng(0)
    for shape in [(1, 1, 1, 1), (1, 1, 5, 7), (2, 1, 61, 47), (3, 1, 300, 333)]:
        for cname, clevel, blocksize in [
            ("lz4", 9, 0),
            ("lz4", 1, 0),
            ("lz4hc", 5, 0),
            ("lz4", 9, 256),
        ]:
            for voxels in (texture(rng, dtype, shape), rng.integers(255, size=shape).astype(dtype)):
                frame = encoded(voxels, cname=cname, clevel=clevel, blocksize=blocksize)
                planned = copying(stored([frame], Codec.BLOSC, dtype, shape))
                for path in C_PATHS:
                    assert np.array_equal(run(planned, path)[0][0], voxels)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_our_lz4_frames_are_the_same_on_every_path_and_numcodecs_decodes_them(dtype):
    rng = np.random.default_rng(0)
    shapes = [(1, 1), (1, 21), (2, 70_000), (128, 128)]
    for shape in shapes + [rng.choice([1, 3, 8, 17, 40, 127, 300], 2) for _ in range(60)]:
        voxels = texture(rng, dtype, shape)
        for row in np.flatnonzero(rng.random(shape[0]) < 0.5):  # Rows repeat in part.
            columns = slice(*sorted(rng.integers(shape[1] + 1, size=2)))
            voxels[row, columns] = voxels[row - 1, columns]
        frame = lz4.encode(voxels)
        assert our_blosc.decompress(frame) == voxels.tobytes()
        assert len(frame) <= voxels.nbytes + 16
        planned = copying(stored([frame], Codec.BLOSC, dtype, (1, 1, *shape)))
        for path in C_PATHS:
            assert np.array_equal(run(planned, path)[0][0][0, 0], voxels)
            with instructions(path):
                assert _kernel.encode(voxels, Codec.BLOSC) == frame


def test_our_lz4_takes_runs_and_repeated_rows_but_no_short_matches():
    rng = np.random.default_rng(0)
    row = rng.integers(256, size=120, dtype="u1")
    for voxels in (np.tile(row, (32, 1)), row[:32, None].repeat(120, axis=1)):
        assert len(lz4.encode(voxels)) < voxels.size / 20
    short_runs = rng.permutation(256).astype("u1").repeat(15).reshape(32, 120)
    assert lz4.encode(short_runs)[16:] == short_runs.tobytes()


@pytest.mark.parametrize(
    "settings", [{"cname": "zstd"}, {"cname": "zlib"}, {"shuffle": 0}, {"shuffle": 2}]
)
def test_other_frames_go_to_numcodecs(settings):
    voxels = texture(np.random.default_rng(0), "i2", (2, 1, 40, 50))
    planned = copying(stored([encoded(voxels, **settings)], Codec.BLOSC, "i2", voxels.shape))
    for path in PATHS:
        assert np.array_equal(run(planned, path)[0][0], voxels)


@pytest.mark.parametrize("path", PATHS)
def test_checksums_of_every_length_are_googles(path):
    data = np.random.default_rng(0).bytes(22_000)
    for size in [*range(1, 40), *range(3060, 3090), *range(6140, 6154), 9999, 12_288, 21_999]:
        chunks = stored([data[:size]], Codec.RAW, "u1", (1, 1, 1, size))
        assert run(copying(chunks), path)[0][0].tobytes() == data[:size]
        flipped = chunks._replace(data=bytes([data[0] ^ 1]) + chunks.data[1:])
        assert "fails its checksum" in problem(copying(flipped), path)


def problem(planned, path):
    with pytest.raises(ChunkError) as raised:
        run(planned, path)
    return str(raised.value.__cause__)


@pytest.mark.parametrize("path", PATHS)
def test_files_are_read_at_their_offsets_and_failures_name_the_chunk(path, tmp_path):
    chunks = stored([bytes([n]) * 6 for n in range(3)], Codec.RAW, "u1", (1, 3, 2, 3))
    (tmp_path / "shard").write_bytes(chunks.data)
    with (tmp_path / "shard").open("r+b") as file:
        planned = copying(chunks._replace(data=file.fileno()))
        assert run(planned, path)[0][0][0, :, 0, 0].tolist() == [0, 1, 2]
        file.truncate(25)
        with pytest.raises(ChunkError) as raised:
            run(planned, path)
        assert (raised.value.position, type(raised.value.__cause__)) == (2, DamageError)
    folder = os.open(tmp_path, os.O_RDONLY)
    assert "Is a directory" in problem(copying(chunks._replace(data=folder)), path)
    os.close(folder)


def decode_as_documented(frame):
    """A decoder written from docs/store-format.md alone."""
    version, typesize, band_rows, width, rows = struct.unpack_from("<BBHII", frame)
    assert version == 1
    bands = -(-rows // band_rows)
    at, out = 12 + 4 * bands, []
    for band, end in enumerate(struct.unpack_from(f"<{bands}I", frame, 12)):
        count, above = min(band_rows, rows - band * band_rows), [0] * width
        if end - at == count * width * typesize:
            out += np.frombuffer(frame[at:end], f"<u{typesize}").tolist()
            at, count = end, 0
        for _ in range(count):
            packed, at, differences = frame[at], at + 1, []
            runs = -(-width // 16) * packed
            codes, at = (
                int.from_bytes(frame[at:][: (runs + 1) // 2], "little"),
                at + (runs + 1) // 2,
            )
            for code in (codes >> 4 * number & 15 for number in range(runs)):
                size = code if code <= 10 else 12 if code == 11 else 16
                values, at = int.from_bytes(frame[at : at + 2 * size], "little"), at + 2 * size
                for value in (values >> size * place & 2**size - 1 for place in range(16)):
                    differences.append(value - 2**size if size and value >> size - 1 else value)
            if packed:
                above = [(a + b) % 256**typesize for a, b in zip(above, differences, strict=False)]
            out += above
        assert at == end
    return np.array(out, f"<u{typesize}").tobytes()


def rows_of(rng, dtype):
    """Differences of every width, repeated rows, and both ends of the type."""
    shape, limits = rng.choice([1, 2, 15, 16, 17, 33, 70], 2), np.iinfo(dtype)
    reach = 2 ** rng.integers(0, 17, (shape[0], 1)) // rng.choice([2, 64])
    steps = rng.integers(-reach, reach, shape, endpoint=True) * (rng.random((shape[0], 1)) < 0.8)
    voxels = steps.cumsum(axis=0).astype(dtype)
    extreme = rng.random(shape) < rng.choice([0, 0.01, 1])
    voxels[extreme] = rng.choice([limits.min, limits.max, 0], extreme.sum())
    return voxels


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
def test_delta_round_trips_and_is_the_documented_format(dtype):
    rng = np.random.default_rng(0)
    for _ in range(80):
        voxels = rows_of(rng, dtype)
        frame = delta.encode(voxels)
        assert decode_as_documented(frame) == voxels.tobytes()
        planned = copying(stored([frame], Codec.DELTA, dtype, (1, 1, *voxels.shape)))
        for path in PATHS:
            assert np.array_equal(run(planned, path)[0][0][0, 0], voxels)
        for path in C_PATHS:
            with instructions(path):
                assert _kernel.encode(voxels, Codec.DELTA) == frame


@pytest.mark.parametrize("path", PATHS)
def test_bytes_after_the_last_band_are_ignored(path):
    """Large frames of version 2 stores end in a copy of their head, and a checksum per band."""
    voxels = np.random.default_rng(0).integers(-99, 99, (1, 1, 320, 130)).astype("i2")
    frame = delta.encode(voxels)
    ends = struct.unpack_from("<10I", frame, 12)
    footer = frame[:52] + struct.pack("<10I", *(crc32c(frame[:end]) for end in ends))
    planned = copying(stored([frame + footer], Codec.DELTA, "i2", voxels.shape))
    assert np.array_equal(run(planned, path)[0][0], voxels)


@pytest.mark.parametrize("width", [17, 100, 512])
@pytest.mark.parametrize("size", [1, 2])
def test_noise_hardly_grows(width, size):
    noise = np.frombuffer(np.random.default_rng(0).bytes(100 * width * size), f"u{size}")
    assert len(_kernel.encode(noise.reshape(-1, width), Codec.DELTA)) < 1.02 * noise.nbytes


@pytest.mark.parametrize("path", C_PATHS)
def test_a_crop_decodes_only_its_own_bands(path):
    voxels = (np.arange(96 * 20).reshape(96, 20) // 7).astype("i2")
    frame = bytearray(delta.encode(voxels))
    frame[24] = frame[struct.unpack_from("<I", frame, 16)[0]] = 9  # The first and the last band.
    planned = copying(stored([bytes(frame)], Codec.DELTA, "i2", (1, 1, 96, 20)))
    assert problem(planned, path) == "a chunk cannot be decoded"
    planned.outputs["shape"], planned.outputs["matrix"][0, 1, 3] = (1, 20, 20), 40
    assert np.array_equal(run(planned, path)[0][0][0, 0, :20], voxels[40:60])


def compressed(rng, voxels, compression):
    """A stack of one slice. The small Blosc blocks end in the middle of rows."""
    if compression == "delta":
        frame, codec = delta.encode(voxels), Codec.DELTA
    elif compression == "none":
        frame, codec = voxels.tobytes(), Codec.RAW
    else:
        settings = {"clevel": rng.choice([0, 9, 9]), "blocksize": rng.choice([0, 1024])}
        frame, codec = encoded(voxels, cname="lz4", **settings), Codec.BLOSC
    return stored([frame], codec, voxels.dtype, voxels.shape)


@pytest.mark.parametrize("dtype", ["u1", "i2"])
@pytest.mark.parametrize("compression", ["delta", "lz4", "none"])
def test_any_part_of_a_chunk_decodes_to_that_part_of_its_voxels(compression, dtype):
    """Channels share a band but want different columns, and two outputs may share a channel."""
    for seed in range(60):
        rng = np.random.default_rng(seed)
        height, width = rng.choice([3, 20, 75]), rng.choice([31, 48, 64, 97, 200])
        voxels = rng.integers(-3, 4, (2, 1, height, width)).cumsum(axis=2).astype(dtype)
        voxels[:, :, rng.integers(height) :] = voxels[:, :, :1]
        if seed % 5 == 0:  # Delta keeps such bands as they are.
            voxels = rng.integers(2**16, size=voxels.shape).astype(dtype)
        outputs, expected = [], []
        for target, channel in enumerate([0, 1, 1][: rng.integers(2, 4)]):
            top, left = rng.integers((height, width))
            part = voxels[channel, :, top : rng.integers(top, height) + 1, left:]
            part = part[..., : rng.integers(part.shape[2]) + 1]
            (output,) = plain_outputs(1, part.shape, voxels.dtype)
            output["target"], output["channel"], output["flags"] = target, channel, NEAREST
            # Off the voxels' centres, the same part is sampled from a box and not copied.
            output["matrix"][1:, 3] = np.array([top, left]) + rng.choice([0, 0.25])
            outputs.append(output)
            expected.append(part)
        stack = compressed(rng, voxels, compression)
        planned = Plan(
            [stack], np.array(outputs), [np.zeros(part.shape, dtype) for part in expected]
        )
        for path in C_PATHS:
            assert all(map(np.array_equal, run(planned, path)[0], expected)), (seed, path)


@pytest.mark.parametrize("path", C_PATHS)
def test_a_band_that_starts_in_the_header_is_refused(path):
    # The second band is said to be bytes 0 to 4, which happen to be a sound packed row.
    frame = struct.pack("<BBHIIII", 1, 1, 32, 16, 33, 0, 4) + bytes(16)
    planned = copying(stored([frame], Codec.DELTA, "u1", (1, 1, 33, 16)))
    planned.outputs["shape"], planned.outputs["matrix"][0, 1, 3] = (1, 1, 16), 32
    assert problem(planned, path) == "a chunk cannot be decoded"


def outcome(planned, path):
    try:
        return run(planned, path)[0][0].tobytes()
    except ChunkError as error:
        assert isinstance(error.__cause__, DamageError)
        return None


def mutations(frame, rng):
    for length in rng.integers(len(frame), size=20):
        yield frame[:length]
    for _ in range(400):
        changed = bytearray(frame)
        for place in rng.integers(rng.choice([40, len(frame)]), size=rng.integers(1, 4)):
            changed[place] = rng.choice([0, 255, 15, 240, rng.integers(256)])
        yield bytes(changed)


@pytest.mark.parametrize("dtype", ["u1", "i2"])
@pytest.mark.parametrize("codec", [Codec.BLOSC, Codec.DELTA])
def test_damage_behind_a_valid_checksum_is_an_error_or_what_the_oracle_reads(codec, dtype):
    rng, shape = np.random.default_rng(0), (1, 1, 40, 37)
    voxels = texture(rng, dtype, shape) if codec == Codec.BLOSC else np.resize(np.arange(99), shape)
    voxels = voxels.astype(dtype)
    frame = our_blosc.compress(voxels, "lz4") if codec == Codec.BLOSC else delta.encode(voxels // 9)
    refused = 0
    for changed in mutations(frame, rng):
        planned = copying(stored([changed], codec, dtype, shape))
        vector, portable, oracle = (outcome(planned, path) for path in PATHS)
        assert vector == portable
        # Blosc and we may differ on what to forgive, but never on what the bytes mean.
        assert vector == oracle or (codec == Codec.BLOSC and None in (vector, oracle))
        refused += vector is None
    assert 50 < refused < 420


def lz4_frame(block, size):
    stream = struct.pack("<II", 20, len(block)) + block
    return struct.pack("<4BIII", 2, 1, 33, 1, size, size, 16 + len(stream)) + stream


@pytest.mark.parametrize(
    "block",
    [
        b"",
        b"\x1fa\x00\x00\x40\x00",  # A match at distance 0.
        b"\x1fa\x02\x00\x40\x00",  # One from before the start.
        b"\x1fa\x01\x00\xff\xff\x00\x00",  # One beyond the end.
        b"\x1fa\x01\x00\xff",  # A length that never ends.
        b"\xf0\xff\xff\xff\x00abc",  # More literals than there are.
        b"\xe0abc",
        b"\x1fa\x01\x00\x3f\x00",  # One byte too few.
        b"\x1fa\x01\x00\x40\x10b",  # One too many.
        b"\x1fa\x01\x00\x40\xe0" + b"b" * 14 + b"\x01\x00\x00",
    ],
)
@pytest.mark.parametrize("path", C_PATHS)
def test_malformed_lz4_is_refused(block, path):
    def planned(block):
        return copying(stored([lz4_frame(block, 84)], Codec.BLOSC, "u1", (1, 1, 1, 84)))

    assert outcome(planned(b"\x1fa\x01\x00\x40\x00"), path) == b"a" * 84
    assert problem(planned(block), path) == "a chunk cannot be decoded"
