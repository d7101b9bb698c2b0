"""The plain data that a device returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Properties:
    """The fixed facts of a device. None stands for a fact that the driver does not tell."""

    name: str
    driver: str
    extensions: list[str]
    is_cpu: bool
    has_real_pointers: bool
    compute_units: int | None
    max_group_items: int | None
    alignment: int
    max_buffer_bytes: int
    memory_bytes: int | None


@dataclass(frozen=True)
class Stats:
    """A device's counts at one moment.

    Live bytes are those that the program has allocated, and reserved bytes those that are held from the driver. Absent bytes
    are live, and lie on the host or in a file. docs/debugging.md and docs/files.md explain each count.
    """

    live_allocations: int
    live_bytes: int
    peak_live_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    budget_bytes: int
    adopted_bytes: int
    driver_allocations: int
    driver_frees: int
    moved_bytes: int
    spilled_bytes: int
    restored_bytes: int
    absent_bytes: int
    folder_bytes: int
    mapped_bytes: int
    disk_bytes: int
    file_written_bytes: int
    file_read_bytes: int
    host_bytes: int
    staging_bytes: int
    demand_misses: int
    prefetch_hits: int
    wait_nanos: int
    idle_nanos: int
