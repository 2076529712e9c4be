"""A GPU as this process sees it: who else is there, and whether it can be used."""

from dataclasses import dataclass

from nbgpu.binding.leases import Lease
from nbgpu.hardware.gpu import Gpu, Process
from nbgpu.hardware.processes import Job
from nbgpu.result import Result
from nbgpu.units import format_age, format_size


@dataclass(frozen=True)
class Device(Gpu, Result):
    """One GPU or MIG slice, with the driver's readings. docs/api.md lists the attributes."""

    _view = "devices"

    mine: bool = False  # this process is bound to it
    allowed: bool = True  # inside the CUDA_VISIBLE_DEVICES that this process inherited
    rivals: tuple[Process, ...] = ()  # other processes that compute on it
    leases: tuple[Lease, ...] | None = ()  # other processes'; None if they cannot be read
    jobs: tuple[Job, ...] = ()  # what the computing processes and the leases' holders run
    memory_own: int | None = 0  # this process's part of memory_used
    own_pid: int | None = None  # what NVML seems to call this process, in a container another pid
    parent_pids: frozenset[int] = frozenset()  # ancestors whose binding this process has inherited
    siblings: tuple[Gpu, ...] = ()  # the other MIG slices that share this one's memory
    sibling_in_use: bool = False
    awaited: bool = False  # by a request in the queue; only a survey finds this out

    @property
    def unusable(self) -> str | None:
        """Why no binding to it could take effect now, or None."""
        if self.error:
            return f"not answering ({self.error})"
        if self.mig_parent:
            return "split into MIG slices"
        if not self.allowed:
            return "outside this job's CUDA_VISIBLE_DEVICES"
        if self.compute_mode == "prohibited":
            return "in prohibited compute mode"
        return f"in exclusive mode and {self._occupied}" if self.locked else None

    @property
    def busy(self) -> str | None:
        """Who or what has it, or None."""
        if occupied := self._occupied:
            return occupied
        if self.over_half_full:
            return f"over half full ({format_size(self.memory_used)} in use)"
        return None

    @property
    def locked(self) -> bool:
        """Whether another process has it in exclusive mode."""
        under_mps = any(process.is_mps_server for process in self.processes or ())
        return self.compute_mode == "exclusive" and not under_mps and bool(self._occupied)

    @property
    def memory_hidden(self) -> int:
        """The memory of other processes that work on it but that the driver does not list."""
        if self.memory_own is None:  # it may be this process's own
            return 0
        return self.unlisted_work(self.siblings, own_context=self.own_pid is not None)

    @property
    def memory_unexplained(self) -> int:
        """The memory that no listed process holds, unless it may be a desktop's or our own."""
        if self.memory_own is None or self.drives_desktop or self.mig_parent:
            return 0
        return self.memory_unlisted(self.siblings) or 0

    @property
    def memory_available(self) -> int | None:
        """What this process could hold in all: the free memory, its own, and the system's cache."""
        if self.memory_free is None:
            return None
        return self.memory_free + (self.memory_own or 0) + self.memory_reclaimable

    @property
    def memory_reclaimable(self) -> int:
        """Pages that the operating system has kept on a NUMA node after their processes ended."""
        if not self.numa_node or self.memory_hidden or self.memory_own is None:
            return 0
        return self.memory_unlisted(self.siblings) or 0

    @property
    def over_half_full(self) -> bool:
        """Whether others' computing fills half of it. The desktop and the host do not count."""
        graphics = self.memory_graphics
        if self.memory_shared or self.memory_own is None or graphics is None:
            return False
        others = (self.memory_used or 0) - self.memory_own - graphics - self.memory_reclaimable
        return bool(self.memory_total and 2 * others > self.memory_total)

    @property
    def hidden_work(self) -> str | None:
        """Describe the work of processes that the driver does not list, if there is any."""
        if not self.memory_hidden:
            return None
        load = "" if self.utilization is None else f", {self.utilization}% load"
        size = format_size(self.memory_hidden)
        return f"used by a process that cannot be seen from here ({size}{load})"

    def job(self, pid: int | None) -> Job:
        return next((job for job in self.jobs if job.pid == pid), Job(pid or 0))

    @property
    def _occupied(self) -> str | None:
        if self.rivals:
            return "used by " + _some([_describe(p, self.job(p.pid)) for p in self.rivals])
        if self.leases:
            return "held by " + _some([_describe_lease(x, self.job(x.pid)) for x in self.leases])
        return self.hidden_work


def count_occupants(device: Device) -> int:
    # A kernel that has leased a GPU and started computing on it is one occupant, not two.
    return max(len(device.rivals) + bool(device.memory_hidden), len(device.leases or ()))


def _some(names: list[str]) -> str:
    return " and ".join(names if len(names) <= 2 else [names[0], f"{len(names) - 1} more"])


def own_file(job: Job) -> str | None:
    """Name the script or notebook that one of this user's own processes runs."""
    if job.script:
        return f"your script {job.script}"
    return job.notebook and f"your notebook {job.notebook}"


def lease_holder(lease: Lease, job: Job) -> str:
    if job.is_kernel is False:
        return own_file(job) or lease.user or "someone"
    return own_file(job) or "another notebook" + (f" of {lease.user}" if lease.user else "")


def details(job: Job, memory: str | None = None) -> str:
    """Return the pid, the memory and the age in brackets, as far as they are known."""
    age = None if job.age is None else f"running for {format_age(job.age)}"
    known = ", ".join(filter(None, [f"pid {job.pid}" if job.pid else None, memory, age]))
    return known and f"({known})"


def _describe(process: Process, job: Job) -> str:
    who = own_file(job) or process.user or process.name or "someone"
    return f"{who} {details(job, None if process.memory is None else format_size(process.memory))}"


def _describe_lease(lease: Lease, job: Job) -> str:
    return f"{lease_holder(lease, job)} {details(job)}".rstrip()
