//! Image data, training, evaluation and checkpoints for Sconce.
