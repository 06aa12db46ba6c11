"""Lets PyTorch save checkpoints without their bulk, and with most ranks' shards absent."""

import importlib
import os
from typing import Any

import torch

from .weights import looks_blank

PLANNER_MODULE = "torch.distributed.checkpoint.default_planner"
WRITER_MODULE = "torch.distributed.checkpoint.filesystem"


def accept_mirrored_plans() -> None:
    """Each absent rank's plan is a copy of this rank's, and so looks like a replica of it."""
    planner: Any = importlib.import_module(PLANNER_MODULE)
    deduplicate, validate = planner.dedup_save_plans, planner._validate_global_plan
    # Replicas would share the writing, and the absent ones' share would be missing.
    planner.dedup_save_plans = lambda plans, *_: deduplicate(plans, save_to_lowest_rank=True)
    # The shards do not cover their tensors. Releases differ in how "valid" is spelt.
    planner._validate_global_plan = lambda *_: validate([], planner.Metadata({}))


class _ArchiveWithHoles:
    """The writer of torch.save's zip file, but it seeks past blank storages."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def write_record(self, name: str, data: Any, size_bytes: int) -> None:
        if isinstance(data, torch.UntypedStorage) and looks_blank(data.data_ptr(), size_bytes):
            self._writer.write_record_metadata(name, size_bytes)
        else:
            self._writer.write_record(name, data, size_bytes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)


def _can_seek(target: Any) -> bool:
    if isinstance(target, (str, os.PathLike)):
        return os.path.isfile(target)  # noqa: PTH113
    is_appending = "a" in str(getattr(target, "mode", ""))
    return not is_appending and hasattr(target, "seekable") and bool(target.seekable())


def save_with_holes() -> None:
    serialization: Any = torch.serialization
    open_writer = serialization._open_zipfile_writer

    def open_with_holes(target: Any) -> Any:
        opener = open_writer(target)
        if _can_seek(target):
            opener.file_like = _ArchiveWithHoles(opener.file_like)
        return opener

    serialization._open_zipfile_writer = open_with_holes


def let_shards_seek() -> None:
    """torch.distributed.checkpoint hides its file from torch.save behind a bare writer."""
    transforms = importlib.import_module(WRITER_MODULE)._StorageWriterTransforms
    wrap = transforms.transform_save_stream

    def wrap_seekably(self: Any, item: Any, file: Any) -> Any:
        stream, extensions = wrap(self, item, file)
        if not extensions:
            stream.seekable, stream.seek, stream.tell = file.seekable, file.seek, file.tell
        return stream, extensions

    transforms.transform_save_stream = wrap_seekably
