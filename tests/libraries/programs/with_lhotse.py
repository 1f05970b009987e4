from operator import itemgetter

import numpy as np
import soundfile
from lhotse import CutSet, Fbank, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from lhotse.dataset import (
    DynamicBucketingSampler,
    K2SpeechRecognitionDataset,
    OnTheFlyFeatures,
    PerturbVolume,
    SimpleCutSampler,
    SpecAugment,
)

from stateful_dataloader import DataLoader

from . import Program


def utterances(folder):
    generator = np.random.default_rng(0)
    recordings = []
    for number in range(24):
        path = folder / f"{number}.wav"
        soundfile.write(path, generator.uniform(-0.3, 0.3, 8000 + 400 * number), 16000)
        recordings.append(Recording.from_file(path))
    supervisions = [SupervisionSegment(each.id, each.id, 0, each.duration, text="a") for each in recordings]
    return CutSet.from_manifests(RecordingSet.from_recordings(recordings), SupervisionSet.from_segments(supervisions))


def program(sampler, workers):
    dataset = K2SpeechRecognitionDataset(
        cut_transforms=[PerturbVolume(p=0.5)],
        input_transforms=[SpecAugment(time_warp_factor=None)],
        input_strategy=OnTheFlyFeatures(Fbank()),
    )
    return Program(DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=workers), itemgetter("inputs"))


def simple_sampler(folder, workers):
    return program(SimpleCutSampler(utterances(folder), max_duration=3, shuffle=True), workers)


def bucketing_sampler(folder, workers):
    return program(DynamicBucketingSampler(utterances(folder), max_duration=3, shuffle=True, num_buckets=2), workers)


PROGRAMS = [simple_sampler, bucketing_sampler]
