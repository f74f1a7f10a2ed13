import asyncio
import gc
import itertools
import os
import pickle
import time

import numpy as np
import psutil
import pytest
from support import frozen, ids, run_script, wait_until, write_scans

from asyncslice import AsyncSliceLoader, SliceDataset, UsageError, convert
from asyncslice.read.execution import execute
from asyncslice.store.store import locate, open_store


def loader_of(dataset, *arguments, **options):
    return AsyncSliceLoader(dataset, *arguments, **{"output": "numpy", "seed": 1, **options})


def epoch(loader):
    return [frozen(batch) for batch in loader]


async def async_epoch(loader):
    return [frozen(batch) async for batch in loader]


@pytest.mark.parametrize("shuffle", [False, "exact", "window"])
def test_batches_are_the_same_for_any_loop_workers_and_threads(dataset, shuffle):
    by_id = {(sample["patient"], sample["slice"]): sample for sample in dataset}
    runs = []
    for workers, threads in ((0, 1), (0, 3), (1, 2), (3, 1)):
        options = {"num_workers": workers, "threads_per_worker": threads, "patients_in_memory": 2}
        with loader_of(dataset, 4, shuffle, **options) as loader:
            first = list(loader)
            runs.append((list(map(frozen, first)), asyncio.run(async_epoch(loader))))
            loader.set_epoch(0)
            assert asyncio.run(async_epoch(loader)) == runs[-1][0]
            assert epoch(loader) == runs[-1][1]
    assert all(run == runs[0] for run in runs)
    assert (runs[0][0] != runs[0][1]) == bool(shuffle)
    assert sorted(pair for batch in first for pair in ids(batch)) == list(by_id)
    for batch in first:
        for field in ("image", "label"):
            assert np.array_equal(batch[field], [by_id[pair][field] for pair in ids(batch)])


def test_large_batches_are_shared_among_workers(tmp_path):
    convert(write_scans(tmp_path / "in", dict.fromkeys("abcd", 12), (512, 512)), tmp_path / "s")
    dataset = SliceDataset(tmp_path / "s")
    by_id = {(sample["patient"], sample["slice"]): sample["image"] for sample in dataset}
    tagged = dataset.map(lambda sample: {**sample, "worker": os.getpid()})
    for source in (dataset, tagged):
        with loader_of(source, 48, True, num_workers=2) as loader:
            (batch,) = loader
        assert np.array_equal(batch["image"], [by_id[pair] for pair in ids(batch)])
    owners = set(zip(batch["patient"], batch["worker"].tolist(), strict=True))
    assert (len(owners), len({worker for _, worker in owners})) == (4, 2)
    with loader_of(tagged.select(range(12)), 2, num_workers=2) as loader:
        assert len({worker for batch in loader for worker in batch["worker"].tolist()}) == 2


def test_default_batches_are_tensors(store):
    torch = pytest.importorskip("torch")
    with AsyncSliceLoader(str(store), batch_size=16, shuffle=True) as loader:
        batch = next(iter(loader))
    assert list(batch) == ["image", "label", "patient", "slice"]
    assert (batch["image"].shape, batch["image"].dtype) == ((16, 1, 10, 12), torch.float32)
    assert (batch["label"].shape, batch["label"].dtype) == ((16, 1, 10, 12), torch.uint8)
    assert (batch["slice"].shape, batch["slice"].dtype) == ((16,), torch.int64)
    assert [type(patient) for patient in batch["patient"]] == [str] * 16
    assert batch["image"].is_contiguous()
    assert batch["image"].zero_().sum() == 0


def test_length_and_stats(dataset):
    with loader_of(dataset, 4, drop_last=True) as loader:
        assert len(loader) == len(list(loader)) == 6
        assert loader.stats | {"bytes_read": 0, "wait_seconds": 0} == {
            "slices": 24,
            "batches": 6,
            "bytes_read": 0,
            "volumes_loaded": 0,
            "wait_seconds": 0,
            "worker_deaths": 0,
        }
        assert loader.stats["wait_seconds"] > 0
    with loader_of(dataset.select([]), 4, "window") as loader:
        assert (len(loader), list(loader), list(loader)) == (0, [], [])


@pytest.mark.skipif(not hasattr(os, "pread"), reason="counts the calls of os.pread")
def test_one_slice_reads_one_chunk_per_field(store, monkeypatch):
    record = open_store(locate(store)).catalog.record(2)
    chunks = []
    for field in record.fields.values():  # The index as the Zarr specification lays it out.
        index = (store / field.shards["axial"].key).read_bytes()[-16 * 9 - 4 : -4]
        chunks.append(int(np.frombuffer(index, "<u8").reshape(9, 2)[4, 1]))
    sizes, pread = [], os.pread  # Python reads the indexes, and the kernel counts its own bytes.
    monkeypatch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
    with loader_of(SliceDataset(store, slices={"c": [4]}), num_workers=0) as loader:
        list(loader)
        assert len(sizes) == 2 and max(sizes) <= 20 * 9 + 4
        assert loader.stats["bytes_read"] == sum(chunks)
        sizes.clear()
        list(loader)
        assert (sizes, loader.stats["bytes_read"] % sum(chunks)) == ([], 0)


def test_each_pass_is_a_new_epoch_also_after_a_break(dataset):
    with loader_of(dataset, 4, True) as loader:
        epochs = [epoch(loader) for _ in range(3)]
        loader.set_epoch(0)
        iter(loader)  # Draws nothing.
        for batch in loader:
            assert frozen(batch) == epochs[0][0]
            break
        assert epoch(loader) == epochs[1]
        late = iter(loader)
        loader.sampler.set_epoch(0)
        assert epoch(late) == epochs[0]
        loader.set_epoch(2)
        with pickle.loads(pickle.dumps(loader)) as copied:
            assert epoch(copied) == epochs[2]


@pytest.mark.parametrize("in_order", [True, False])
def test_the_next_epoch_gets_a_head_start_that_changes_nothing(dataset, in_order):
    options = {"num_workers": 1, "in_order": in_order}
    with loader_of(dataset.map(lambda sample: sample), 4, True, **options) as loader:
        expected = [epoch(loader) for _ in range(9)]
        whole = loader.stats["bytes_read"] // 9
    with loader_of(dataset, 4, True, **options) as loader:
        assert epoch(loader) == expected[0]
        time.sleep(0.1)
        assert loader.stats["bytes_read"] == whole  # A single pass reads nothing in vain.
        assert epoch(loader) == expected[1]
        wait_until(lambda: loader.stats["bytes_read"] > 2 * whole)
        state = loader.state_dict()
        assert (state["epoch"], state["position"]) == (2, 0)
        batches = iter(loader)
        assert [frozen(batch) for batch in itertools.islice(batches, 5)] == expected[2][:5]
        wait_until(lambda: loader.stats["bytes_read"] == 3 * whole)  # Nothing was read twice.
        assert epoch(batches) == expected[2][5:]
        loader.set_epoch(7)
        assert asyncio.run(async_epoch(loader)) == expected[7]
        assert epoch(loader) == expected[8]
        loader.set_epoch(1)
        assert epoch(loader) == expected[1]
        loader.load_state_dict({**state, "position": 4})
        assert epoch(loader) == expected[2][1:]


@pytest.mark.parametrize("pause", [0, 0.02])
def test_a_head_start_still_under_way_survives_the_end_of_its_pass(dataset, monkeypatch, pause):
    def slowly(*call, **options):
        time.sleep(0.004)
        return execute(*call, **options)

    monkeypatch.setattr("asyncslice.sources.runner.execute", slowly)
    with loader_of(dataset, 2, True, num_workers=0, timeout=5) as loader:
        for _ in range(6):
            batches = iter(loader)
            assert len(list(batches)) == 13
            time.sleep(pause)  # With the finished iterator still alive.


def test_the_default_seed_is_drawn_from_torch_alone_and_counted_across_ranks(dataset):
    torch = pytest.importorskip("torch")

    def order(**options):
        with AsyncSliceLoader(dataset, 26, True, num_workers=0, **options) as loader:
            return ids(next(iter(loader)))

    torch.manual_seed(7)
    first, second = order(), order()
    torch.manual_seed(7)
    assert order() == first != second == order()
    assert order(generator=torch.Generator().manual_seed(8)) == order(seed=8)
    for seed in range(2):
        for rank in range(2):
            assert order(rank=rank, world_size=2) == order(rank=rank, world_size=2, seed=seed)


def test_async_for_never_blocks_the_loop(dataset):
    """Each stage takes 0.5 s, so a loop that ticks throughout was not blocked by any."""

    class SlowToPickle:
        def __getstate__(self):
            time.sleep(0.5)
            return {}

        def __call__(self, sample):
            time.sleep(0.5)
            return sample

    def slow_sampler():
        time.sleep(0.5)
        yield 0

    async def main(workers):
        gaps = []

        async def tick():
            while True:
                before = time.monotonic()
                await asyncio.sleep(0.005)
                gaps.append(time.monotonic() - before)

        ticking = asyncio.create_task(tick())
        await asyncio.sleep(0.01)
        slow = dataset.map(SlowToPickle())
        async with loader_of(slow, sampler=slow_sampler(), num_workers=workers) as loader:
            assert len([batch async for batch in loader]) == 1
        async with loader_of(slow, num_workers=workers) as loader:
            with pytest.raises(TimeoutError):  # Leaves a transform running, for aclose to wait for.
                await asyncio.wait_for(anext(aiter(loader)), 0.05)
        await asyncio.sleep(0.01)
        ticking.cancel()
        return max(gaps)

    assert asyncio.run(main(0)) < 0.4
    assert asyncio.run(main(2)) < 0.4


def test_plain_for_works_inside_a_running_loop(dataset):
    async def cell():
        with loader_of(dataset, 4) as loader:
            return len(list(loader))

    assert asyncio.run(cell()) == 7


def test_a_script_needs_no_guard_no_close_and_no_torch(store, tmp_path):
    output = run_script(
        tmp_path,
        """
        import multiprocessing, sys
        from asyncslice import AsyncSliceLoader, SliceDataset

        print("top")
        loaded = lambda: [name for name in ("torch", "zarr", "nibabel") if name in sys.modules]
        dataset = SliceDataset(sys.argv[1]).map(lambda sample: {"loaded": len(loaded())})
        dataset[0]
        loader = AsyncSliceLoader(dataset, 4, shuffle=True, num_workers=2, output="numpy")
        print(sum(batch["loaded"].sum() for batch in loader), loaded())
        multiprocessing.set_start_method("spawn")  # The loader has not fixed it.
        """,
        store,
    )
    assert output == "top\n0 []\n"


def test_workers_collect_garbage(dataset):
    with loader_of(dataset.map(lambda _: gc.isenabled()), None, num_workers=1) as loader:
        assert next(iter(loader)) is True


def test_no_process_is_started_without_workers(dataset):
    before = set(psutil.Process().children())
    with loader_of(dataset, 4, num_workers=0) as loader:
        next(iter(loader))
        assert set(psutil.Process().children()) <= before


def test_workers_persist_unless_told_not_to(dataset):
    tagged = dataset.map(lambda sample: os.getpid())
    for persistent in (True, False):
        with loader_of(tagged, 26, num_workers=1, persistent_workers=persistent) as loader:
            assert (next(iter(loader))[0] == next(iter(loader))[0]) == persistent


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="sets the CPU affinity")
def test_auto_follows_affinity(store, tmp_path):
    code = """
        import os, sys
        from asyncslice import AsyncSliceLoader

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(AsyncSliceLoader(sys.argv[1]).num_workers)
    """
    assert run_script(tmp_path, code, store) == "1\n"


@pytest.mark.parametrize(
    ("cores", "environment", "world_size", "workers"),
    [
        (12, {}, 1, 12),
        (96, {}, 1, 16),
        (12, {"LOCAL_WORLD_SIZE": "4"}, 8, 3),
        (2, {"LOCAL_WORLD_SIZE": "4"}, 4, 1),
        (12, {"SLURM_NTASKS": "8", "SLURM_CPUS_PER_TASK": "6"}, 8, 6),
    ],
)
def test_auto_shares_the_cores_among_a_nodes_ranks(
    dataset, monkeypatch, cores, environment, world_size, workers
):
    monkeypatch.setattr("loky.cpu_count", lambda: cores)
    monkeypatch.setattr(os, "environ", environment)
    assert loader_of(dataset, rank=0, world_size=world_size).num_workers == workers


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="reads the CPU affinity")
@pytest.mark.parametrize(
    ("own", "launchers", "machine", "quota", "workers"),
    [(8, 32, 64, 8, 8), (8, 8, 32, 8, 8), (8, 8, 64, 8, 2), (16, 32, 64, 16, 8), (8, 32, 32, 4, 1)],
    ids=["bound", "bound below a wrapper", "sharing a container", "bound in pairs", "a quota"],
)
def test_four_ranks_divide_only_the_cores_that_they_share(
    dataset, monkeypatch, own, launchers, machine, quota, workers
):
    monkeypatch.setattr("loky.cpu_count", lambda: quota)
    monkeypatch.setattr(os, "cpu_count", lambda: machine)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(launchers if pid else own)))
    monkeypatch.setattr(os, "environ", {"LOCAL_WORLD_SIZE": "4"})
    assert loader_of(dataset, rank=0, world_size=4).num_workers == workers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": True}, "batch_size must be"),
        ({"shuffle": "yes"}, "shuffle must be"),
        ({"num_workers": "all"}, "num_workers"),
        ({"threads_per_worker": 0}, "threads_per_worker"),
        ({"patients_in_memory": 0}, "patients_in_memory"),
        ({"output": "jax"}, "output must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"seed": None, "generator": np.random.default_rng(0)}, "must be a torch.Generator"),
        ({"collate_fn": 3}, "collate_fn must be"),
        ({"sampler": 3}, "sampler must be iterable"),
        ({"pin_memory": True}, 'need output="torch"'),
        ({"world_size": 2}, "needs a rank"),
        ({"rank": 2, "world_size": 2}, "needs a world_size above"),
    ],
)
def test_bad_arguments_are_named(dataset, options, message):
    with pytest.raises(UsageError, match=message):
        len(loader_of(dataset, **options))
