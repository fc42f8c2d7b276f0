//! Devices, GEMM probing, precision policy, launch-safe batches and weight files for candle.
