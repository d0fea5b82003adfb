"""Both loaders under Accelerate, the Hugging Face Trainer and Lightning."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read on import
