"""The catalogue, against a server on loopback."""

import hashlib
import http.server
import os
import threading
from pathlib import Path

import pytest
from conftest import ROOT

from pydarknet import Detector
from pydarknet.zoo import catalogue

BODY = bytes(range(256)) * 9000


@pytest.fixture
def serve(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            self.send_response(server.status)
            self.send_header("Content-Length", str(server.length))
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *_):
            pass

    def start(body, length=None, status=200):
        server.body = body
        server.length = length or len(body)
        server.status = status
        return server.requests

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.requests = []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("PYDARKNET_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    release = catalogue.Release("unused", len(BODY), hashlib.sha256(BODY).hexdigest())
    monkeypatch.setitem(catalogue.CATALOGUE, "yolov3", release)
    yield start
    server.shutdown()
    server.server_close()


def test_downloads_once(cli, serve):
    requests = serve(BODY)
    for _ in range(2):
        assert cli("download", "yolov3").out.strip() == str(Path("weights/yolov3.weights"))
    assert Path("weights/yolov3.weights").read_bytes() == BODY
    assert requests == ["/yolov3.weights"]


@pytest.mark.parametrize(
    "answer",
    [(BODY[::-1],), (BODY[:999], len(BODY)), (b"gone", 4, 404)],
    ids=["wrong", "dropped", "404"],
)
def test_failure_leaves_nothing(cli, serve, answer):
    serve(*answer)
    assert "yolov3.weights" in cli("download", "yolov3", status=1).err
    assert os.listdir("weights") == []


def test_users_own_file_is_kept(cli, serve):
    serve(BODY)
    Path("yolov3.weights").write_text("mine")
    cli("download", "yolov3", "--out", ".", status=1)
    assert Path("yolov3.weights").read_text() == "mine"


def test_catalogue_name_as_a_model(serve, tiny, dog):
    requests = serve(tiny[1].read_bytes())
    for _ in range(2):
        assert Detector.load("yolov4-tiny")(dog).names[0] == "dog"
    assert requests == ["/yolov4-tiny.weights"]


def test_mirror_that_is_empty_or_has_no_scheme(cli, serve, monkeypatch):
    requests = serve(BODY)
    server = os.environ["PYDARKNET_MIRROR"]
    monkeypatch.setenv("PYDARKNET_MIRROR", server.removeprefix("http://"))
    assert "PYDARKNET_MIRROR must start" in cli("download", "yolov3", status=1).err
    release = catalogue.CATALOGUE["yolov3"]._replace(folder=f"{server}/official")
    monkeypatch.setitem(catalogue.CATALOGUE, "yolov3", release)
    monkeypatch.setenv("PYDARKNET_MIRROR", "")
    cli("download", "yolov3")
    assert requests[0].startswith("/official")


def test_missing_weights_get_the_command(cli):
    message = cli(
        "detect", ROOT / "cfg/yolov4.cfg", "weights/yolov4.weights", "a.jpg", status=1
    ).err
    assert "pydarknet download yolov4 --out weights" in message
