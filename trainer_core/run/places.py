"""Run folders and checkpoints by path or URL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer_core.errors import RunError, UserError
from trainer_core.launch.job import Job
from trainer_core.run.run_folder import RunFolder
from trainer_core.stores.addresses import address_of, is_address, key_of
from trainer_core.stores.bucket import Bucket, bucket
from trainer_core.stores.lease import Lease
from trainer_core.stores.mirror import Mirror
from trainer_core.stores.stubs import Stub, leave_in_bucket

_LAST_TRY = 5.0


def folder_of(job: Job) -> tuple[Job, RunFolder]:
    """Returns the job with this process's paths, and its run folder.

    The local copy of a run in a bucket is empty until it is opened or refreshed.
    """
    job = replace(job, working_folder=None)
    if not is_address(job.folder):
        return job, RunFolder(job.folder)
    folder = StoredRunFolder(Mirror(key_of(job.folder)))
    start = job.start_from and address_of(job.start_from)
    if start and is_address(start) and Path(key_of(start)).is_relative_to(key_of(job.folder)):
        job = replace(job, start_from=folder.path / Path(key_of(start)).relative_to(key_of(job.folder)))
    return replace(job, working_folder=folder.path), folder


class StoredRunFolder(RunFolder):
    """The local copy of a run in a bucket. The holder of the lease uploads it whenever the run's state changes."""

    is_shared = False

    def __init__(self, mirror: Mirror) -> None:
        super().__init__(mirror.path)
        self._mirror = mirror
        self._lease: Lease | None = None

    def _has_folder(self, name: str) -> bool:
        return bool(bucket().list(f"{self._mirror.key}/{name}/"))

    def refresh(self) -> None:
        if self._lease is None:
            self._mirror.pull(records=False)

    def check(self, job: Job) -> None:
        if job.fresh:
            raise UserError("--fresh moves a run aside, which a bucket cannot do; give run_dir a new URL")
        if self.state() is None and (other := self._mirror.first_stranger()):
            raise UserError(f"{self.path} holds {other} but no run; give run_dir a new URL")
        super().check(job)

    def check_not_live(self) -> None:
        """Does nothing, because taking the lease in `opened` is the only reliable check."""

    @contextmanager
    def opened(self, job: Job, notice: Callable[[str], None]) -> Iterator[dict[str, Any]]:
        lease = Lease(self._mirror.key, *(("elastic", job.team.turn) if job.team else (job.id, 0)))
        with lease.held():
            self._mirror.pull()
            self._lease = lease
            with super().opened(job, notice) as state:
                try:
                    yield state
                except BaseException:
                    Bucket.patience = _LAST_TRY  # the store itself may be what failed
                    with suppress(RunError, OSError):
                        self.flush()
                    raise
                self.flush()

    def update(self, **changes: Any) -> dict[str, Any]:
        state = super().update(**changes)
        if changes:
            self.flush()
        return state

    def flush(self) -> None:
        if self._lease is not None:
            self._mirror.push(self._lease.confirm)

    def check_held(self) -> None:
        if self._lease is not None and self._lease.is_lost:
            self._lease.confirm()

    def hand_in(self, file: Path, step: int) -> None:
        leave_in_bucket(file, key_of(address_of(self.checkpoint(step) / file.name)))

    def expect(self, file: Path, size: int, step: int) -> None:
        Stub(key_of(address_of(self.checkpoint(step) / file.name)), size).put(file)
