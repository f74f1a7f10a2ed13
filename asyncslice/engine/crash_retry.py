"""After a worker's death: whether to try its work again."""

from asyncslice.engine.failure import Failure
from asyncslice.engine.messages import IDLE, LOADER_THREAD, MAIN_THREAD
from asyncslice.engine.volume_cache import VolumeLease
from asyncslice.engine.work import Piece, Schedule
from asyncslice.errors import WorkerError

TRIES = 3
# With no sample in its hands, a worker was more likely killed from outside.
TRIES_WITHOUT_SUSPECT = 6


def count_crash(
    schedule: Schedule,
    status: list[int],
    loading: VolumeLease | None,
    lost: list[Piece],
    death: str,
) -> bool:
    """Count the death against what the worker was doing. True if that is now given up."""
    held = set(status[MAIN_THREAD:])
    suspects: list[tuple[object, VolumeLease | Piece]]
    suspects = [(sample, piece) for piece in lost for sample in held & set(piece.samples)]
    if loading and status[LOADER_THREAD] != IDLE:
        if suspects and not schedule.one_at_a_time:
            schedule.one_at_a_time = True  # It was either of them. The next death will tell.
            return False
        suspects = [(loading, loading)]
    tries = TRIES if suspects else TRIES_WITHOUT_SUSPECT
    if not suspects and lost:
        suspects = [(lost[0].batch, lost[0])]
    elif not suspects and loading:
        suspects = [((loading, "start"), loading)]
    schedule.crashes.update({key for key, _ in suspects})
    culprits = [work for key, work in suspects if schedule.crashes[key] >= tries]
    for work in culprits:
        work.failure = Failure(
            WorkerError(
                f"{death}, and that is {tries} deaths on the same work. SIGKILL usually means too "
                "little memory: lower num_workers, prefetch_factor or patients_in_memory. Other "
                "causes point to a crash in native code: run with num_workers=0 under "
                "`python -X faulthandler` to see where."
            )
        )
    return bool(culprits)
