"""The events of one rank, in the order in which its host issued them: work, never times.

The virtual GPU sends each as a JSON array that starts with its tag, and a recording stores the
same arrays. So a change here is a new version of the recording format.
"""

from typing import Annotated, Literal

import msgspec

from gpupath.engine.ops import Op

Count = Annotated[int, msgspec.Meta(ge=0)]


class _Event(msgspec.Struct, array_like=True, gc=False):
    pass


class HostWork(_Event, tag="host"):
    """What the host did since the event before."""

    outer_operators: Count  # Called by Python or autograd.
    inner_operators: Count  # Called by another operator.
    launches: Count
    calls: Count  # Other calls to the driver.
    waited_ns: Count  # Sleeps and reads of the clock.
    python_calls: Count = 0  # Python functions entered, and generators resumed.
    cold_operators: Count = 0  # Those of the operators whose code had not run lately.
    backward_nodes: Count = 0  # Nodes that autograd ran.
    allocations: Count = 0  # Blocks that PyTorch's allocator handed out.
    products: Count = 0  # Those of the launches that cuBLAS or cuDNN made.
    collectives: Count = 0  # Those of the launches that NCCL made.


class CpuWork(_Event, tag="cpu_work"):
    """The host's cores pass over its own memory, as an offloaded optimizer does."""

    size_bytes: Count


class Operator(_Event, tag="operator"):
    """Defines the next operator number."""

    op: Op


class Group(_Event, tag="group"):
    """A process group was declared, whether or not this rank is in it."""

    ranks: tuple[Count, ...]


class Communicator(_Event, tag="communicator"):
    id: int
    ranks: tuple[Count, ...]


# Commands, which queue on a stream.


class Kernel(_Event, tag="kernel"):
    stream: int
    operator: Count
    recomputed: bool


class Copy(_Event, tag="copy"):
    stream: int
    direction: Literal["to_device", "to_host", "on_device"]
    size_bytes: Count
    pageable: bool


class Memset(_Event, tag="memset"):
    stream: int
    size_bytes: Count


class Collective(_Event, tag="collective"):
    stream: int
    communicator: int
    op: str
    size_bytes: Count  # The whole buffer, summed over the calls.
    root: Count
    calls: Count  # More than one if they were coalesced.
    # For an all-to-all with uneven splits, the bytes to and from each member.
    sent_bytes: tuple[Count, ...] = ()
    received_bytes: tuple[Count, ...] = ()
    # For a dispatch or a combine, whose size is that of this rank's tokens.
    experts: Count = 0
    top_k: Count = 0


class Exchange(_Event, tag="exchange"):
    """A batch of sends and receives."""

    stream: int
    communicator: int
    parts: tuple[tuple[bool, Count, Count], ...]  # Whether it sends, the peer, the bytes.


class PeerCopy(_Event, tag="peer_copy"):
    """A copy engine moves bytes to or from the symmetric memory of another member of a group."""

    stream: int
    ranks: tuple[Count, ...]
    member: Count
    pulls: bool
    size_bytes: Count


class Record(_Event, tag="record"):
    """Marks a point in a stream. Each recording of a CUDA event is a new marker."""

    stream: int
    marker: int


class Wait(_Event, tag="wait"):
    stream: int
    marker: int


class StepEnd(_Event, tag="step"):
    stream: int


# The host waits for the GPU.


class SyncStream(_Event, tag="sync_stream"):
    stream: int


class SyncEvent(_Event, tag="sync_event"):
    marker: int


class SyncDevice(_Event, tag="sync_device"):
    pass


# The host passes values to another live rank, or waits for them.


class _Payload(_Event):
    """The values of a small collective, on their way from one live member to another."""

    communicator: int
    source: int
    destination: int
    number: int


class Offer(_Payload, tag="offer"):
    hex: str = ""  # Not recorded.


class Fetch(_Payload, tag="fetch"):
    pass


# Remarks, which take no time.


class Allocate(_Event, tag="allocate"):
    """PyTorch's allocator handed out a block."""

    address: int
    size_bytes: Count


class Free(_Event, tag="free"):
    address: int


class Tag(_Event, tag="tag"):
    """What the block that is now at this address is for."""

    address: int
    use: Literal["weights", "optimizer", "gradients", "communication"]


class Updating(_Event, tag="updating"):
    """An optimizer's step begins or ends."""

    begins: bool


class Reserved(_Event, tag="reserved"):
    total_bytes: Count


class PeakAllocated(_Event, tag="peak_allocated"):
    total_bytes: Count


class Held(_Event, tag="held"):
    """The driver's count of device memory changed."""

    holder: Literal["allocations", "context", "nccl", "libraries"]
    total_bytes: Count


class OutOfMemory(_Event, tag="out_of_memory"):
    wanted_bytes: Count
    holder: str


class Aside(_Event, tag="aside"):
    """The step that is running also does something that most do not."""

    purpose: Literal["evaluation", "checkpoint"]


class Refused(_Event, tag="refused"):
    """The script made a call that the virtual GPU does not emulate."""

    call: str


class Notice(_Event, tag="notice"):
    text: str


# Questions from a live rank. They move no clock, so are not recorded.


class Query(_Event, tag="query"):
    """When did this marker complete? -1 if it has not by the host's present time."""

    marker: int


class Clock(_Event, tag="clock"):
    pass


# A rank with a profiler plugin also asks these.


class Hosts(_Event, tag="hosts"):
    """How many hosts does this communicator span?"""

    communicator: int


class LastTransfer(_Event, tag="transfer"):
    """How does NCCL run the collective or exchange just queued, and which ones have ended?"""


class Ending(_Event, tag="ending"):
    """The process queues no more work, and waits to hear how its last transfers ended."""


Command = Kernel | Copy | Memset | Collective | Exchange | PeerCopy | Record | Wait | StepEnd
Sync = SyncStream | SyncEvent | SyncDevice
MemoryRemark = Allocate | Free | Tag | Updating | Reserved | PeakAllocated | Held | OutOfMemory
Remark = MemoryRemark | Aside | Refused | Notice
Event = (
    HostWork | CpuWork | Operator | Group | Communicator | Command | Sync | Offer | Fetch | Remark
)
Question = Query | Clock | Hosts | LastTransfer | Ending
