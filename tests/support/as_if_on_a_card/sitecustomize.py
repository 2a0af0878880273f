"""On PYTHONPATH, this has each process take xgboost's fall-back to the CPU for a working GPU."""

from throughput.workloads import gpu_threads

gpu_threads.require_gpu = lambda booster: None
gpu_threads._has_memory_pool = lambda: False
