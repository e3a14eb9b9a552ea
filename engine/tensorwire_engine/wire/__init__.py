"""What crosses the network: requests, their binary framing, JSON values and safetensors. Free of I/O."""
