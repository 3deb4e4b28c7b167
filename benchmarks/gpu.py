"""yolov4 at 608 on a CUDA device: the fast path beside the plain eager fp32 network."""

import statistics
import tempfile

import cv2
import torch
from common import DOG, interleaved, markdown, model_files, speedup, timed

from pydarknet import Detector, Network


def finished(function, *arguments):
    with torch.inference_mode():
        function(*arguments)
    torch.cuda.synchronize()


with tempfile.TemporaryDirectory() as folder:
    model, pixels = model_files("yolov4", folder), cv2.imread(str(DOG))
    images = torch.rand(1, 3, 608, 608, device="cuda")
    contenders = {"plain": timed(finished, Network.load(*model).cuda(), images)}
    for precision, compile in [("fp32", False), ("fp16", False), ("fp16", True)]:
        detector = Detector.load(*model, device="cuda", precision=precision, compile=compile)
        name = precision + " compiled" * compile
        contenders[f"{name}, forward"] = timed(finished, detector.engine, images)
        contenders[f"{name}, end to end"] = timed(detector, pixels)
laps = interleaved(contenders, rounds=9)
rows = [
    [name, f"{1000 * statistics.median(times):.2f}", f"{speedup(laps, name, 'plain'):.2f}"]
    for name, times in laps.items()
]
markdown([torch.cuda.get_device_name(), "ms", "To plain"], rows)
