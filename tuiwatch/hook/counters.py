"""One device's counters, as the model's Allocator."""

from tuiwatch.hook.census import Holdings
from tuiwatch.hook.internals import Cuda
from tuiwatch.hook.ledger import Account
from tuiwatch.model.job import Allocator


class Counters:
    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._identities: dict[int, tuple[str | None, int]] = {}

    def allocator(self, index: int, account: Account, holdings: Holdings) -> Allocator:
        if index not in self._identities:
            self._identities[index] = self._cuda.identity(index)
        uuid, total_bytes = self._identities[index]
        stats, fraction = account.stats, self._cuda.fraction(index)
        allocated_bytes, reserved_bytes, split_bytes = (
            stats[name]["all"]["current"] for name in ("allocated_bytes", "reserved_bytes", "inactive_split_bytes")
        )
        return Allocator(
            f"cuda:{index}",
            uuid,
            allocated_bytes,
            reserved_bytes,
            account.peak_allocated_bytes,
            account.peak_reserved_bytes,
            round(fraction * total_bytes) if fraction is not None and fraction < 1 else None,
            total_bytes,
            stats["num_alloc_retries"],
            max(stats["num_ooms"], account.ooms),
            split_bytes=split_bytes,
            **holdings._asdict(),
        )
