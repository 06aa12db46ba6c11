"""Memory that every rank has as much of, and that the others can reach."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpupath.comm import _native
from gpupath.comm.one_sided.calls import ALL, Action, call_words
from gpupath.comm.one_sided.core import Core
from gpupath.comm.one_sided.runners import words
from gpupath.comm.work import as_backend_error

NO_WINDOWS = bytes(2 * _native.WINDOW_BYTES)
NUMBERS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}  # As native/onesided/rows.h.
_NCCL_ALIGNMENT = 4096


class Window:
    """Made by `OneSided.window`. Offsets count the elements of its tensor, as if that were flat.

    A source, or the target of a get, is a contiguous part of any window of this rank.
    """

    def __init__(self, core: Core, siblings: list["Window"], like: Tensor) -> None:
        company, node, size_bytes = core.company, core.node, like.numel() * like.element_size()
        company.agree(the_size_of_a_window=f"{size_bytes} bytes")
        if not size_bytes:
            raise ValueError("a window needs at least one element")
        self._core, self._siblings, self._size_bytes = core, siblings, size_bytes
        with as_backend_error(), core.on_device():
            self._memory = memory = company.attempt(
                lambda: _native.NodeMemory(
                    core.number, size_bytes, len(node), node.rank, core.has_switch
                )
            )
            self._map_node()
            self._id = core.proxy.add_window(memory, size_bytes)
            self.tensor = self._view(node.rank, like)
            self._start, self._nccl = self.tensor.data_ptr(), 0
            if core.direct:
                self._nccl = core.direct.add_window(
                    self._start, size_bytes + -size_bytes % _NCCL_ALIGNMENT
                )
        self._handle: bytes | None = core.proxy.window_handle(
            memory, self._id, size_bytes, self._nccl
        )
        siblings.append(self)

    @property
    def handle(self) -> bytes:
        """The gpupath::device::Window that a kernel takes by value."""
        if self._handle is None:
            raise ValueError("that window has been closed")
        return self._handle

    def of(self, peer: int) -> Tensor:
        """The tensor of a rank of this node, for plain loads and stores."""
        core = self._core
        if core.index("rank", peer, core.size) not in core.node.ranks:
            raise ValueError(
                f"rank {core.rank} cannot map the window of rank {peer}, which is on another node"
            )
        return self._view(peer - core.node[0], self.tensor)

    def put(
        self,
        peer: int,
        source: Tensor,
        offset: int = 0,
        *,
        signal: int | None = None,
        add: int = 1,
        strong: bool = True,
        counter: int | None = None,
        context: int = 0,
    ) -> None:
        """Starts to copy `source` into this window at `peer`, whose `signal` then rises by `add`.
        Our `counter` rises by 1 when the source may be changed."""
        core, (holder, start) = self._core, self._locate(source)
        call = call_words(
            Action.PUT,
            **self._aim(peer, offset, source.nbytes, context),
            local_offset=start,
            index=core.index("signal", signal, core.options.signals),
            add=add,
            strong=strong,
            counter=core.index("counter", counter, core.options.counters),
        )
        core.run(self.handle + holder + call, "call")

    def put_value(
        self,
        peer: int,
        value: float,
        offset: int = 0,
        *,
        signal: int | None = None,
        add: int = 1,
        strong: bool = True,
        context: int = 0,
    ) -> None:
        """Puts one element, which needs no source."""
        core, element = self._core, torch.tensor([value], dtype=self.tensor.dtype, device="cpu")
        if element.nbytes > 8:
            raise ValueError(f"a value has at most 8 bytes, and {element.dtype} has more")
        call = call_words(
            Action.PUT_VALUE,
            **self._aim(peer, offset, element.nbytes, context),
            value=int.from_bytes(element.view(torch.uint8).tolist(), "little"),
            index=core.index("signal", signal, core.options.signals),
            add=add,
            strong=strong,
        )
        core.run(2 * self.handle + call, "call")

    def get(self, peer: int, target: Tensor, offset: int = 0, *, context: int = 0) -> None:
        """Starts to fill `target` from this window at `peer`. It is whole after the next flush."""
        holder, start = self._locate(target)
        aim = self._aim(peer, offset, target.nbytes, context)
        self._core.run(
            self.handle + holder + call_words(Action.GET, **aim, local_offset=start), "call"
        )

    def multicast_store(self, values: Tensor, offset: int = 0) -> None:
        """Stores into this window on every rank of the node."""
        self._multicast(values, offset, 0)

    def multicast_sum(self, out: Tensor, offset: int = 0) -> Tensor:
        """Fills `out` with the sum of this window over the node, in float32 or bfloat16."""
        if out.dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"a multicast sums float32 or bfloat16, not {out.dtype}")
        self._multicast(out, offset, NUMBERS[out.dtype])
        return out

    def close(self) -> None:
        """All ranks call it. The memory goes with the last tensor over it."""
        if self._handle is None:
            return
        core = self._core
        core.run(NO_WINDOWS + call_words(Action.BARRIER, context=ALL), "call")
        core.check()
        self._handle = None
        self._siblings.remove(self)
        core.proxy.remove_window(self._id)
        if core.direct:
            core.direct.remove_window(self._nccl)

    def _map_node(self) -> None:
        core, memory = self._core, self._memory
        company, node = core.company, core.node

        def each(descriptor: int | None, use: Callable[[list[int]], object]) -> None:
            with company.swap_files(node, descriptor) as files:
                company.attempt(lambda: use(files))

        def attach(files: list[int]) -> None:
            for place, file in enumerate(files):
                if place != node.rank:
                    memory.attach(place, file)

        if len(node) > 1:
            each(memory.descriptor(), attach)
        if core.has_switch:
            made = company.attempt(lambda: None if node.rank else memory.make_multicast())
            each(made, lambda files: memory.join_multicast(files[0]))
            if made is not None:
                os.close(made)
            company.attempt(memory.bind_multicast)

    def _view(self, place: int, like: Tensor) -> Tensor:
        return self._memory.view(place, self._size_bytes).view(like.dtype).view(like.shape)

    def _locate(self, part: Tensor) -> tuple[bytes, int]:
        if not part.nbytes:
            return self.handle, 0
        for window in self._siblings if part.is_contiguous() else ():
            start = part.data_ptr() - window._start
            if 0 <= start <= window._size_bytes - part.nbytes:
                return window.handle, start
        raise ValueError(
            f"rank {self._core.rank} gives a tensor that is no contiguous part of a window"
        )

    def _aim(self, peer: int, offset: int, size_bytes: int, context: int) -> dict[str, Any]:
        core, start = self._core, offset * self.tensor.element_size()
        core.index("rank", peer, core.size)
        if not 0 <= start <= self._size_bytes - size_bytes:
            raise ValueError(
                f"rank {core.rank} names {size_bytes} bytes at offset {offset} of rank {peer}'s "
                f"window, which has {self.tensor.numel()} elements in {self._size_bytes} bytes"
            )
        context = core.index("context", context, core.options.contexts)
        return {"peer": peer, "remote_offset": start, "size_bytes": size_bytes, "context": context}

    def _multicast(self, values: Tensor, offset: int, summed: int) -> None:
        core = self._core
        if (values.dtype, values.device) != (self.tensor.dtype, core.device):
            raise ValueError(f"a multicast takes the window's {self.tensor.dtype} on {core.device}")
        start = self._aim(core.rank, offset, values.nbytes, 0)["remote_offset"]
        if not values.is_contiguous() or (start | values.nbytes | values.data_ptr()) % 4:
            raise ValueError("a multicast takes contiguous whole words of 4 bytes")
        core.run(
            self.handle + words(start, values.data_ptr(), values.nbytes // 4, summed), "multicast"
        )
