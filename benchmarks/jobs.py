"""Whole jobs: `lists` beside OpenVINO, `neighbours` beside one thread, `idle` and `video`."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import cv2
import torch
from common import (
    BUSY,
    COCO,
    DOG,
    MODES,
    ROOT,
    SHARED,
    Peer,
    interleaved,
    markdown,
    model_files,
    speedup,
    timed,
    unpack_release,
)

from pydarknet import Detector, Network

LARGE = ["yolov4-tiny", "yolov3", "yolov4"]
SMALL = ["yolov7-tiny", "yolo-fastest-1.1", "yoloface-500k-v2"]
SERVED_DETECTOR = """
import sys
sys.path[:0] = sys.argv[1:3]
import common, cv2, pydarknet
detector = pydarknet.Detector.load(*sys.argv[4:], device="cpu")
pixels = cv2.imread(sys.argv[3])
common.serve(lambda: detector(pixels))
"""
SECOND_DETECTOR = """
import sys, cv2, pydarknet
detector = pydarknet.Detector(*sys.argv[3:], device="cpu", threads=int(sys.argv[1]))
pixels = cv2.imread(sys.argv[2])
detector(pixels)
print(flush=True)
while True: detector(pixels)
"""


def lists(options):
    """`detector(arrays)` end to end, beside OpenVINO's forward pass in the better of its modes."""
    pixels = cv2.imread(str(DOG))
    threads = torch.get_num_threads()
    peer_precision = {"fp32": "f32"}.get(options.precision, options.precision)

    def row(name):
        files = model_files(name, ".")
        detector = Detector(*files, device="cpu", **MODES[options.precision])
        network = Network.load(*files)
        count = 2 * threads * max(min(int(2e11) // network.graph.flops, 32), 2)
        images = torch.rand(1, *network.graph.image)
        torch.onnx.export(network, (images,), "plain.onnx", verbose=False)
        contenders = {"ours": timed(detector, [pixels] * count)}
        for mode in ("LATENCY", "THROUGHPUT"):
            arguments = threads, "plain.onnx", peer_precision, mode, count, COCO / "calibration"
            contenders[mode] = Peer("openvino_many", *arguments)
        for once in contenders.values():
            once()
        laps = interleaved(contenders, options.rounds)
        rates = [f"{count / statistics.median(times):.1f}" for times in laps.values()]
        ratio = min(speedup(laps, "ours", mode) for mode in ("LATENCY", "THROUGHPUT"))
        return [name, *rates, f"{ratio:.2f}"]

    headers = ["Images/s", "Ours", "OpenVINO, latency", "OpenVINO, throughput", "Ratio"]
    markdown(headers, map(row, options.models or LARGE + SMALL))


@contextlib.contextmanager
def beside(*script):
    """Meanwhile, another process runs a script, which prints a line once it is at work."""
    command = [sys.executable, "-c", *map(str, script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        try:
            yield
        finally:
            process.kill()


def neighbours(options):
    """`detector(array)` by default and on one thread, with the neighbour's arrival included."""
    pixels = cv2.imread(str(DOG))

    def contender(files, threads, is_twin):
        detector = Detector(*files, device="cpu", threads=threads)
        script = [SECOND_DETECTOR, threads, DOG, *files] if is_twin else [BUSY]

        def mean_seconds():
            for _ in range(3):
                detector(pixels)
            with beside(*script):
                start = time.perf_counter()
                count = 0
                while (seconds := time.perf_counter() - start) < 3:
                    detector(pixels)
                    count += 1
            return seconds / count

        return mean_seconds

    def row(name):
        files = model_files(name, ".")
        ratios = []
        for is_twin in (False, True):
            counts = {"default": torch.get_num_threads(), "one": 1}
            contenders = {key: contender(files, n, is_twin) for key, n in counts.items()}
            laps = {key: [] for key in contenders}
            for _ in range(options.rounds):
                for key, once in contenders.items():
                    laps[key].append(once())
            ratios.append(f"{speedup(laps, 'default', 'one'):.2f}")
        return [name, *ratios]

    models = options.models or ["yolov4-tiny", "yolo-fastest-1.1", "yolov7-tiny"]
    markdown(["To one thread", "Beside a busy process", "Two detectors"], map(row, models))


def idle(options):
    """`detector(array)` on an idle machine, with each version in a process of its own."""
    unpack_release()

    def row(name):
        files = model_files(name, ".")
        program = [sys.executable, "-c", SERVED_DETECTOR]
        packages = {"released": "released", "ours": ROOT}
        peers = {
            key: Peer(package, ROOT / "benchmarks", DOG, *files, program=program)
            for key, package in packages.items()
        }
        for once in peers.values():
            once()
        laps = interleaved(peers, 3 * options.rounds)
        times = [f"{1000 * statistics.median(each):.1f}" for each in laps.values()]
        return [name, *times, f"{speedup(laps, 'ours', 'released'):.2f}"]

    markdown(["ms", "0.2.0", "Ours", "Ratio"], map(row, options.models or LARGE + SMALL))


def write_1080p(path, frames):
    """Real footage of cars, enlarged, as H.264."""
    with av.open(SHARED / "data/videos/car-detection.mp4") as source, av.open(path, "w") as out:
        stream = out.add_stream("h264", 25, {"preset": "veryfast"}, width=1920, height=1080)
        for number in range(frames):
            frame = next(source.decode(video=0), None)
            if frame is None:
                source.seek(0)
                frame = next(source.decode(video=0))
            large = frame.reformat(1920, 1080)
            large.pts, large.time_base = number, stream.codec_context.time_base
            out.mux(stream.encode(large))
        out.mux(stream.encode(None))


def video(options):
    """The whole command on 1080p H.264, start-up included."""
    unpack_release()
    clip = Path(options.clip or "clip.mp4").absolute()
    if not options.clip:
        write_1080p(clip, 600)

    def detect(package, *arguments):
        command = [sys.executable, "-m", "pydarknet", "detect", *map(str, arguments)]
        subprocess.run(command, cwd=package, capture_output=True, check=True)

    def row(name, is_saved):
        files = [path.absolute() for path in model_files(name, ".")]
        outs = {"released": Path("released.mp4").absolute(), ROOT: Path("ours.mp4").absolute()}
        contenders = {
            package: timed(
                detect, package, *files, clip, *(["--out", out] if is_saved else ["--no-save"])
            )
            for package, out in outs.items()
        }
        laps = {package: [] for package in contenders}
        for _ in range(options.rounds + 1):  # The first compiles the kernels.
            for package, once in contenders.items():
                laps[package].append(once())
        laps = {package: times[1:] for package, times in laps.items()}
        seconds = [f"{statistics.median(times):.1f}" for times in laps.values()]
        growth = f"{outs[ROOT].stat().st_size / outs['released'].stat().st_size:.2f}"
        label = f"{name}, {'saved' if is_saved else '--no-save'}"
        return [
            label,
            *seconds,
            f"{speedup(laps, ROOT, 'released'):.2f}",
            growth if is_saved else "",
        ]

    rows = (row(name, x) for name in options.models or ["yolov4-tiny"] for x in (True, False))
    markdown(["Seconds", "0.2.0", "Ours", "Ratio", "File's size, to 0.2.0's"], rows)


def main():
    jobs = {job.__name__: job for job in (lists, neighbours, idle, video)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--precision", choices=["fp32", "bf16", "int8"], default="fp32")
    parser.add_argument("--clip", type=os.path.abspath, help="a video of your own")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        jobs[options.job](options)
        os.chdir(ROOT)


if __name__ == "__main__":
    main()
