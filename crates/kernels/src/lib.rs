//! Internal to Sconce: CPU and CUDA arithmetic.
