"""The wire formats: requests, their binary framing, JSON values and safetensors. Nothing here does I/O."""
