"""Two of the peers send usage data from their import on, so that is switched off first."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then takes a stub
