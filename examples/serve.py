"""A web service that answers a posted image with its detections. It needs `pip install flask`.

MODEL=examples/shapes.pt python examples/serve.py
MODEL=examples/shapes.pt gunicorn --preload --workers 4 --pythonpath examples serve:app
curl --data-binary @examples/shapes.jpg 'http://127.0.0.1:8000/detect?thresh=0.5'
"""

import os

from flask import Flask, request

from pydarknet import DarknetError, Detector

detector = Detector.load(os.environ.get("MODEL", "yolov4-tiny"), os.environ.get("WEIGHTS"))
app = Flask(__name__)
app.config["MAX_CONTENT_LENGTH"] = 50 << 20


@app.post("/detect")
def detect():
    found = detector(request.get_data(), thresh=request.args.get("thresh", type=float))
    return [each._asdict() for each in found]


@app.errorhandler(DarknetError)
def bad_request(error):
    return {"error": str(error)}, 400


if __name__ == "__main__":
    app.run("127.0.0.1", int(os.environ.get("PORT", 8000)))
