//! What an image model's files state is honoured, or refused by name.
