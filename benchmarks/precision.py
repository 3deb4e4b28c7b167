"""mAP on the COCO sample in each precision, calibrated on other images."""

import tempfile

from common import COCO, MODES, markdown, model_files

from pydarknet import evaluate

OPTIONS = {mode: MODES[mode] for mode in ("fp32", "bf16", "int8")}

rows = []
for name in ("yolov4-tiny", "yolo-fastest-1.1"):
    model = model_files(name, tempfile.gettempdir())
    reports = [evaluate(COCO / "coco.data", *model, device="cpu", **x) for x in OPTIONS.values()]
    rows.append([name, *(f"{report.map:.2%}" for report in reports)])
markdown(["Model", *OPTIONS], rows)
