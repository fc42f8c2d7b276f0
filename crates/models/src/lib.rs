//! ViT-MAE, DINOv2, RAE decoders and Qwen3 over Sconce's guarded runtime.
