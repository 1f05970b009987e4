"""Training libraries that are large to install, and are tested with only the parts that load data."""

import os

# No update checks and no telemetry.
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", RAY_USAGE_STATS_ENABLED="0", NO_ALBUMENTATIONS_UPDATE="1")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
