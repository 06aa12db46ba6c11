"""Times a recording again."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from gpupath.collectives import NcclSettings
from gpupath.engine.cohorts import RanksNeededError
from gpupath.engine.predict import predict
from gpupath.engine.prediction import Run
from gpupath.engine.profile import load_profiles
from gpupath.engine.recording import Recording, load_recording
from gpupath.engine.timing import Engine
from gpupath.errors import InputError


def replay_recording(recording: Recording) -> Run:
    engine = Engine(
        recording.setting.build_cluster(),
        NcclSettings.from_environment(recording.setting.nccl_environment),
        [program.rank for program in recording.programs],
        recording.setting.profiles,
    )
    for program in recording.programs:
        engine.hosts[program.rank].inbox.extend(program.events)
    return predict(recording, engine)


def replay_file(path: Path, profile_paths: Sequence[Path] = ()) -> Run:
    """Profiles, if any are given, replace those that the run was recorded with."""
    recording = load_recording(path)
    if profile_paths:
        profiles = load_profiles(profile_paths, recording.setting.build_cluster())
        recording = replace(recording, setting=replace(recording.setting, profiles=profiles))
    try:
        return replay_recording(recording)
    except (LookupError, RanksNeededError) as error:  # An event names something that is not.
        raise InputError(f"the recording {path} is damaged; record it again") from error
