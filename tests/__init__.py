import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime sends usage data from its import on
