"""The cost of preparing media: small and large JPEGs for Qwen3.5, and frames from a short and a long clip.

python benchmarks/media.py
"""

import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image
from skimage import data

from shardgen.kernels.machine import usable_cores
from shardgen.media.opening import MediaPolicy
from shardgen.media.reach import Reach
from shardgen.media.video import FrameSampling, load_video
from shardgen.stores.location import Stores
from shardgen.types.media import MediaRef

IMAGES, LARGE_SIZE = 1000, (4032, 3024)
RATE, KEY_FRAME_SECONDS, SIZE = 25, 2, (640, 480)


def photos():
    loaded = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    return [Image.fromarray(photo).resize(SIZE) for photo in loaded]


def qwen_outline():
    """Qwen3.5's processor classes and picture sizes, in bfloat16 as on a GPU. The tokenizer is a stand-in."""
    import torch
    import transformers

    from shardgen.models.loading import LoadedModel

    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.tiny import qwen3_5

    model, processor = qwen3_5()
    sizes = {"shortest_edge": 65536, "longest_edge": 16777216}
    processor.image_processor = transformers.Qwen2VLImageProcessor(
        patch_size=16, merge_size=2, temporal_patch_size=2, size=sizes, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    return LoadedModel(model.to(torch.bfloat16), processor)


def prepare_images():
    from shardgen.inputs.rows import row_of
    from shardgen.llm import prefetch
    from shardgen.llm.preparation import Preparation
    from shardgen.programs.steps import StepProgram
    from shardgen.programs.driver import drive
    from shardgen.programs.precedence import Precedence
    from shardgen.settings import GeneratorSettings
    from shardgen.tools.plan.dry_run import DryRun

    preparation = Preparation(qwen_outline(), settings := GeneratorSettings(prompt="Describe it."), Stores())
    program = StepProgram(StepGraph(dict(settings)), Precedence(settings), takes_media=True)
    files = []
    for photo in photos():
        photo.save(buffer := io.BytesIO(), "JPEG", quality=90)
        files.append(buffer.getvalue())
    for threads in sorted({1, usable_cores()}):
        speeds, prefetch.MAX_THREADS = [], threads
        for _ in range(3):
            # Bytes after the end marker make each file another, so that nothing can be reused.
            rows = (row_of(n, {"image": files[n % len(files)] + b"%d" % n}) for n in range(IMAGES))
            started = time.perf_counter()
            for finished in drive(DryRun(preparation, len), program, rows):
                assert finished.answers[""].verdict.status == "ok"
            speeds.append(IMAGES / (time.perf_counter() - started))
        speed = statistics.median(speeds)
        print(json.dumps({"threads": threads, "images_per_second": round(speed), "a_core": round(speed / threads)}))


def prepare_large_photos():
    """Beside Pillow's decoding and the processor's own resizing, to the same size and on one thread.

    Each is a mosaic of unscaled photos, so it has more fine detail than a phone's picture.
    """
    import torch

    from shardgen import Request
    from shardgen.kernels.device import normalised
    from shardgen.kernels.process import tune_process
    from shardgen.prepare.preparer import Preparer
    from shardgen.settings import GeneratorSettings

    tune_process()
    torch.set_num_threads(1)
    loaded, settings = qwen_outline(), GeneratorSettings(max_new_tokens=1)
    from support.oracle import chat_inputs
    from support.preparing import generation_request

    loaded.model.config.text_config.max_position_embeddings = 4096
    preparer, size = Preparer(loaded, settings, Stores()), {"shortest_edge": 65536, "longest_edge": 1280 * 32 * 32}
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        photo = getattr(data, name)()
        mosaic = np.tile(photo, (11, 11, 1))[: LARGE_SIZE[1], : LARGE_SIZE[0]]
        Image.fromarray(mosaic).save(file := io.BytesIO(), "JPEG", quality=90)
        ours, theirs = [], []
        for number in range(9):
            request = Request("Describe it.", image=file.getvalue() + b"%d" % number)
            started = time.perf_counter()
            prepared = preparer.prepare(generation_request(request, max_new_tokens=1))
            between = time.perf_counter()
            expected = chat_inputs(loaded.processor, "Describe it.", [Image.open(file)], size=size)["pixel_values"]
            ours.append(between - started), theirs.append(time.perf_counter() - between)
        pixels = normalised(prepared.media["pixel_values"], prepared.normalisations["pixel_values"], torch.float32)
        ms = [round(1000 * statistics.median(one)) for one in (ours, theirs)]
        decibels = round(float(10 * torch.log10(2**2 / (pixels - expected).square().mean())), 1)
        print(
            json.dumps(
                {
                    "photo": name,
                    "ms": ms[0],
                    "processor_ms": ms[1],
                    "speed": round(ms[1] / ms[0], 2),
                    "psnr_db": decibels,
                }
            )
        )


def write_clip(path, minutes):
    stills = [np.asarray(photo) for photo in photos()]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "ultrafast", "g": str(RATE * KEY_FRAME_SECONDS)})
        stream.width, stream.height = SIZE
        for number in range(minutes * 60 * RATE):
            pan = np.roll(stills[number // 250 % len(stills)], number, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pan)))
        container.mux(stream.encode())


def sample_clip(path):
    """In a process of its own, so that the peak is this clip's."""
    before, seconds = psutil.Process().memory_info().rss, []
    for _ in range(9):
        started = time.perf_counter()
        load_video(MediaRef("video", path=path), MediaPolicy(Reach(Stores().at("."))), FrameSampling(1, 8))
        seconds.append(time.perf_counter() - started)
    peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    figures = {"seconds": round(statistics.median(seconds), 3), "peak_added_mb": round((peak - before) / 1e6)}
    print(json.dumps({"clip": Path(path).name, **figures}))


def main():
    if sys.argv[1:]:
        sample_clip(sys.argv[1])
        return
    prepare_images()
    prepare_large_photos()
    with tempfile.TemporaryDirectory() as folder:
        for minutes in (1, 10):
            write_clip(path := Path(folder, f"{minutes}-minutes.mp4"), minutes)
            subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    main()
