"""The library's speed beside a device copy, torch and ONNX Runtime."""
