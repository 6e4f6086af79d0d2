"""One writer at a time, on any file system."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

lazy from filelock import FileLock, SoftFileLease, Timeout

from vqa.data.files import UNSUPPORTED, is_partial
from vqa.runtime.errors import VqaError
from vqa.runtime.progress import say

LEASE_SECONDS = 15


def is_litter(entry: Path, lock: Path) -> bool:
    """Whether `entry` is something that a writer who held `lock` leaves behind if it dies."""
    return entry.name == lock.name or entry.name.startswith(f"{lock.name}.lease") or is_partial(entry)


@contextmanager
def exclusive(lock: Path, what: Path) -> Iterator[None]:
    """Refuse a second writer. A dead one never blocks: the system frees its lock, or its lease runs out."""
    with ExitStack() as held:
        lock.touch()
        try:
            lease, locked = lock.with_name(f"{lock.name}.lease"), False
            try:
                locked = bool(held.enter_context(FileLock(lock, timeout=0, fallback_to_soft=False)))
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
            if lease.exists():  # perhaps from a machine that mounts this folder without flock
                say(f"Waiting up to {LEASE_SECONDS} s to see whether the last writer of {what} is alive.")
            if lease.exists() or not locked:
                held.enter_context(
                    SoftFileLease(lease, lease_duration=LEASE_SECONDS, timeout=1.2 * LEASE_SECONDS)
                )
        except Timeout:
            raise VqaError(
                f"Another command is writing to {what}. Wait for it, or use another --out."
            ) from None
        for leftover in filter(is_partial, lock.parent.iterdir()):
            leftover.unlink(missing_ok=True)
        yield
