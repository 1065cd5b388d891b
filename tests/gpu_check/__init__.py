"""`make gpu-check`: correctness cases and a benchmark for the GPU path. They need no test framework or download."""
