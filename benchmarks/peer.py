"""Runs in the peers' environment: one timed call per line on standard input."""

import sys
import time

import cv2
import numpy as np


def opencv_detect(threads, cfg, weights, image, width, height):
    cv2.setNumThreads(int(threads))
    model = cv2.dnn.DetectionModel(cfg, weights)
    pixels = cv2.imread(image)
    model.setInputParams(1 / 255, (int(width), int(height)), swapRB=True)
    return lambda: model.detect(pixels, 0.25, 0.45)


def opencv_forward(threads, cfg, weights, image, width, height):
    cv2.setNumThreads(int(threads))
    net = cv2.dnn.readNetFromDarknet(cfg, weights)
    blob = cv2.dnn.blobFromImage(cv2.imread(image), 1 / 255, (int(width), int(height)), swapRB=True)
    return lambda: (net.setInput(blob), net.forward(net.getUnconnectedOutLayersNames()))


def openvino_forward(threads, onnx, precision):
    import openvino

    settings = {"INFERENCE_NUM_THREADS": int(threads), "INFERENCE_PRECISION_HINT": precision}
    model = openvino.Core().compile_model(onnx, "CPU", settings)
    request = model.create_infer_request()
    images = np.random.default_rng(0).random(tuple(model.input().shape), np.float32)
    return lambda: request.infer([images], share_inputs=True, share_outputs=True)


if __name__ == "__main__":
    run = globals()[sys.argv[1]](*sys.argv[2:])
    for _ in sys.stdin:
        start = time.perf_counter()
        run()
        print(time.perf_counter() - start, flush=True)
