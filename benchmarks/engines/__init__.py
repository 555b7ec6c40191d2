"""This project's engines against other ways to run the same checkpoint."""

import os
import sys

# Before any peer is imported. OpenVINO and NNCF send nothing when that module cannot be imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.modules["openvino_telemetry"] = None
